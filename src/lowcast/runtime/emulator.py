"""Run any model as an accelerator would: compute each op in float32, then really round its result.

ONNX Runtime's CPU provider keeps float32 between most float16 nodes, which hides overflow. So the emulator gives it
a float32 model in which each rounding is an explicit pair of casts, with all optimisations off.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from lowcast.formats.floats import FLOAT32
from lowcast.graph import edit, walk
from lowcast.graph.ops import CONTROL_FLOW, QUANTISERS, SHAPE_ONLY, is_exact, op
from lowcast.graph.opset import at_opset, one_opset_earlier, opset_of
from lowcast.graph.qdq import grid_of, is_dequantiser
from lowcast.graph.skeleton import is_weight
from lowcast.graph.tensors import converted, is_large
from lowcast.passes.draws import with_fixed_draws
from lowcast.passes.fold_views import fold_views
from lowcast.passes.tidy import drop_idle_casts
from lowcast.passes.widen import HALVES, widen_attributes
from lowcast.runtime.arithmetic.blocks import with_rounded_inputs
from lowcast.runtime.arithmetic.no_float32 import with_float32_rounded
from lowcast.runtime.arithmetic.rewrite import compute_types_of, with_arithmetic
from lowcast.runtime.arithmetic.unsigned import make_weights_unsigned
from lowcast.runtime.backends.base import Runner
from lowcast.runtime.backends.frugal import frugal_session
from lowcast.runtime.backends.ort import Session, literally
from lowcast.runtime.backends.portable import feeder, with_portable_io
from lowcast.runtime.tasks import Lazy
from lowcast.support.errors import RunError
from lowcast.support.threads import CORES_PER_THREAD
from lowcast.targets import Target
from lowcast.targets.resolver import ComputeTypeResolver

_WIDE = ir.DataType.FLOAT
_FLOAT8 = {dtype for dtype in ir.DataType if dtype.name.startswith("FLOAT8")}
_WIDE_TYPES = {ir.DataType[name] for name in ("FLOAT", "DOUBLE", "INT32", "INT64", "BOOL", "STRING")}
_SMALLEST_FOLDED = 1 << 20  # bytes
_OLDEST_OPSET = 7  # ONNX Runtime has no kernels for earlier ones


@dataclass(frozen=True)
class Emulator:
    target: Target
    resolver: ComputeTypeResolver | None = None
    """Without one, matrix ops compute in float32, as a reference's must."""
    shares_cores: bool = False
    """Whether each run leaves cores for others. That gets more samples through than giving each run all cores."""

    @property
    def literal(self) -> "Emulator":
        return Emulator(self.target)

    @property
    def for_tasks(self) -> "Emulator":
        """One whose samples run side by side, and perhaps where this process's guard and environment do not hold."""
        return Emulator(self.target, self.resolver and self.resolver.settled(), shares_cores=True)

    @property
    def most_exact(self) -> "Emulator":
        """One that takes the target's most exact compute type wherever this one takes its default."""
        return Emulator(self.target, self.resolver and replace(self.resolver, most_exact=True))

    @property
    def with_true_float32(self) -> "Emulator":
        """One that keeps float32 tensors in float32, as a reference needs, even if the target has none."""
        return replace(self, target=replace(self.target, float32_is_float16=False))

    @property
    def for_half_floats(self) -> "Emulator":
        """One in which only matrix ops on 16-bit floats follow their compute types, so that all noise is theirs."""
        return replace(self.with_true_float32, resolver=self.resolver and self.resolver.for_half_floats())

    def spelled_out(self, model: ir.Model) -> ir.Model:
        """A model that computes in the literal emulator as this one does here."""
        if self.resolver is None:
            return with_rounded_inputs(model, None)
        model = with_rounded_inputs(model, self.target.quantisation)
        if self.target.float32_is_float16:
            model = with_float32_rounded(model)
        return with_arithmetic(model, self.resolver)

    @property
    def name(self) -> str:
        return "emulator"

    def open(self, model: ir.Model) -> Runner:
        emulated = with_fixed_draws(self.spelled_out(model))
        if emulated is model and _is_all_wide(model) and opset_of(model) >= _OLDEST_OPSET:
            return self._literal_session(
                _with_weights_transposed(model)
            )  # which spares copying a graph that needs no edit
        emulated = at_opset(emulated, _OLDEST_OPSET)
        make_weights_unsigned(emulated)
        if self.resolver is not None:
            edit.prune(emulated.graph)
        if is_large(emulated):
            _Widening(emulated, self.target, spared=_widened_on_use(emulated)).run()
        else:
            _dequantise_weights(emulated)
            _Widening(emulated, self.target, spared=()).run()
        session = self._literal_session(with_portable_io(_with_weights_transposed(emulated)))
        rounded = feeder(model)
        return lambda sample: session(rounded(sample))

    def later(self, model: ir.Model | Lazy[ir.Model]) -> Lazy[Runner]:
        """`open`, for tasks."""
        if self.resolver is not None and isinstance(model, ir.Model):
            compute_types_of(model, self.resolver)  # for its errors, which belong here
        return Lazy(Emulator.open, self.for_tasks, model)

    def open_fused(self, model: ir.Model, *, frugal: bool) -> Runner:
        """Like `open`, but a model with nothing to emulate gets ONNX Runtime's optimisations, which may hide a fault.

        Use it for estimates, and never for a verdict. A `frugal` session holds no copy of the weights.
        """

        def configure(options: Any) -> None:
            self._share_cores(options)
            # An arena keeps what it has used, and of a search's many such sessions most are idle.
            options.enable_cpu_mem_arena = options.enable_mem_pattern = False

        if _is_all_wide(model) and self.spelled_out(model) is model:
            with suppress(RunError):
                return frugal_session(model) if frugal else Session(model, configure=configure)
        return self.open(model)

    def _literal_session(self, model: ir.Model) -> Runner:
        def configure(options: Any) -> None:
            literally(options)
            options.enable_mem_pattern = False  # planning one takes time with the square of the tensors that are alive
            if not large:  # whose runs take turns
                self._share_cores(options)

        large = is_large(model)
        try:
            return (frugal_session if large else Session)(model, configure=configure)
        except RunError as error:
            if (earlier := one_opset_earlier(model, str(error))) is None:
                raise
        return self._literal_session(earlier)

    def _share_cores(self, options: Any) -> None:
        if self.shares_cores:
            options.intra_op_num_threads = CORES_PER_THREAD


