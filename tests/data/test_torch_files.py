"""The .pt files beside this one were saved by PyTorch 2.13."""

import pickle
import zipfile
from pathlib import Path

import pytest

import lowcast
from lowcast.data.readers import read_runs, read_tensors

HERE = Path(__file__).parent


def as_lists(tensors):
    return {name: array.astype(float).tolist() for name, array in tensors.items()}


def saved(contents):
    with zipfile.ZipFile("t.pt", "w") as archive:
        archive.writestr("t/data.pkl", pickle.dumps(contents, protocol=2))
    return Path("t.pt")


def test_a_sample_that_is_repeated_is_read_each_time():
    ones, zeros = {"x": [1, 1]}, {"x": [0, 0]}
    assert list(map(as_lists, read_runs(HERE / "repeated_by_torch.pt"))) == [ones, zeros, ones, ones]


def test_negated_views_newer_types_and_tensors_with_attributes():
    found = read_tensors(HERE / "newer_by_torch.pt")  # it also holds a Size, a dtype and a device
    assert as_lists(found) == {
        "negated": [-2, 4],
        "plain": [2, -4],
        "neg_view": [-1, -2],
        "e4m3": [0.5, -448],
        "e5m2": [2, 4],
        "uint16": [2, 65535],
        "parameter": [1, 1],
        "tagged": [3, 3],
    }
    assert [found[name].dtype.name for name in ("e4m3", "e5m2", "uint16")] == ["float8_e4m3fn", "float8_e5m2", "uint16"]


def test_plain_values_beside_the_tensors_are_passed_over():
    found = read_tensors(HERE / "extras_by_torch.pt")  # a set, bytes, a complex number and a NumPy scalar
    assert as_lists(found) == {"arr": [1, 1], "dd.x": [1]}


def test_a_list_within_itself_is_followed_once():
    endless = []
    endless.append(endless)
    assert read_tensors(saved(endless)) == {}


def test_lists_that_unfold_without_end_are_refused(monkeypatch):
    monkeypatch.setattr("lowcast.data.torch_files._MOST_VISITS", 1000)
    nested = [0]
    for _ in range(30):
        nested = [nested] * 4
    with pytest.raises(lowcast.InputError, match="repeat each other too often"):
        read_tensors(saved(nested))
