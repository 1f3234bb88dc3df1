from pathlib import Path

import numpy as np
import pytest

import lowcast
from tests.models import graph, normal

MODEL = graph("(float[1,n] x) => (float[1,n] y) { y = Neg(x) }")


def inputs_seen(data, model=MODEL):
    return [-outputs["y"] for outputs in lowcast.run(model, data).outputs()]


def test_a_generator_with_changing_shapes_is_read_once():
    assert [x.shape for x in inputs_seen({"x": normal(1, n)} for n in (2, 5))] == [(1, 2), (1, 5)]


def test_a_folder_is_read_in_natural_order():
    Path("d").mkdir()
    for number in (10, 2):
        np.save(f"d/{number}.npy", np.full((1, 1), number, np.float64))
    assert [x.item() for x in inputs_seen("d")] == [2, 10]


def test_stacked_samples_are_split():
    assert len(inputs_seen(normal(3, 4))) == len(inputs_seen(normal(3, 1, 4))) == 3


@pytest.mark.parametrize("gain", [np.float32(2), np.float32([2, 3, 4])], ids=["shared", "stacked"])
def test_a_scalar_beside_stacked_samples(gain):
    model, x = graph("(float gain, float[1,4] x) => (float[1,4] y) { y = Mul(x, gain) }"), normal(3, 4)
    assert np.array_equal(-np.concatenate(inputs_seen({"x": x, "gain": gain}, model)), x * gain[..., None])


@pytest.mark.parametrize(
    ("sample", "complaint"),
    [
        ({"X": normal(1, 2)}, r"s.npz has no input 'x' \(float32\[1, n\]\).*Is it 'X'"),
        ({"x": normal(2, 2, 2)}, r"s.npz: input 'x' has shape \[2, 2, 2\], but the model expects float32\[1, n\]"),
        ({"x": np.ones((1, 2), int)}, "s.npz: input 'x' is int64"),
        ({"x": np.full((1, 2), np.nan)}, "s.npz: input 'x' holds NaN"),
        ({"x": np.array([{}])}, "Python objects"),
    ],
)
def test_a_bad_sample_names_the_file_the_input_and_what_was_expected(sample, complaint):
    np.savez("s.npz", **sample)
    with pytest.raises(lowcast.InputError, match=complaint):
        inputs_seen("s.npz")
