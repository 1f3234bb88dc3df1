import os
import pickle
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import lowcast
from lowcast.data.checkpoints import read_checkpoints
from tests.models import normal


def saved(folder, **tensors):
    checkpoints = lowcast.Checkpoints(folder)
    for name, tensor in tensors.items():
        checkpoints.save(name, tensor)
    return folder


def test_order_loops_and_narrow_types_survive():
    checkpoints = lowcast.Checkpoints("c")
    for name in ("z/../x", "step", "step", "a"):
        checkpoints.save(name, np.ones(2, ml_dtypes.bfloat16))
    found = read_checkpoints("c")
    assert list(found) == ["z/../x", "step", "step#2", "a"]
    assert found["a"].dtype == ml_dtypes.bfloat16


def test_nothing_is_replaced_unasked():
    saved("c", a=normal(2))
    Path("c/notes.txt").write_text("mine")
    with pytest.raises(lowcast.InputError, match="overwrite=True"):
        lowcast.Checkpoints("c")
    lowcast.Checkpoints("c", overwrite=True).save("b", normal(2))
    assert sorted(path.name for path in Path("c").iterdir()) == ["0000_b.npy", "checkpoints.jsonl", "notes.txt"]


def test_hooks_on_a_pytorch_module():
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(4, 4)
    module = torch.nn.Sequential(layer, torch.nn.ReLU(), layer).to(torch.bfloat16)
    with lowcast.Checkpoints("c").watch(module):
        result = module(torch.ones(4, dtype=torch.bfloat16))
    module(result)
    assert list(read_checkpoints("c")) == ["0", "1", "0#2", "output"]
    assert read_checkpoints("c")["output"].tolist() == result.tolist()


def test_a_file_that_torch_saved():
    found = read_checkpoints(Path(__file__).with_name("saved_by_torch.pt"))
    assert {name: array.tolist() for name, array in found.items()} == {
        "view": np.arange(12).reshape(3, 4).T[1:].tolist(),
        "half": [1.5, -2],
        "ids.0": 7,
        "state.weight": [[1, 0], [0, 1]],
        "state.bias": [1, 1],
        "parameter": [1, 1],
    }


def test_code_in_a_pickle_never_runs():
    class Makes:
        def __reduce__(self):
            return os.mkdir, ("made",)

    with zipfile.ZipFile("bad.pt", "w") as archive:
        archive.writestr("bad/data.pkl", pickle.dumps(Makes(), protocol=2))
    with pytest.raises(lowcast.InputError, match="Python objects"):
        read_checkpoints("bad.pt")
    assert not Path("made").exists()


def test_safetensors_as_the_library_writes_them():
    tensors = {"a": normal(2, 3), "b": np.arange(4), "c": normal(3).astype(np.float16)}
    safetensors.numpy.save_file(tensors, "t.safetensors", {"note": "x"})
    np.testing.assert_equal(read_checkpoints("t.safetensors"), tensors)
    Path("t.safetensors").write_bytes(Path("t.safetensors").read_bytes()[:-3])
    with pytest.raises(lowcast.InputError, match=r"t\.safetensors"):
        read_checkpoints("t.safetensors")


def test_pypto_dumps_against_golden_files():
    first, second = normal(2, 3), normal(2, 3)
    for folder in ("kernel", "golden"):
        Path(folder).mkdir()
    for time, (name, tensor) in enumerate([("1_sum", -first), ("1_sum", first), ("2_out", second + 1)]):
        stem = f"kernel/{name}_{1766000000000000 + time}"
        tensor.tofile(f"{stem}.data")
        Path(f"{stem}.csv").write_text("key,value\ndtype,7\nshape,2x3\nelement_count,6\n")
    np.save("golden/golden_1_sum.npy", first)
    np.save("golden/golden_2_out.npy", second)
    result = lowcast.compare("golden", "kernel")
    assert (result.verdict, result.last_good, result.first_bad) == ("fail", "golden_1_sum", "golden_2_out")


def test_pairing_by_value_through_transposes_and_reshapes(cli):
    a, b, square, d = normal(2, 3, 5), normal(4, 6), normal(7, 7), normal(9)
    saved("ours", a=a, b=b, square=square, d=d)
    saved("theirs", t0=a.transpose(2, 0, 1), t1=b.ravel(), t2=square.T, t3=normal(9))
    found = lowcast.compare("ours", "theirs")
    assert [(each.candidate, each.paired_by, each.layout, each.passed) for each in found.checkpoints] == [
        ("t0", "value", "transposed", True),
        ("t1", "value", "reshaped", True),
        ("t2", "value", "transposed", True),
        ("t3", "shape", "", False),
    ]
    code, text = cli("compare", "ours", "theirs")
    assert code == 1
    assert "first bad checkpoint is 'd'; the last good one is 'square'" in text


def test_nan_in_a_checkpoint_fails():
    assert lowcast.compare({"a": np.ones(3)}, {"a": np.array([1, np.nan, 1])}).first_bad == "a"


def test_what_a_signal_to_noise_ratio_would_miss():
    scores = np.float32([1, 2, -3.4e38])
    assert lowcast.compare({"s": scores}, {"s": np.float32([-1, -2, -3.4e38])}).verdict == "fail"
    assert lowcast.compare({"ids": np.arange(9999)}, {"ids": np.arange(9999).clip(1)}).verdict == "fail"
    assert lowcast.compare({"a": scores, "b": normal(5)}, {"a": scores}).verdict == "unverified"
    assert lowcast.compare({"a": normal(2, 3)}, {"t": np.full((3, 2), np.nan)}).verdict == "fail"
