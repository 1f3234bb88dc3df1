"""The script that runs in Paddle's interpreter, where lowcast cannot be imported and Python may be older.

    python worker.py

It works in the current folder: it reads request.json, does the step named there, and writes answer.json.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lowcast.extensions.paddle import pir
else:
    import pir  # it lies beside this script

_PREFIX = "float32"
_OPSET = 17  # the first with LayerNormalization; paddle2onnx goes higher where an op needs it
_ENDS = ("pd_op.data", "pd_op.feed", "pd_op.fetch")


def begin(stage: str) -> None:
    """Leave word of what is being done, since Paddle's native code may end the process without any."""
    Path("stage").write_text(stage)


def export(program: str, parameters: str | None, listed: list[str]) -> dict[str, Any]:
    """Write the model in float32, as a PIR program and as ONNX, and return what only Paddle can tell about it.

    `listed` holds the user's names for ops, for each of which the answer has the name of its kernel.
    """
    begin("import")
    import paddle
    import paddle2onnx

    paddle.enable_static()
    begin("program")
    saved, stored = _read_program(Path(program))
    paddle.base.core.serialize_pir_program(saved, "saved.json", True, False, True)
    text = Path("saved.json").read_bytes()
    wide = pir.widened(text)
    had_halves = wide != json.loads(text)
    Path(f"{_PREFIX}.json").write_text(json.dumps(wide), encoding="utf-8")
    begin("parameters")
    files = _widen_parameters(saved, stored, Path(program), parameters)
    begin("export")
    pir.mend_for_exporter(wide)
    Path("exported.json").write_text(json.dumps(wide))
    Path("unsupported").write_text(", ".join(sorted(pir.op_names(wide) - _exportable())))
    # With its default tool it would install packages. It logs its errors, and then trips over the missing result.
    paddle2onnx.export(
        "exported.json",
        f"{_PREFIX}.pdiparams",
        f"{_PREFIX}.onnx",
        opset_version=_OPSET,
        external_file=f"{_PREFIX}.onnx.data",
        optimize_tool="None",
    )
    ends = {op.attrs()["name"]: op for op in saved.global_block().ops if op.name() in _ENDS}
    fetched = {name: op.operand_source(0) for name, op in ends.items() if op.name() == "pd_op.fetch"}
    known = {*paddle.base.core.get_all_op_names(), *dir(paddle.base.core.pir.ops)}
    return {
        "versions": f"Paddle {paddle.__version__} and paddle2onnx {paddle2onnx.__version__}",
        "files": files,
        "widened": had_halves,
        "types": {name: op.result(0).dtype.name.lower() for name, op in ends.items()},
        "producers": {name: value.get_defining_op().name() for name, value in fetched.items()},
        "known": sorted(name for name in known if not name.startswith("_")),
        "kernels": {name: paddle.base.core._get_phi_kernel_name(name) for name in listed},
    }


def _exportable() -> set[str]:
    """Return the ops that paddle2onnx can export, since it aborts on any other without naming it.

    It lists them by a mix of old and new names.
    """
    import paddle
    from paddle2onnx import paddle2onnx_cpp2py_export as native

    listed = native.get_all_supported_operators_pir()
    kernels = [paddle.base.core._get_phi_kernel_name(name).replace("_with_xshape", "") for name in listed]
    return {name.rstrip("_") for name in (*listed, *kernels, "data", "feed", "fetch", "if", "while")}


