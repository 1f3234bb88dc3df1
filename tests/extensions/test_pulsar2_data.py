"""Calibration data and inputs, in the forms that the vendor's scripts write."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import lowcast
from benchmarks import judge
from lowcast.extensions.pulsar2.binding import read_request
from lowcast.extensions.pulsar2.datasets import read_calibration
from lowcast.extensions.pulsar2.processors import stages_of
from lowcast.graph.load import load
from tests.models import graph, normal, rng

PAIR = "(float[1,4] a, float[1,4] b) => (float[1,4] y) { y = Sub(a, b) }"


def arrays(name, files, **settings):
    """Save a dataset, given by file name, and return its entry."""
    for file, array in files.items():
        Path(name, file).parent.mkdir(parents=True, exist_ok=True)
        np.save(Path(name, file), array)
    return {"tensor_name": name, "calibration_dataset": name, "calibration_format": "Numpy", **settings}


def numbered(pattern, numbers):
    return {pattern.format(number): np.full((1, 4), number, np.float32) for number in numbers}


def calibration(text, *entries):
    model = load(graph(text)).model
    request = read_request({"quant": {"input_configs": list(entries)}}, {})
    return read_calibration(request, stages_of(model, request.config), model)


def build(model, *entries, **top):
    onnx.save(model, "m.onnx")
    return lowcast.build({"input": "m.onnx", "output_dir": "out", "quant": {"input_configs": list(entries)}, **top})


@pytest.mark.parametrize(("first", "second"), [("a_{}", "b_{:03}"), ("{}/x", "{}/x")])
def test_files_that_do_not_pair_by_name_pair_by_order(first, second):
    samples, notes = calibration(
        PAIR, arrays("a", numbered(first, range(12))), arrays("b", numbered(second, range(12)))
    )
    assert [(each["a"].max(), each["b"].max()) for each in samples] == [(number, number) for number in range(12)]
    assert "paired by the order" in notes[0]


def test_pairing_by_order_needs_equal_counts():
    with pytest.raises(lowcast.InputError, match="3 for 'a', 2 for 'b'"):
        calibration(PAIR, arrays("a", numbered("a_{}", range(3))), arrays("b", numbered("b_{}", range(2))))


def test_names_that_are_shared_still_decide():
    samples, notes = calibration(PAIR, arrays("a", numbered("{}", [0, 1, 2])), arrays("b", numbered("{}", [1, 2, 3])))
    assert [(each["a"].max(), each["b"].max()) for each in samples] == [(1, 1), (2, 2)]
    assert "were left out" in notes[0]


@pytest.mark.parametrize(("size", "count"), [(0, 32), (-1, 34), (5, 5)])
def test_a_size_of_zero_is_the_default(size, count):
    entry = arrays("a", numbered("{}", range(34)), calibration_size=size)
    assert len(calibration("(float[1,4] a) => (float[1,4] y) { y = Neg(a) }", entry).samples) == count


def as_calibrated(pixels, height, width):
    Path("set").mkdir(exist_ok=True)
    Image.fromarray(pixels).save("set/0.png")
    text = f"(float[1,3,{height},{width}] x) => (float[1,3,{height},{width}] y) {{ y = Neg(x) }}"
    [sample] = calibration(text, {"tensor_name": "x", "calibration_dataset": "set"}).samples
    return sample["x"][0, ::-1].transpose(1, 2, 0)


@pytest.mark.parametrize("size", [(4, 5), (16, 20), (23, 9)])
def test_images_are_resized_without_smoothing(size):
    """ONNX's linear Resize, between pixel centres and without antialiasing, is OpenCV's rule."""
    pixels = rng.integers(0, 256, (16, 20, 3), np.uint8)
    text = '(float[16,20,3] x) => (float[h,w,3] y) { y = Resize<mode="linear">(x, , , size) }'
    [[want]] = judge.run(graph(text, size=[*size, 3]), [{"x": pixels.astype(np.float32)}])
    np.testing.assert_allclose(as_calibrated(pixels, *size), want, atol=0.501)


def test_transparent_pixels_keep_their_colour():
    assert as_calibrated(np.uint8([[[9, 8, 7, 0]]]), 1, 1).tolist() == [[[9, 8, 7]]]


@pytest.mark.parametrize(("given", "dtype"), [("S64", np.int64), ("S32", np.int32), (None, np.int64)])
def test_token_ids(given, dtype):
    table = normal(600, 8)
    model = graph("(int64[1,5] ids) => (float[1,5,8] y) { y = Gather(table, ids) }", table=table)
    entry = arrays("ids", {str(index): rng.integers(0, 600, (1, 5)) for index in range(8)})
    result = build(model, entry, input_processors=[{"tensor_name": "ids", "src_dtype": given}])
    ids = np.load("ids/0.npy")
    np.testing.assert_allclose(judge.run(result.model, [{"ids": ids.astype(dtype)}])[0][0], table[ids], atol=0.05)
    assert any("stays int64" in note for note in result.notes) == (given is None)


def test_extra_shapes_at_one_index_go_together():
    entries = [arrays(name, {str(index): normal(1, 4) for index in range(8)}) for name in "ab"]

    def with_widths(**widths):
        processors = [
            {"tensor_name": name, "src_extra_shapes": [{"shape": [1, width]} for width in each]}
            for name, each in widths.items()
        ]
        return build(graph(PAIR), *entries, input_processors=processors)

    result = with_widths(a=[6, 9], b=[6, 9])
    assert judge.run(result.model, [{"a": normal(1, 9), "b": normal(1, 9)}])[0][0].shape == (1, 9)
    with pytest.raises(lowcast.InputError, match=r"'a' at \[1, 6\] and 'b' at \[1, 9\]"):
        with_widths(a=[6, 9], b=[9, 6])


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"target_hardware": "AX620L"}, "target_hardware 'AX620L' is not in Pulsar2's manual"),
        ({"npu_mode": "ISP2"}, "npu_mode 'ISP2' is not in Pulsar2's manual"),
        ({"input_processors": [{"src_layout": "NHWC"}]}, "src_layout has no effect on 'a'"),
        ({"const_processors": [{"name": "k", "data": [1, 2, 3, 4], "data_path": "gone.bin"}]}, "data_path is not read"),
    ],
)
def test_what_changes_nothing_gets_a_note_and_stops_nothing(change, said):
    model = graph("(float[1,4] a) => (float[1,4] y) { y = Mul(a, k) }", k=np.ones(4, np.float32))
    result = build(model, arrays("a", {str(index): rng.random((1, 4), np.float32) for index in range(16)}), **change)
    assert result.verdict == "pass" and any(said in note for note in result.notes)
