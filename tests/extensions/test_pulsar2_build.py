import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from PIL import Image

import lowcast
from benchmarks import judge
from lowcast.data.pickles import read_numpy_objects
from lowcast.extensions.pulsar2.analysis import integer_check
from lowcast.extensions.pulsar2.schema import Compiler
from lowcast.graph.load import load
from lowcast.runtime.emulator import Emulator
from lowcast.targets import load_target
from tests.models import cnn, graph, normal, rng

MEAN, STD = [120, 110, 100], [60, 55, 50]


def pack(folder, kind="tar"):
    Path(folder, "notes.txt").write_text("not a sample")
    return shutil.make_archive(folder, kind, ".", folder)


@pytest.fixture
def pixels():
    """Saves the model and an archive of smooth pictures, and returns those as RGB."""
    onnx.save(cnn()[0], "model.onnx")
    Path("pictures").mkdir()
    small = rng.integers(0, 256, (12, 3, 3, 3), np.uint8)
    pictures = [Image.fromarray(each).resize((12, 12), Image.Resampling.BILINEAR) for each in small]
    for index, picture in enumerate(pictures):
        picture.save(f"pictures/{index}.png")
    pack("pictures")
    return np.stack(pictures)


def config(processor=None, quant=None, **top):
    images = {
        "tensor_name": "x",
        "calibration_dataset": "pictures.tar",
        "calibration_mean": MEAN,
        "calibration_std": STD,
    }
    return {
        "input": "model.onnx",
        "output_dir": "out",
        "quant": {"input_configs": [images], **(quant or {})},
        "input_processors": [{"tensor_name": "DEFAULT", "tensor_format": "RGB", **(processor or {})}],
        **top,
    }


def cosine(result, given, pixels, source=None):
    """The written file on what the device is given, against the float model on the pixels, normalised by hand."""
    x = ((pixels - np.float32(MEAN)) / np.float32(STD)).transpose(0, 3, 1, 2)
    want = judge.run(source or onnx.load("model.onnx"), [{"x": x}])
    return judge.agreement(want, judge.run(onnx.load(result.output), [{"x": given}]))[1]


def test_a_build_shows_its_passes_and_writes_model_plan_and_report(cli, pixels):
    settings = config({"src_dtype": "U8", "src_layout": "NHWC"}, npu_mode="NPU3", compiler={"check": 2})
    Path("c.json").write_text(json.dumps(settings))
    words = ["--output_name=net.axmodel", "--quant.precision_analysis", "--onnx_opt.model_check", "true"]
    code, printed = cli("build", "--config", "c.json", *words, "--report", "build.html")
    assert code == 0, printed
    for line in ("Calibrating...", "Ops: ", "Precision analysis", "npu_mode", "does not produce", "built into"):
        assert line in printed
    report = json.loads(Path("out/report.json").read_text())
    assert report["verdict"] == "pass" and [each["passed"] for each in report["checks"]] == [True, True]
    assert lowcast.Plan.load("out/net.plan.json").precision == "int8"
    assert "c3_Conv" in Path("out/quant/debug/precision_analysis_table.txt").read_text()
    written = onnx.load_model_from_string(Path("out/net.axmodel").read_bytes())
    onnx.checker.check_model(written, full_check=True)


def test_processors_take_what_the_device_gives(pixels):
    result = lowcast.build(config({"src_dtype": "U8", "src_layout": "NHWC"}))
    assert cosine(result, pixels, pixels) > 0.999
    result = lowcast.build(config({"mean": [0], "std": [1]}))
    assert cosine(result, ((pixels - np.float32(MEAN)) / np.float32(STD)).transpose(0, 3, 1, 2), pixels) > 0.999
    result = lowcast.build(config({"src_dtype": "U16", "scale": 0.25, "zeropoint": 9}))
    assert cosine(result, pixels.transpose(0, 3, 1, 2).astype(np.uint16) * 4 + 9, pixels) > 0.999


def test_slicing_and_padding_count_from_each_end_of_an_axis(pixels):
    edges = {"slicing": [0, 0, 0, 0, 2, 1, 0, 0], "padding": [0, 0, 0, 0, 0, 0, 0, 3], "padding_constant_value": 114}
    result = lowcast.build(config({"src_dtype": "U8", "src_layout": "NHWC", **edges}))
    pixels[:, :, 9:] = 114
    assert cosine(result, np.pad(pixels[:, :, :9], [(0, 0), (2, 1), (0, 0), (0, 0)]), pixels) > 0.999


