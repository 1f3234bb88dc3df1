"""NNCF and AutoCast as whole commands, which import only what their users would: `peers.py TOOL FOLDER OUTPUT`."""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.version_converter


def nncf_source(folder: Path) -> tuple[onnx.ModelProto, list[dict[str, np.ndarray]]]:
    model = onnx.load(folder / "model.onnx")
    if model.opset_import[0].version < 13:  # for per-channel scales
        model = onnx.version_converter.convert_version(model, 13)
    return model, [dict(np.load(file)) for file in sorted((folder / "calib").glob("*.npz"))]


def nncf_plain(folder: Path, output: Path) -> None:
    import nncf

    model, data = nncf_source(folder)
    onnx.save(nncf.quantize(model, nncf.Dataset(data), subset_size=len(data)), output)


def nncf_transformer(folder: Path, output: Path) -> None:
    """Its mode for Transformers, which adds SmoothQuant and leaves more ops in float."""
    import nncf

    model, data = nncf_source(folder)
    mode = nncf.ModelType.TRANSFORMER
    onnx.save(nncf.quantize(model, nncf.Dataset(data), subset_size=len(data), model_type=mode), output)


def autocast(folder: Path, output: Path) -> None:
    """Given one sample, which is all that it calibrates on by default."""
    from modelopt.onnx.autocast import convert_to_mixed_precision

    sample = min((folder / "calib").glob("*.npz"))
    options = {"keep_io_types": True, "calibration_data": str(sample), "providers": ["cpu"]}
    onnx.save(convert_to_mixed_precision(str(folder / "model.onnx"), **options), output)


TOOLS = {"nncf": nncf_plain, "nncf-transformer": nncf_transformer, "autocast": autocast}

if __name__ == "__main__":
    # NNCF imports PyTorch wherever it is installed, though it needs none for ONNX.
    if sys.argv[1].startswith("nncf"):
        sys.modules["torch"] = None  # type: ignore[assignment]
    TOOLS[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
