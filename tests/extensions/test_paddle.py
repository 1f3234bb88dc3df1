"""With real Paddle. `make test-paddle` makes the environments that these need."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

import lowcast

HERE = Path(__file__).parent
PADDLE3, PADDLE2 = (
    os.environ.get(name) and Path(os.environ[name]).absolute()
    for name in ("LOWCAST_TEST_PADDLE3_PYTHON", "LOWCAST_TEST_PADDLE2_PYTHON")
)
pytestmark = pytest.mark.skipif(
    not (PADDLE3 and PADDLE2), reason="needs Paddle 3 and Paddle 2, which `make test-paddle` installs"
)
FLOAT, HALF, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.INT64


def call(*words, **options):
    ended = subprocess.run([str(word) for word in words], capture_output=True, text=True, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("paddle")
    for python in (PADDLE2, PADDLE3):
        call(python, HERE / "paddle_models.py", root)
    return root


@pytest.fixture(scope="module")
def paddle_packages():
    return call(PADDLE3, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip()


@pytest.fixture(autouse=True)
def _paddle_python(monkeypatch):
    monkeypatch.setenv("LOWCAST_PADDLE_PYTHON", str(PADDLE3))


def against_eager_paddle(path, folder, runtime=onnxruntime.InferenceSession, count=None):
    """The worst output's SQNR, worked out without lowcast."""
    inputs = onnx.load(path).graph.input
    types = {each.name: onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type) for each in inputs}
    session, sums = runtime(str(path)), 0
    for file in sorted((folder / "samples").iterdir())[:count]:
        outputs = session.run(None, {name: array.astype(types[name]) for name, array in np.load(file).items()})
        pairs = list(zip(np.load(folder / "expected" / file.name).values(), outputs, strict=True))
        assert [want.shape for want, _ in pairs] == [got.shape for _, got in pairs]
        sums += np.array([(np.sum(want**2), np.sum((got.astype(np.float64) - want) ** 2)) for want, got in pairs])
    return 10 * np.log10(np.min(sums[:, 0] / (sums[:, 1] + 1e-30)))


def end_types(path):
    graph = onnx.load(path).graph
    return [[each.type.tensor_type.elem_type for each in ends] for ends in (graph.input, graph.output)]


@pytest.mark.parametrize(
    ("name", "file", "ends"),
    [
        ("resnet18", "inference.json", [[FLOAT], [FLOAT]]),
        ("text_and_image", "model", [[INT64, FLOAT], [FLOAT, FLOAT]]),
        ("resnet18_half", "inference.pdmodel", [[HALF], [HALF]]),
        ("mixed_json", "", [[HALF], [FLOAT]]),
    ],
)
def test_saved_models_become_float16(saved, name, file, ends):
    folder = saved / name
    result = lowcast.lower(folder / file, "out.onnx", precision="fp16", data=folder / "samples")
    assert result.verdict == "pass" and result.sqnr_db >= 40 and result.macs["float16"] >= 0.99
    assert end_types("out.onnx") == ends
    assert against_eager_paddle("out.onnx", folder) >= 40
    assert against_eager_paddle("out.onnx", folder, ReferenceEvaluator, count=1) >= 40  # it rounds truly


def test_live_layers(paddle_packages, tmp_path):
    call(sys.executable, HERE / "paddle_live.py", paddle_packages, tmp_path)
    facts = json.loads(Path("facts.json").read_text())
    assert facts["verdict"] == "pass" and facts["sqnr_db"] >= 40 and facts["macs"]["float16"] >= 0.99
    assert end_types("out.onnx") == [[INT64, HALF], [HALF, HALF]]
    assert against_eager_paddle("out.onnx", tmp_path) >= 40
    assert against_eager_paddle("out.onnx", tmp_path, ReferenceEvaluator, count=1) >= 40
    assert facts["masks"]  # although float16 outputs keep even the source from matching Paddle closely
    assert facts["unchanged"]
    assert facts["decorated"] == "pass"
    assert "needs input_spec" in facts["no_spec"]
    assert "cannot save TextAndImage" in facts["wrong_spec"] and "image" in facts["wrong_spec"]


