import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lowcast
from tests import cases
from tests.models import mlp, on_disk, samples


@pytest.fixture
def files():
    return on_disk(mlp(), samples(h0=(4, 16)))


def report(path="r.json"):
    return json.loads(Path(path).read_text())


def test_the_demo_shows_the_break_and_mends_it_and_its_next_command_runs(cli):
    code, text = cli("demo")
    assert code == 0
    assert text.index("FAIL") < text.index("overflow") < text.index("PASS")
    assert cli(*shlex.split(text.splitlines()[-1])[2:])[0] == 0


def test_exit_codes_and_report_keys(cli, files):
    model, data = files
    lower = ("lower", model, "-o", "out.onnx", "--precision", "fp16", "--report", "r.json")
    assert cli(*lower, "--data", data)[0] == 0
    assert (report()["schema"], report()["verdict"]) == (1, "pass")
    assert report()["sqnr_db"] > 40 > report()["cosine"] > 0.999
    assert (cli(*lower)[0], report()["verdict"], report()["sqnr_db"]) == (0, "unverified", None)
    assert (cli(*lower, "--data", data, "--min-sqnr", 200)[0], report()["verdict"]) == (1, "fail")
    assert (cli(*lower, "--data", "nowhere")[0], report()["verdict"]) == (2, "error")


def test_a_model_that_cannot_run_is_exit_3(cli, files):
    model, data = files
    cli("lower", model, "-o", "b.onnx", "--precision", "bf16")
    assert cli("compare", model, "b.onnx", "--data", data)[0] == 0
    assert cli("compare", model, "b.onnx", "--data", data, "--backend", "ort")[0] == 3


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("lower model.onnx -o out.onnx --precision fp61", "Did you mean 'fp16'"),
        ("lower model.onnx -o model.onnx --precision fp16", "also an input"),
        ("lower model.onnx -o out.onnx --precision fp16 --keep-op Matmul", "Did you mean 'MatMul'"),
        ("lower model.onnx -o out.onnx --precision fp16 --min-cosine 99", "between -1 and 1"),
        ("lower model.onnx -o out.onnx --precision fp16 --target generik", "Did you mean 'generic'"),
        ("lower model.onnx -o out.onnx --precision fp16 --metric no_such:f", "cannot import"),
        ("lower model.onnx -o out.onnx --precision fp16 --report r.txt", ".json or .html"),
        ("lower missing.onnx -o out.onnx --precision fp16", "missing.onnx"),
        ("run model.onnx --data model_data -o model_data", "also an input"),
        ("run model.onnx --data model_data -o out --backend tpu", "no backend"),
        ("lower model.onnx", "required"),
    ],
)
def test_bad_usage_is_exit_2_and_changes_nothing(cli, files, words, complaint):
    Path("out.onnx").write_text("mine")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    code, text = cli(*words.split())
    assert code == 2
    assert complaint in text
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


def test_run_writes_one_file_for_each_sample(cli, files):
    assert cli("run", files[0], "--data", files[1], "-o", "out")[0] == 0
    assert [np.load(file)["h3"].shape for file in sorted(Path("out").iterdir())] == [(4, 16)] * 8


def test_a_metric_from_a_file(cli, files):
    Path("mine.py").write_text("def score(want, got):\n    return 0.5\n")
    code, text = cli("compare", files[0], files[0], "--data", files[1], "--metric", "mine.py:score")
    assert code == 1
    assert "metric 0.5" in text


def test_names_stay_text(cli):
    model, draw = cases.square_overflow()
    model.graph.node[1].name = "<script>[bold]\x1b[2J"
    source, data = on_disk(model, [draw()])
    lowcast.lower(source, "plain.onnx", plan=lowcast.Plan("fp16"))
    _, text = cli("compare", source, "plain.onnx", "--data", data, "--report", "r.html")
    assert r"<script>[bold]\x1b[2J" in text
    assert "&lt;script&gt;[bold]" in Path("r.html").read_text()
    assert "<script>[bold]" not in Path("r.html").read_text()


def test_the_same_input_gives_the_same_bytes_in_any_process():
    lowcast.demo("d")
    for seed in ("1", "2"):
        words = f"-m lowcast lower d/model.onnx -o {seed}.onnx --precision bf16 --data d/samples --min-sqnr 42"
        subprocess.run([sys.executable, *words.split()], env=os.environ | {"PYTHONHASHSEED": seed}, check=True)
    assert Path("1.onnx").read_bytes() == Path("2.onnx").read_bytes()


def test_help_does_not_wait_for_onnx():
    script = "import sys, lowcast.cli.main; sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_every_public_name_exists():
    assert all(getattr(lowcast, name).__name__ == name for name in lowcast.__all__)