@pytest.mark.parametrize("kind", ["YUV420SP", "YVU420SP", "YUYV422", "UYVY422"])
def test_camera_frames_are_converted_as_pillow_does(pixels, kind):
    planes = np.stack([Image.fromarray(each).convert("YCbCr") for each in pixels])
    y, chroma = planes[..., 0], planes[:, :: 2 if "420" in kind else 1, ::2, 1:]
    planes[..., 1:] = chroma.repeat(2 if "420" in kind else 1, 1).repeat(2, 2)
    seen = np.stack([Image.frombytes("YCbCr", (12, 12), each.tobytes()).convert("RGB") for each in planes])
    pairs = (chroma[..., ::-1] if kind == "YVU420SP" else chroma).reshape(12, -1, 12)
    if "420" in kind:
        frames = np.concatenate([y, pairs], 1)[..., None]
    else:
        frames = np.stack([y, pairs] if kind == "YUYV422" else [pairs, y], -1)
    result = lowcast.build(config({"src_format": kind, "src_dtype": "U8", "csc_mode": "FullRange"}))
    assert result.verdict == "pass" and cosine(result, frames, seen) > 0.999


def test_outputs_can_be_permuted_and_left_as_bytes(pixels):
    plain = lowcast.build(config()).model
    result = lowcast.build(config(output_processors=[{"tensor_name": "y", "dst_perm": [1, 0], "output_dtype": "U8"}]))
    note = next(note for note in result.notes if "is uint8" in note).rstrip(".").split()
    sample = [{"x": pixels.transpose(0, 3, 1, 2).astype(np.float32)}]
    stored = judge.run(result.model, sample)[0][0]
    np.testing.assert_allclose(
        (stored.T - float(note[-1])) * float(note[-5]), judge.run(plain, sample)[0][0], atol=1e-5
    )


@pytest.mark.parametrize("change", [{"dst_perm": [0, 1, 3, 2]}, {"output_dtype": "U8"}])
def test_an_output_that_feeds_other_nodes_reaches_them_unchanged(pixels, change):
    model = onnx.load("model.onnx")
    model.graph.output.append(onnx.helper.make_tensor_value_info("p", onnx.TensorProto.FLOAT, ["n", 16, 6, 6]))
    onnx.save(model, "model.onnx")
    sample = [{"x": pixels.transpose(0, 3, 1, 2).astype(np.float32)}]
    plain, changed = (lowcast.build(config(output_processors=each)) for each in ([], [{"tensor_name": "p", **change}]))
    np.testing.assert_array_equal(*(judge.run(each.model, sample)[0][0] for each in (plain, changed)))


def test_processors_that_cannot_give_the_calibrated_input_are_named(pixels):
    result = lowcast.build(config({"src_dtype": "U8", "mean": [0], "std": [1]}))
    assert result.sqnr_db < result.lowered.sqnr_db - 6 and any("Check src_dtype" in note for note in result.notes)


def test_files_of_one_row_fill_a_fixed_batch(pixels):
    Path("rows").mkdir()
    for index in range(8):
        np.save(f"rows/{index}", normal(1, 3, 12, 12))
    rows = {"tensor_name": "x", "calibration_dataset": "rows", "calibration_format": "Numpy"}
    assert lowcast.build(config(quant={"input_configs": [rows]}, input_shapes="x:4x3x12x12")).lowered.samples == 2


def test_a_name_beats_a_type_which_beats_a_range(pixels):
    layers = [
        {"layer_name": "c2_Conv", "data_type": "FP32"},
        {"op_type": "Conv", "data_type": "U8"},
        {"start_tensor_names": "p", "end_tensor_names": ["sum"], "data_type": "U16"},
        {"op_types": ["Silu"], "data_type": "U16"},
    ]
    result = lowcast.build(config(quant={"layer_configs": layers}))
    chosen = {name: each.precision for name, each in result.lowered.plan.nodes.items()}
    assert chosen == {"c1_Conv": "int8", "c2_Conv": "fp32", "r2_Relu": "int16", "c3_Conv": "int8", "sum_Add": "int16"}
    assert any("layer_configs[3] has no effect" in note for note in result.notes)