def _is_all_wide(model: ir.Model) -> bool:
    """Whether the model has no tensor of a type that the emulator treats specially."""
    return all(value.dtype is None or value.dtype in _WIDE_TYPES for value in walk.values(model.graph))


def _with_weights_transposed(model: ir.Model) -> ir.Model:
    """Do once what Transpose would do to a tied table on every run, which is most of a decoder's step."""
    transposes = [node for node in walk.nodes(model.graph) if op(node) == "Transpose" and _reads_table(node)]
    if not transposes or is_large(model):
        return model
    model = model.clone()
    fold_views(model, set(map(walk.name_of, transposes)))
    return model


def _reads_table(node: ir.Node) -> bool:
    table = walk.inputs_of(node)[0].const_value
    return table is not None and table.nbytes >= _SMALLEST_FOLDED and not node.outputs[0].is_graph_output()


def _dequantise_weights(model: ir.Model) -> None:
    """Do once what DequantizeLinear would do to each weight on every run."""
    for node in filter(is_dequantiser, walk.nodes(model.graph)):
        source, result = walk.inputs_of(node)[0], node.outputs[0]
        if source.const_value is None or result.dtype != _WIDE or result.is_graph_output():
            continue
        grid = grid_of(node)
        if grid is not None and grid.fits(source.const_value.shape.numpy()):
            graph = edit.graph_of(node)
            constant = ir.Value(name=result.name)
            edit.set_contents(constant, ir.Tensor(grid.dequantise(source.const_value.numpy())))
            result.replace_all_uses_with(constant)
            graph.remove(node, safe=True)
            graph.initializers.add(constant)
    edit.drop_unused_constants(model.graph)


