"""A folder with every kind of input, and a command line for each command that uses them."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx

import lowcast
from lowcast import targets
from tests.models import mlp, samples

BACKEND = """import sys
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
results = session.run(None, dict(np.load(sys.argv[2])))
np.savez(sys.argv[3], **{each.name: result for each, result in zip(session.get_outputs(), results)})
"""
CMD = f"'cmd:{sys.executable} backend.py {{model}} {{inputs}} {{outputs}}'"
CONFIG = {
    "input": "model.onnx",
    "output_dir": "built",
    "quant": {
        "input_configs": [{"tensor_name": "h0", "calibration_dataset": "arrays.zip", "calibration_format": "Numpy"}]
    },
}


def make_inputs(layers=2):
    model, data = mlp(layers, 32), samples(4, h0=(4, 32))
    for folder in ("data/first", "arrays", "dumps"):
        Path(folder).mkdir(parents=True)
    for index, sample in enumerate(data):
        np.savez(f"data/first/{index:03}.npz", **sample)
        np.save(f"arrays/{index}.npy", sample["h0"])
    shutil.make_archive("arrays", "zip", "arrays")
    lowcast.run(model, data, "golden")
    lowcast.lower(model, precision="int8", data=data, widen=False).plan.save("saved.plan.json")
    for name in ("other.onnx", "dumps/0.onnx"):
        onnx.save(model, name)
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights.bin")
    shutil.copy(Path(targets.__file__).with_name("generic.toml"), "target.toml")
    Path("metric.py").write_text("def score(want, got):\n    return 1.0\n")
    Path("backend.py").write_text(BACKEND)
    Path("config.json").write_text(json.dumps(CONFIG))


def contents(folder="."):
    """Every file's bytes, but for hidden files and the cache, which are no outputs."""
    found = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in names:
            if not name.startswith(".") and ".onnx.cache" not in name:
                found[os.path.relpath(Path(parent, name), folder)] = Path(parent, name).read_bytes()
    return found
