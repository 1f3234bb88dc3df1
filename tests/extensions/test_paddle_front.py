"""What happens before Paddle is started, and so needs none."""

import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest

import lowcast
from lowcast.extensions.paddle.options import PaddleOptions, resolve_lists
from lowcast.extensions.paddle.saved import locate, names_paddle
from lowcast.graph.load import load

PIR = '{"base_code":{"magic":"pir","trainable":true,"version":4},"program":{}}'
RELU = '<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (float[2] y) { [relu] y = Relu(x) }'


@pytest.fixture(autouse=True)
def _no_paddle_python(monkeypatch):
    monkeypatch.delenv("LOWCAST_PADDLE_PYTHON", raising=False)


def folder_of(*names):
    Path("m").mkdir()
    for name in names:
        Path("m", name).write_text("{}" if name == "config.json" else PIR)


@pytest.mark.parametrize(
    ("files", "given", "found"),
    [
        ("model.json model.pdiparams config.json", "m", "model.json model.pdiparams"),
        ("a.json a.pdmodel a.pdiparams", "m", "a.json a.pdiparams"),
        ("a.json a.pdmodel a.pdiparams", "m/a.pdmodel", "a.pdmodel a.pdiparams"),
        ("v1.2.pdmodel v1.2.pdiparams b.pdmodel", "m/v1.2", "v1.2.pdmodel v1.2.pdiparams"),
        ("inference.pdmodel inference.pdiparams", "m/inference.pdiparams", "inference.pdmodel inference.pdiparams"),
        ("a.pdmodel b.pdiparams", "m", "a.pdmodel"),
        ("__model__ __params__", "m", "__model__ __params__"),
        ("model params", "m", "model params"),
    ],
)
def test_usual_file_names(files, given, found):
    folder_of(*files.split())
    assert names_paddle(given)
    assert [file.name for file in locate(Path(given)).files] == found.split()


def test_onnx_files_are_left_alone():
    folder_of("model", "model.onnx", "model.json")
    assert not any(map(names_paddle, ["m/model", "m/model.onnx", "missing.onnx", "x" * 5000, onnx.ModelProto()]))


@pytest.mark.parametrize(
    ("files", "given", "complaint"),
    [
        ("a.json b.pdmodel", "m", "several Paddle models: a.json, b.pdmodel"),
        ("config.json", "m", "holds no Paddle program"),
        ("config.json", "m/config.json", "neither an ONNX model nor a Paddle program"),
        ("best.pdparams", "m/best.pdparams", "weights alone"),
        ("", "m/gone.pdmodel", "Cannot read the model"),
    ],
)
def test_what_is_not_one_program(files, given, complaint):
    folder_of(*files.split())
    with pytest.raises(lowcast.InputError, match=complaint):
        lowcast.lower(given, precision="fp16")


@pytest.mark.skipif(importlib.util.find_spec("paddle2onnx") is not None, reason="this Python has paddle2onnx")
@pytest.mark.parametrize(
    ("python", "cause"), [(None, "This Python lacks"), ("nowhere", "no Python at"), (sys.executable, "No module named")]
)
def test_without_paddle_the_error_says_how_to_get_it(python, cause):
    folder_of("model.json")
    with pytest.raises(lowcast.InputError, match=f"{cause}.*-m venv paddle-env && .* install paddlepaddle=="):
        lowcast.lower("m", precision="fp16", paddle_python=python)


@pytest.mark.parametrize(
    "words", ["--paddle-python p", "--black-list exp", "--white-list exp", "--keep-io-types", "--no-keep-io-types"]
)
def test_paddle_options_with_an_onnx_model(cli, words):
    onnx.save(onnx.parser.parse_model(RELU), "model.onnx")
    code, printed = cli("lower", "model.onnx", "-o", "out.onnx", "--precision", "fp16", *words.split())
    assert code == 2 and f"{words.split()[0]} is only for Paddle models" in printed


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"input_spec": []}, "for a live layer"),
        ({"keep_io_types": True, "lower_io": True}, "opposite"),
        ({"black_list": ["exp"], "plan": lowcast.Plan("fp16")}, "replayed as it stands"),
    ],
)
def test_options_that_do_not_go_together(options, complaint):
    folder_of("model.json")
    with pytest.raises(lowcast.InputError, match=complaint):
        lowcast.lower("m", precision="fp16", **options)


def test_a_misspelt_op_gets_a_suggestion():
    model = load(onnx.parser.parse_model(RELU)).model
    with pytest.raises(lowcast.InputError, match="Did you mean 'layer_norm'"):
        resolve_lists(PaddleOptions(black_list="layer_nrom"), model, {}, {"layer_nrom": "layer_nrom"}, ["layer_norm"])


@pytest.mark.parametrize("words", ["inspect m/model.json", "compare m out.onnx", "run m/model --data d -o out"])
def test_other_commands_point_to_lower(cli, words):
    folder_of("model.json")
    code, printed = cli(*words.split())
    assert code == 2 and "is a Paddle model, which only `lower` reads" in printed


def test_a_report_cannot_replace_the_program(cli):
    folder_of("model.json")
    code, printed = cli("lower", "m", "-o", "out.onnx", "--precision", "fp16", "--report", "m/model.json")
    assert code == 2 and "also an input" in printed
    assert Path("m/model.json").read_text() == PIR


@pytest.mark.parametrize(("earlier", "left"), [([], ["out.source.onnx"]), (["out.onnx"], ["out.onnx"])])
def test_an_export_that_fails_its_check_is_kept_but_not_beside_an_earlier_model(monkeypatch, earlier, left):
    def fail(*_):
        raise lowcast.RunError("The export fails.")

    export = SimpleNamespace(source=load(onnx.parser.parse_model(RELU)))
    monkeypatch.setattr("lowcast.api.lower.export_if_paddle", lambda *_, **__: export)
    monkeypatch.setattr("lowcast.api.lower.reference_for", fail)
    for name in earlier:
        Path(name).write_text("earlier")
    with pytest.raises(lowcast.RunError, match="The export fails"):
        lowcast.lower("inference", "out.onnx", precision="fp16")
    assert [file.name for file in Path().glob("*.onnx")] == left