def _widened_on_use(model: ir.Model) -> set[ir.Value]:
    """Put a Cast before each reader of a 16-bit weight, so that one at a time is in float32. Returns those weights."""
    editor = edit.Editor(model)
    weights = [each for each in walk.constants(model.graph) if each.dtype in HALVES and is_weight(each.const_value)]
    for weight in weights:
        assert weight.dtype is not None
        for node, index in list(weight.uses()):
            node.replace_input_with(index, editor.before(node).cast(weight, weight.dtype))
    return set(weights)


class _Widening:
    """Rewrites a model so that float32 tensors carry its 16-bit values. Every value keeps its name."""

    def __init__(self, model: ir.Model, target: Target, spared: Collection[ir.Value]) -> None:
        self._model, self._flush, self._between = model, target.flush_subnormals, target.rounds_between_nodes
        self._editor = edit.Editor(model)
        self._was = {v: v.dtype for v in walk.values(model.graph) if v.dtype in HALVES and v not in spared}

    def run(self) -> None:
        for value, dtype in self._was.items():
            if value.const_value is None:
                edit.set_type(value, _WIDE)
                continue
            tensor = converted(value.const_value, FLOAT32)
            edit.set_contents(value, ir.Tensor(HALVES[dtype].flush(tensor.numpy())) if self._flush else tensor)
        for node in walk.nodes(self._model.graph):
            if op(node) == "BitCast":
                self._restore_inputs(node)
            elif op(node) not in QUANTISERS | SHAPE_ONLY | CONTROL_FLOW | {"Cast"} and not node.domain:
                self._widen_float8(node)
            if any(value in self._was for value in node.outputs):
                self._round_results(node)
        drop_idle_casts(self._model)

    def _round_results(self, node: ir.Node) -> None:
        rounds_itself = op(node) in ("Cast", "BitCast")
        if not rounds_itself:
            widen_attributes(node)
        if self._between and (is_exact(node) or op(node) == "ConstantOfShape"):
            return
        for value in node.outputs:
            seen = self._between or rounds_itself or (value.is_graph_output() and value.graph is self._model.graph)
            if seen and value in self._was and isinstance(value.type, ir.TensorType):
                if rounds_itself:
                    edit.set_type(value, self._was[value])
                self._round(value, self._was[value])

    def _round(self, value: ir.Value, dtype: ir.DataType) -> None:
        def build(add: edit.Cursor) -> ir.Value:
            rounded = add.cast(value if value.dtype == dtype else add.cast(value, dtype), _WIDE)
            if not self._flush:
                return rounded
            tiny = add("Less", add("Abs", rounded), np.float32(HALVES[dtype].smallest_normal), type=ir.DataType.BOOL)
            return add("Where", tiny, np.float32(0), rounded, type=_WIDE)

        self._was[self._editor.follow_with(value, "unrounded", build)] = dtype

    def _restore_inputs(self, node: ir.Node) -> None:
        for index, value in enumerate(node.inputs):
            if value is not None and value in self._was:
                node.replace_input_with(index, self._editor.before(node).cast(value, self._was[value]))

    def _widen_float8(self, node: ir.Node) -> None:
        """Float8 values stay as they are, but few ops have a kernel for them. Widening and narrowing back is exact."""
        narrow = [(index, value) for index, value in enumerate(node.inputs) if value and value.dtype in _FLOAT8]
        for index, value in narrow:
            node.replace_input_with(index, self._editor.before(node).cast(value, _WIDE))
        for value in node.outputs if narrow else ():
            if (dtype := value.dtype) is not None and dtype in _FLOAT8:
                edit.set_type(value, _WIDE)
                self._editor.follow_with(
                    value,
                    "wide",
                    lambda add: add("Cast", value, type=dtype, to=int(dtype), saturate=0),  # noqa: B023
                )
