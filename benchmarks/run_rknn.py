"""Run a model in Rockchip's simulator, as a `cmd:` backend: run_rknn.py MODEL INPUTS.npz OUTPUTS.npz [CHIP]

Start it with a Python that has rknn-toolkit2. It needs nothing of lowcast's, and looks for no board.
"""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
from rknn.api import RKNN


def simulate(model: Path, feed: dict[str, np.ndarray], chip: str) -> dict[str, np.ndarray]:
    graph = onnx.load(model, load_external_data=False).graph
    toolkit = RKNN()
    # The default level, 3, rewrites a Q/DQ model in ways that lose accuracy, and it crashes on some.
    toolkit.config(target_platform=chip, optimization_level=2)
    if toolkit.load_onnx(str(model)) or toolkit.build(do_quantization=False) or toolkit.init_runtime(target=None):
        sys.exit("RKNN's toolkit refused the model.")
    inputs = [feed[port.name] for port in graph.input]
    results = toolkit.inference(inputs, data_format=["nchw"] * len(inputs))
    return {port.name: result for port, result in zip(graph.output, results, strict=True)}


if __name__ == "__main__":
    model, inputs, outputs = (Path(word).absolute() for word in sys.argv[1:4])
    chip = sys.argv[4] if len(sys.argv) > 4 else "rk3588"
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):  # the toolkit leaves files behind
        np.savez(outputs, **simulate(model, dict(np.load(inputs)), chip))