@pytest.mark.parametrize("mode", ["Reference", "NPUBackend"])
def test_errors_add_up_end_to_end_but_not_per_layer(pixels, mode):
    last = {}
    for method in ("PerLayer", "EndToEnd"):
        quant = {"precision_analysis": True, "precision_analysis_method": method, "precision_analysis_mode": mode}
        layers = lowcast.build(config(quant=quant)).layers
        assert {"c1_Conv", "sum_Add", "y_Gemm"} <= {each.node for each in layers}
        assert all(each.cosine > 0.99 and each.type == "U8" for each in layers)
        last[method] = next(each.mse for each in layers if each.node == "sum_Add")
    assert last["EndToEnd"] > 1.1 * last["PerLayer"]


def test_the_check_names_a_layer_whose_integer_arithmetic_differs():
    model = graph("(float[1,64] x) => (float[1,2] y) { y = MatMul(x, w) }", w=np.ones((64, 2), np.float32))
    data = [{"x": rng.random((1, 64), np.float32)} for _ in range(4)]
    quantised = load(lowcast.lower(model, precision="int8", target="npu", data=data).model).model
    exact, saturating = (
        integer_check(quantised, Compiler(check=2), Emulator(load_target(t)), data) for t in ("npu", "x86-avx2")
    )
    assert exact.passed and not saturating.passed and "'y_MatMul' is off by" in saturating.detail


def test_a_tolerance_widens_what_the_config_leaves_free(pixels):
    assert not lowcast.build(config()).lowered.plan.nodes
    result = lowcast.build(config(), min_sqnr=42)
    assert result.verdict == "pass" and result.sqnr_db >= 42 and result.lowered.plan.nodes
    assert any("feedback" in each.reason for each in result.lowered.plan.weights.values())


def test_switches_reach_the_quantiser(pixels):
    plain = lowcast.build(config(onnx_opt={"disable_onnx_optimization": True})).lowered.plan
    tuned = lowcast.build(config(quant={"enable_adaround": True, "conv_bias_data_type": "FP32"})).lowered.plan
    assert not plain.folds and tuned.folds == ("n1_BatchNormalization",)
    assert plain.scheme.integer_bias and not tuned.scheme.integer_bias
    assert [any("feedback" in each.reason for each in plan.weights.values()) for plan in (plain, tuned)] == [
        False,
        True,
    ]


def test_shapes_constants_and_attributes_are_patched(pixels):
    settings = config(
        {"src_extra_shapes": [{"shape": [2, 3, 20, 20]}]},
        input_shapes="x:2x3x12x12",
        const_processors=[{"name": "b4", "data": list(range(10))}],
        op_processors=[{"op_name": "y_Gemm", "attrs": {"beta": 2}}],
        compiler={"max_dynamic_batch_size": 4},
        debug={"dump_frontend_graph": True},
    )
    result = lowcast.build(settings)
    source = onnx.load("model.onnx")
    next(each for each in source.graph.initializer if each.name == "b4").raw_data = np.arange(0, 20, 2, "f").tobytes()
    assert cosine(result, pixels.transpose(0, 3, 1, 2).astype(np.float32), pixels, source) > 0.999
    assert judge.run(result.model, [{"x": normal(3, 3, 20, 20)}])[0][0].shape == (3, 10)
    assert lowcast.lower("out/frontend/optimized.onnx", plan="out/compiled.plan.json").plan.folds


def test_inputs_are_matched_by_file_name_or_come_in_one_dict():
    text = "(float[1,8] a, int64[1,8] b) => (float[1,8] y) { f = Cast<to=1>(b)  y = Add(a, f) }"
    onnx.save(graph(text), "m.onnx")
    for folder in ("a", "b", "both"):
        Path(folder).mkdir()
    for index in range(4):
        a, b = normal(1, 8), rng.integers(0, 4, (1, 8))
        np.save(f"a/{index}", a), b.tofile(f"b/{index}.bin"), np.save(f"both/{index}", {"a": a, "b": b})
    separate = [("a", "a", "Numpy"), ("b", "b", "Binary")]
    found = []
    for entries in (separate, [("DEFAULT", "both", "NumpyObject")]):
        sets = [
            {"tensor_name": n, "calibration_dataset": pack(f, "gztar"), "calibration_format": k} for n, f, k in entries
        ]
        settings = {"quant": {"input_configs": sets}, "input_processors": [{"tensor_name": "b", "src_dtype": "S32"}]}
        found.append(lowcast.build(settings, {"input": "m.onnx", "output_dir": "out"}).model)
    assert found[0] == found[1] and found[0].graph.input[1].type.tensor_type.elem_type == onnx.TensorProto.INT32


