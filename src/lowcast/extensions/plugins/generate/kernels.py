"""Generate a plugin's C++: one struct that tells its ports and shapes, and runs on the CPU or on a GPU."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lowcast.extensions.plugins.generate import cpu, gpu, indices
from lowcast.extensions.plugins.generate.importer import import_model
from lowcast.extensions.plugins.generate.lift import lift
from lowcast.extensions.plugins.generate.loops import Axis, Buffer, Program, Stage, Statement, View, element, variable
from lowcast.extensions.plugins.generate.printer import Printer, braced, c_type, size_text, stored_type
from lowcast.extensions.plugins.generate.simplify import simplified
from lowcast.extensions.plugins.spec import Kernel, Port, Spec


@dataclass(frozen=True)
class _Memory:
    """Where a program's inputs and results lie."""

    declarations: list[str]
    """The C++ that names them."""
    declared: set[Buffer]
    copies: list[Stage]
    """The stages that copy results which could not be computed straight into their outputs."""
    narrowings: list[Stage]
    """The copies that are needed only if the output is float16, and the result is read again in float32."""


def generate(name: str, spec: Spec, model: ir.Model) -> list[Kernel]:
    """One kernel for each CPU schedule that makes a difference, with the usual one first.

    `model` computes what the spec's model does, perhaps with other ops. Raises UnsupportedError.
    """
    program = lift(import_model(model, spec))
    stages = simplified(program.stages, [result.buffer for result in program.results])
    memory = _place(spec, program, stages)
    stages += memory.copies

    on_gpu = [*memory.declarations, *_scratch(stages, memory.declared)]
    on_gpu += [line for stage in stages for line in gpu.launch(stage)]
    for stage in memory.narrowings:
        on_gpu += _if_narrow(stage, gpu.launch(stage))

    sources = []
    for schedule in cpu.SCHEDULES:
        members = [
            *_description(name, spec, program),
            "",
            "#ifndef __CUDACC__",
            *_run("Cpu", _on_cpu(stages, memory, schedule)),
            "#endif",
            "",
            *_run("Gpu", on_gpu),
        ]
        comment = f"// {', '.join(node.op_type for node in spec.model.graph)}"
        sources.append("\n".join([comment, *braced(f"struct Plugin_{name}", members, ";"), ""]))
    return [Kernel(name, source, len(stages)) for source in dict.fromkeys(sources)]


def _on_cpu(stages: Sequence[Stage], memory: _Memory, schedule: cpu.Schedule) -> list[str]:
    groups = cpu.groups_of(stages, memory.declared, schedule)
    local = {buffer for group in groups for buffer in group.local}
    lines = [*memory.declarations]
    lines += _scratch((stage for group in groups for stage in group.stages), memory.declared | local)
    lines += [line for group in groups for line in cpu.launch(group)]
    for stage in memory.narrowings:
        (group,) = cpu.groups_of([stage], memory.declared, schedule)
        lines += _if_narrow(stage, cpu.launch(group))
    return lines


def _description(name: str, spec: Spec, program: Program) -> list[str]:
    """The members by which runtime.h and the wrappers know a plugin's ports and shapes."""
    ports = [_port(port, port.shape) for port in spec.inputs]
    ports += [_port(port, [0] * len(view.shape)) for port, view in zip(spec.outputs, program.results, strict=True)]
    shapes = [
        f"dims[{port}][{axis}] = {size_text(size)};"
        for port, result in enumerate(program.results)
        for axis, size in enumerate(result.shape)
    ]
    accepted = " && ".join(map(size_text, program.conditions)) or "true"
    return [
        f'static constexpr const char* name = "{name}";',
        f"static constexpr int inputs = {len(spec.inputs)}, outputs = {len(spec.outputs)};",
        f"static constexpr bool has_real = {str(spec.has_real).lower()};",
        "",
        *braced("static const Port* ports()", [f"static const Port all[] = {{{', '.join(ports)}}};", "return all;"]),
        "",
        "template <class Math, class Size>",
        *braced("static void output_shapes(Math& math, const Size* sizes, Size (*dims)[kMaxRank])", shapes),
        "",
        *braced("static bool accepts(Arithmetic& math, const Index* sizes)", [f"return {accepted};"]),
    ]


def _run(device: str, lines: list[str]) -> list[str]:
    head = f"static void run({device}& device, const Index* sizes, const void* const* in, void* const* out)"
    return ["template <class Real>", *braced(head, lines)]


def _place(spec: Spec, program: Program, stages: Sequence[Stage]) -> _Memory:
    """Give the program's inputs and results the names and the stored types of the plugin's ports."""
    lines = [f"const Index size{number} = sizes[{number}];" for number in range(spec.open_sizes)]
    lines.append("int* const fault = device.fault();")
    for number, (buffer, port) in enumerate(zip(program.inputs, spec.inputs, strict=True)):
        buffer.stored_as = _narrow_type(port)
        lines.append(f"const auto* const {buffer.name} = static_cast<const {stored_type(buffer)}*>(in[{number}]);")
    memory = _Memory(lines, set(program.inputs), [], [])

    for number, (view, port) in enumerate(zip(program.results, spec.outputs, strict=True)):
        result, size = view.buffer, indices.product(view.shape)
        output = Buffer(f"out{number}", port.computed, (size,), stored_as=_narrow_type(port))
        lines.append(f"auto* const {output.name} = static_cast<{stored_type(output)}*>(out[{number}]);")
        is_computed = any(result in stage.writes for stage in stages) and result.dtype == output.dtype
        is_shared = sum(each.buffer is result for each in program.results) > 1
        if not is_computed or is_shared:
            memory.copies.append(_copy(result, output))
            memory.declared.add(output)
        elif output.stored_as and any(result in stage.reads for stage in stages):
            lines.append(
                f"float* const {result.name} = working_copy<float>(device, out{number}, {Printer().text(size)});"
            )
            memory.narrowings.append(_copy(result, output))
            memory.declared.update([result, output])
        else:
            result.name, result.stored_as = output.name, output.stored_as
            memory.declared.add(result)
    return memory


def _copy(source: Buffer, target: Buffer) -> Stage:
    axis = Axis(variable("i"), target.shape[0])
    loaded, stored = (element(View(buffer, target.shape), [axis.counter]) for buffer in (source, target))
    return Stage((axis,), (), (Statement(loaded, stored),))


def _if_narrow(copy: Stage, launch: list[str]) -> list[str]:
    (output,) = copy.writes
    return braced(f"if (!std::is_same<{output.stored_as}, float>::value)", launch)


def _scratch(stages: Iterable[Stage], declared: set[Buffer]) -> list[str]:
    """Declare the memory that passes between stages."""
    written = dict.fromkeys(each.buffer for stage in stages for each in stage.elements if each.buffer in stage.writes)
    lines = []
    for buffer in (each for each in written if each not in declared):
        kind, size = c_type(buffer.dtype), Printer().text(indices.product(buffer.shape))
        lines.append(f"{kind}* const {buffer.name} = device.scratch<{kind}>({size});")
    return lines


def _narrow_type(port: Port) -> str | None:
    if port.is_real:
        return "Real"
    return "Half" if port.dtype == np.float16 else None


def _port(port: Port, shape: Sequence[int]) -> str:
    floats = {"float16": "Half", "float32": "Float", "float64": "Double"}
    kind = "Real" if port.is_real else floats.get(port.dtype.name, port.dtype.name.capitalize())
    return f"{{k{kind}, {{{len(shape)}, {{{', '.join(map(str, shape))}}}}}}}"