def _read_program(path: Path) -> tuple[Any, list[str]]:
    """Return the program as PIR, and the names in its parameter file. Unlike paddle.jit.load, unpickle nothing."""
    import paddle

    if path.suffix == ".json":
        program = paddle.static.Program()
        paddle.base.core.deserialize_pir_program(str(path), program)
        return program, sorted(_shapes(program))
    with paddle.pir_utils.OldIrGuard():
        old = paddle.static.io.process_type_promotion(paddle.static.deserialize_program(path.read_bytes()))
        stored = {var.name for var in old.list_vars() if paddle.static.io.is_persistable(var)}
        if not old.desc.get_fetch_target_names():
            raise ValueError("it has no outputs, so it was not saved for inference")
        try:
            return paddle.pir.translate_to_pir(old.desc), sorted(stored)
        except ValueError:  # the translator insists on attributes that ops have gained since the file was saved
            for op in (op for block in old.blocks for op in block.ops):
                op.desc.check_attrs()  # fills in the defaults
            return paddle.pir.translate_to_pir(old.desc), sorted(stored)


def _shapes(program: Any) -> dict[str, list[int]]:
    """Return the shape of each parameter."""
    from paddle.static.pir_io import get_pir_parameters

    return {value.name: [*value.shape] for part in get_pir_parameters(program) for value in part if value.persistable}


def _widen_parameters(program: Any, stored: list[str], beside: Path, combined: str | None) -> list[str]:
    """Write the program's parameters to one file in float32, and return the files that were read.

    They come from the `combined` file, or else from a file for each that lies `beside` the program.
    """
    import numpy as np
    import paddle

    core = paddle.base.core
    cpu = paddle.CPUPlace()
    shapes = _shapes(program)
    if not shapes:
        return []
    tensors = {name: core.DenseTensor() for name in stored}
    for tensor in tensors.values():
        tensor.set(np.zeros(1, np.float32), cpu)  # the loaders ask a tensor where it lives
    files = [combined] if combined else [str(beside.parent / name) for name in stored]
    if combined:
        core.load_combine_func(combined, stored, list(tensors.values()), False, cpu)
    elif all(Path(name).name == name and (beside.parent / name).is_file() for name in stored):
        for name, tensor in tensors.items():
            core.load_func(str(beside.parent / name), -1, [], False, tensor, cpu)
    else:
        raise ValueError(f"{beside.with_suffix('.pdiparams')} is missing")
    for name, shape in shapes.items():
        tensor = tensors[name]
        array = np.asarray(tensor)
        # The file holds no names, so another model's would otherwise be read without complaint.
        if min(shape, default=0) >= 0 and [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
            raise ValueError(f"'{name}' has shape {shape} in the program, but {list(array.shape)} in the file")
        if array.dtype == np.float16:
            tensor.set(array.astype(np.float32), cpu)
        elif array.dtype == np.uint16:  # how Paddle hands bfloat16 to NumPy
            tensor.set(np.asarray(array.astype(np.uint32) << np.uint32(16)).view(np.float32), cpu)
    names = sorted(shapes)
    core.save_combine_func([tensors[name] for name in names], names, f"./{_PREFIX}.pdiparams", True, False, False)
    return files


def run(count: int) -> dict[str, Any]:
    """Run the float32 program on inputs/N.npz, and write outputs/N.npz in the order of the names returned."""
    begin("import")
    import numpy as np
    import paddle

    paddle.enable_static()
    begin("program")
    executor = paddle.static.Executor(paddle.CPUPlace())
    program, _, results = paddle.static.load_inference_model(f"./{_PREFIX}", executor)
    names = [op.attrs()["name"] for op in program.global_block().ops if op.name() == "pd_op.fetch"]
    Path("outputs").mkdir(exist_ok=True)
    for index in range(count):
        begin(f"sample {index}")
        with np.load(f"inputs/{index}.npz") as sample:
            np.savez(f"outputs/{index}.npz", *executor.run(program, feed=dict(sample), fetch_list=results))
    return {"names": names}


def main() -> None:
    request = json.loads(Path("request.json").read_text(encoding="utf-8"))
    step: Any = {"export": export, "run": run}[request.pop("step")]
    try:
        answer = step(**request)
    except Exception as error:
        answer = {"error": str(error) or type(error).__name__}
    Path("answer.json").write_text(json.dumps(answer), encoding="utf-8")


if __name__ == "__main__":
    main()