def test_a_pickled_dict_never_runs_code():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    np.save("trap", {"x": Trap()})
    with pytest.raises(lowcast.InputError, match="not a NumPy array"):
        read_numpy_objects(Path("trap.npy"))
    assert not Path("sprung").exists()
    array = np.asfortranarray(normal(2, 3).astype(">f4"))
    np.save("fine", {"x": array})
    np.testing.assert_array_equal(read_numpy_objects(Path("fine.npy"))["x"], array)


def test_a_model_with_q_dq_around_only_its_matrix_ops_builds_without_data(cli, pixels):
    model, draw = cnn()
    onnx.save(model, "float.onnx")
    data = [draw() for _ in range(8)]

    class Reader(quantization.CalibrationDataReader):
        def get_next(self, pending=iter(data)):  # noqa: B008
            return next(pending, None)

    options = {
        "per_channel": True,
        "op_types_to_quantize": ["Conv", "Gemm"],
        "activation_type": quantization.QuantType.QUInt8,
    }
    quantization.quantize_static("float.onnx", "q.onnx", Reader(), **options)
    settings = {"model_type": "QuantONNX", "target_hardware": "AX650", "onnx_opt": {"disable_onnx_optimization": True}}
    Path("c.json").write_text(json.dumps(settings))
    code, printed = cli("build", "--config", "c.json", "--input", "q.onnx", "--output_dir", "out")
    assert code == 0 and "UNVERIFIED" in printed and "Left in float: " in printed
    pinned = config(quant={"layer_configs": [{"op_type": "Conv", "data_type": "FP32"}]}, input="q.onnx", output_dir="b")
    assert any("layer_configs[0] has no effect" in note for note in lowcast.build(pinned | settings).notes)
    assert judge.agreement(judge.run(model, data), judge.run(onnx.load("out/compiled.onnx"), data))[1] > 0.999


def test_a_bad_calibration_file_is_named(pixels):
    Path("arrays").mkdir()
    for name, factor in (("good", 1), ("spoilt", np.nan)):
        np.save(f"arrays/{name}.npy", normal(1, 3, 12, 12) * factor)
    entry = {"tensor_name": "x", "calibration_dataset": pack("arrays"), "calibration_format": "Numpy"}
    with pytest.raises(lowcast.InputError, match=r"arrays\.tar.*spoilt\.npy: input 'x' holds NaN"):
        lowcast.build(config(quant={"input_configs": [entry]}, input_processors=[]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "QuantONNX"}, "no DequantizeLinear"),
        ({"model_type": "QuantAxModel"}, "closed format"),
        ({"output_name": "../x.onnx"}, "file name of its own"),
        ({"output_dir": ".", "output_name": "model.onnx"}, "also an input"),
        ({"input_shapes": "x:3x12"}, "2 axes"),
        ({"quant": {}}, "needs quant.input_configs"),
        ({"quant": {"input_configs": [{"tensor_name": "x", "calibration_dataset": "s3://b/x.tar"}]}}, "only local"),
        ({"input_processors": [{"tensor_name": "xx"}]}, "Did you mean 'x'"),
        ({"input_processors": [{"tensor_layout": "NHWC", "mean": [0], "std": [1]}]}, "not an image in NHWC"),
        ({"input_processors": [{"std": [1, 2]}]}, "3 channels"),
        ({"input_processors": [{"src_format": "YUV420SP"}]}, "needs csc_mode"),
        ({"output_processors": [{"dst_perm": [0, 2, 1]}]}, "no order of the axes"),
        ({"op_processors": [{"op_name": "p_MaxPool", "attrs": {"ceil": 1}}]}, "no attribute 'ceil'"),
    ],
)
def test_a_config_that_cannot_be_built_says_why(pixels, change, message):
    with pytest.raises(lowcast.InputError, match=message):
        lowcast.build(config() | change)
    assert not Path("out").exists()