def test_lists_take_old_and_new_names_and_yield_to_pins(saved):
    result = lowcast.lower(
        saved / "text_and_image",
        "out.onnx",
        precision="fp16",
        black_list={"gelu", "lookup_table_v2", "Softmax", "elementwise_add", "conv2d_transpose"},
        white_list=["pd_op.add"],
        force_nodes=["softmax/Softmax.1"],
        keep_io_types=False,
    )
    pinned = {name: choice.precision for name, choice in result.plan.nodes.items() if "pinned" in choice.reason}
    kept = {name for name, precision in pinned.items() if precision == "fp32"}
    assert {name.partition(".")[0] for name in kept} == {
        *(f"gelu/{op_type}" for op_type in ("Div", "Erf", "Add", "Mul")),
        "embedding/Gather",
        "softmax/Softmax",
    }
    assert pinned["softmax/Softmax.1"] == pinned["add/Add.0"] == "fp16"
    assert end_types("out.onnx") == [[INT64, HALF], [HALF, HALF]]
    notes = " ".join(result.notes)
    assert "white list wins" in notes and "No node comes from conv2d_transpose" in notes
    assert result.verdict == "unverified" and "made-up sample. The float32 export agrees" in notes


def test_int8_from_a_mixed_pdmodel_and_the_advice_after_it(saved, cli):
    folder = saved / "mixed"
    before = {file: file.read_bytes() for file in folder.glob("inference.*")}
    options = ["--precision", "int8", "--data", folder / "samples", "--no-keep-io-types", "--paddle-python", PADDLE3]
    code, printed = cli("lower", folder, "-o", "out.onnx", *options)
    assert code == 0 and "against Paddle's own float32 output" in printed
    assert end_types("out.onnx") == [[FLOAT], [FLOAT]]
    assert against_eager_paddle("out.source.onnx", folder) >= 100
    assert cli(*shlex.split(printed.partition("Next: lowcast ")[2].splitlines()[0]))[0] == 0
    assert cli("lower", "out.source.onnx", "-o", "again.onnx", "--plan", "out.plan.json")[0] == 0
    assert Path("again.onnx").read_bytes() == Path("out.onnx").read_bytes()
    assert {file: file.read_bytes() for file in folder.glob("inference.*")} == before


@pytest.mark.parametrize("name", ["awkward", "oldest", "bfloat16"])
def test_the_export_is_true_to_paddle(saved, name):
    result = lowcast.lower(saved / name, "out.onnx", precision="fp16", data=saved / name / "samples", lower_io=True)
    assert result.verdict == "pass"
    assert against_eager_paddle("out.source.onnx", saved / name) >= 100


def test_an_export_that_differs_is_not_blamed_on_rounding(saved, cli):
    folder = saved / "noisy"
    code, printed = cli("lower", folder, "-o", "out.onnx", "--precision", "fp16", "--data", folder / "samples")
    assert code == 1
    assert "export already differs" in printed and "nothing was searched" in " ".join(printed.split())


def test_an_op_without_a_converter_is_named_in_this_interpreter(saved, paddle_packages):
    paths = [os.environ.get("PYTHONPATH"), sysconfig.get_path("purelib"), paddle_packages]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "LOWCAST_PADDLE_PYTHON": ""}
    words = [sys.executable, "-m", "lowcast", "lower", saved / "unexportable", "-o", "out.onnx", "--precision", "fp16"]
    ended = subprocess.run(words, env=environment, capture_output=True, text=True)
    assert ended.returncode == 3 and "no converter for digamma." in ended.stderr
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("file", "source", "complaint"),
    [
        ("inference.pdiparams", None, "inference.pdiparams is missing"),
        ("inference.pdiparams", "awkward/inference.pdiparams", r"has shape \[16, 4\] in the program"),
        ("inference.pdmodel", "mixed/samples/0.npz", "cannot read the program"),
    ],
)
def test_damaged_models(saved, file, source, complaint):
    folder = shutil.copytree(saved / "noisy", Path("model"))
    shutil.copyfile(saved / source, folder / file) if source else (folder / file).unlink()
    with pytest.raises(lowcast.InputError, match=complaint):
        lowcast.lower(folder / file, precision="fp16")


def test_a_sample_that_paddle_refuses(saved):
    sample = {"ids": np.full((1, 4), 100), "image": np.zeros((1, 3, 32, 32), np.float32)}
    with pytest.raises(lowcast.InputError, match=r"Paddle does not run .* on sample 0.*but got 100"):
        lowcast.lower(saved / "text_and_image", precision="fp16", data=sample)
