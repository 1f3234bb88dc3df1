"""No command replaces what it reads, mixes its outputs with another run's, or leaves an earlier verdict standing."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lowcast
from lowcast.cli.main import main
from lowcast.cli.parser import _COMMANDS
from lowcast.runtime.backends.ort import Session
from tests.cli.commands import CMD, contents, make_inputs

MODEL = ["model.onnx", "weights.bin"]
DATA = ["data/first/002.npz"]
# For each command: its line, the files that it reads, and those that it writes apart from the report.
COMMANDS = {
    "lower": (
        "lower model.onnx -o out/m.onnx --data data --plan saved.plan.json --target target.toml "
        "--metric metric.py:score",
        [*MODEL, *DATA, "saved.plan.json", "saved.plan.npz", "target.toml", "metric.py"],
        ["out/m.onnx", "out/m.onnx.data", "out/m.plan.npz"],
    ),
    "lower, searching": ("lower model.onnx -o out/m.onnx --data data --precision fp16", DATA, ["out/m.plan.json"]),
    "compare": (
        f"compare model.onnx other.onnx --data arrays.zip --target target.toml --backend {CMD}",
        [*MODEL, "other.onnx", "arrays.zip", "target.toml", "backend.py"],
        [],
    ),
    "diagnose": (
        "diagnose model.onnx -o out --data data --reference other.onnx --passes dumps --target target.toml",
        [*MODEL, *DATA, "other.onnx", "dumps/0.onnx", "target.toml"],
        ["out/report.json", "out/repro/model.onnx", "out/repro/inputs.npz"],
    ),
    "diagnose, against outputs": (
        "diagnose model.onnx -o out --data data --golden golden --backend emulator",
        ["golden/003.npz"],
        ["out/report.json", "out/repro/expected.npz"],
    ),
    "extract": (
        "extract model.onnx -o out/m.onnx --to h1 --data data",
        [*MODEL, *DATA],
        ["out/m.onnx", "out/m.inputs/001.npz", "out/m.outputs/001.npz"],
    ),
    "rebatch": ("rebatch model.onnx -o out/m.onnx --batch 2 --data data", [*MODEL, *DATA], ["out/m.onnx"]),
    "run": ("run model.onnx -o out --data data --target target.toml", [*MODEL, *DATA, "target.toml"], ["out/001.npz"]),
    "inspect": ("inspect model.onnx --data data --target target.toml", [*MODEL, *DATA, "target.toml"], []),
    "build": (
        "build --config config.json --output_dir out",
        [*MODEL, "config.json", "arrays.zip"],
        ["out/compiled.onnx", "out/compiled.plan.json", "out/report.json"],
    ),
    "probe": (
        f"probe -o out/t.toml --target target.toml --backend {CMD}",
        ["target.toml", "backend.py"],
        ["out/t.toml"],
    ),
    "plugin": (
        "plugin model.onnx -o out --op Tanh --data data",
        [*MODEL, *DATA],
        ["out/model.onnx", "out/report.json", "out/onnxruntime/liblowcast_old.so"],
    ),
    "demo": ("demo -o out", [], []),
}


@pytest.fixture(scope="module")
def _inputs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("inputs"))
        make_inputs()
    return folder


@pytest.fixture(autouse=True)
def inputs(_inputs, tmp_path):
    shutil.copytree(_inputs, tmp_path, dirs_exist_ok=True)


def verdict(path):
    return json.loads(Path(path).read_text())["verdict"]


def test_the_table_has_every_command():
    assert {line.split()[0] for line, _, _ in COMMANDS.values()} == set(_COMMANDS)


@pytest.mark.parametrize("name", [name for name, (_, reads, _) in COMMANDS.items() if reads])
def test_no_output_replaces_anything_that_the_command_reads(name, cli, monkeypatch):
    line, reads, writes = COMMANDS[name]
    if name == "plugin":
        pytest.importorskip("tvm")
    monkeypatch.setattr(Session, "__call__", lambda *_: pytest.fail("A model ran before the output was refused."))
    before = contents()
    for read in reads:
        for written in (*writes, "out/r.json"):
            Path(written).parent.mkdir(parents=True)
            os.link(read, written)
            code, said = cli(*shlex.split(line), "--report", "out/r.json")
            assert code == 2 and "also an input" in said, (read, written, said)
            assert Path(written).samefile(read)
            shutil.rmtree("out")
            assert contents() == before


@pytest.mark.parametrize("read", [*MODEL, *DATA])
def test_no_spelling_hides_an_input(read, cli):
    Path("here").symlink_to(".")
    Path("link.onnx").symlink_to(read)
    before = contents()
    for spelling in (read, Path(read).absolute(), f"here/{read}", f"data/../{read}", f"new/../{read}", "link.onnx"):
        code, said = cli("lower", "model.onnx", "-o", spelling, "--precision", "fp16", "--data", "data")
        assert code == 2 and "also an input" in said
    assert contents() == before and not Path("new").exists()


@pytest.mark.parametrize("names", ["{:03}.npz", "sample_{}.npz"])
def test_run_does_not_write_into_a_folder_of_the_samples(names):
    for index, file in enumerate(sorted(Path("data/first").iterdir())):
        file.rename(file.with_name(names.format(index)))
    before = contents()
    for folder in ("data", "data/first"):
        with pytest.raises(lowcast.InputError, match="also an input"):
            lowcast.run("model.onnx", "data", folder)
    assert contents() == before


def test_outputs_may_lie_beside_the_samples_and_be_written_again(cli):
    for _ in range(2):
        assert cli("run", "model.onnx", "--data", "data/first", "-o", "data/first/out")[0] == 0
        words = "lower model.onnx --precision fp16 --data data/first -o data/first/m.onnx --report data/first/r.json"
        assert cli(*words.split())[0] == 0


@pytest.mark.parametrize("report", ["out/m.plan.json", "./out/../out/m.plan.json"])
def test_a_report_cannot_take_another_output_s_place(cli, report):
    code, said = cli("lower", "model.onnx", "-o", "out/m.onnx", "--precision", "fp16", "--report", report)
    assert code == 2 and "Two outputs" in said and not contents("out")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("lower model.onnx -o out/m.onnx --precision fp16", "lower model.onnx -o out/m.onnx --precision bf16"),
        ("lower model.onnx -o out/m.onnx --precision fp16", "lower model.onnx -o out/m.ort --precision bf16"),
        ("run model.onnx -o out", "run other.onnx -o out"),
    ],
    ids=["one model", "one plan", "one folder"],
)
def test_a_second_run_onto_the_same_outputs_is_refused(first, second, monkeypatch):
    def interfere(*given):
        monkeypatch.setattr(Session, "__call__", run)
        words = [sys.executable, "-m", "lowcast", *second.split(), "--data", "data"]
        others.append(subprocess.run(words, capture_output=True, text=True))
        return run(*given)

    run, others = Session.__call__, []
    monkeypatch.setattr(Session, "__call__", interfere)
    assert main([*first.split(), "--data", "data"]) == 0
    assert others[0].returncode == 2 and "Another run" in others[0].stderr
    assert not list(Path("out").glob(".*"))


def test_a_user_s_own_code_may_run_a_command_and_read_what_it_wrote():
    def metric(want, got):
        result = lowcast.lower("model.onnx", "inner.onnx", precision="fp16")
        lowcast.write_report(result, "inner.json")
        return float(Path("inner.onnx").exists() and verdict("inner.json") == "unverified")

    assert lowcast.compare("model.onnx", "other.onnx", data=DATA, metric=metric).metric == 1


def test_the_report_is_replaced_with_the_other_outputs_or_not_at_all(cli, monkeypatch):
    words = ["lower", "model.onnx", "-o", "out/m.onnx", "--data", "data", "--report", "out/r.json", "--precision"]
    cli(*words, "fp16")
    before = contents("out")

    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("lowcast.report.files.write_json", interrupted)
    assert cli(*words, "bf16")[0] == 130
    assert contents("out") == before and not list(Path("out").glob(".*"))


@pytest.mark.parametrize("mistake", ["--no-such-option", "--min-sqnr much", "--min-sqnr", "--target generik"])
def test_after_a_usage_error_no_report_says_pass(cli, mistake):
    words = [
        "diagnose",
        "model.onnx",
        "--reference",
        "other.onnx",
        "--data",
        "data",
        "-o",
        "out",
        "--backend",
        "emulator",
    ]
    assert cli(*words, "--report", "r.json")[0] == cli(*words, "--report=r.html")[0] == 0
    assert verdict("r.json") == verdict("out/report.json") == "pass"
    page = Path("r.html").read_text()
    assert cli(*words, *mistake.split(), "--report", "r.json")[0] == 2
    assert cli(*words, *mistake.split(), "--report=r.html")[0] == 2
    assert verdict("r.json") == verdict("out/report.json") == "error"
    assert mistake.split()[-1] in Path("r.html").read_text() != page


@pytest.mark.parametrize(
    "line",
    [
        "build --config config.json --input gone.onnx",
        "build --config config.json --no_such_field 1",
        "build --config config.json --min-sqnr much",
        "build --config gone.json --output_dir built",
        "build --output_dir built",
        "build --config config.json --report config.json",
        "plugin model.onnx -o built --op Tahn",
        "plugin model.onnx -o built --no-such-option",
    ],
)
def test_after_an_error_a_folders_own_report_does_not_say_pass(cli, line):
    assert cli(*line.split())[0] == 2 and not Path("built").exists()
    Path("built").mkdir()
    Path("built/report.json").write_text('{"schema": 1, "verdict": "pass"}')
    assert cli(*line.split())[0] == 2
    assert verdict("built/report.json") == "error"


@pytest.mark.parametrize("mistake", ["--output_dir elsewhere --input gone.onnx", "--output_dir elsewhere --min-sqnr x"])
def test_a_build_that_was_sent_elsewhere_leaves_the_report_in_its_configs_folder(cli, mistake):
    Path("built").mkdir()
    Path("built/report.json").write_text('{"schema": 1, "verdict": "pass"}')
    assert cli("build", "--config", "config.json", *mistake.split())[0] == 2
    assert verdict("built/report.json") == "pass"


@pytest.mark.parametrize(("name", "frozen"), [("host", False), ("python-app", True), ("gone/python", False)])
def test_outputs_take_their_places_where_python_is_not_a_plain_one(monkeypatch, name, frozen):
    for program in map(Path, ("host", "python-app")):
        program.write_text("#!/bin/sh\ntouch started\n")
        program.chmod(0o755)
    monkeypatch.setattr("sys.executable", str(Path(name).absolute()))
    monkeypatch.setattr("sys.frozen", frozen, raising=False)
    lowcast.lower("model.onnx", "out/m.onnx", precision="fp16")
    assert set(contents("out")) == {"m.onnx", "m.plan.json"} and not Path("started").exists()


@pytest.mark.parametrize("mistake", ["--no-such-option", "--target generik"])
def test_an_error_report_does_not_replace_an_input_that_was_never_reached(cli, mistake):
    shutil.copy(Path(__file__).parents[1] / "data/polygraphy/inputs.json", "data")
    before = contents()
    assert (
        cli("run", "model.onnx", "--data", "data", "-o", "out", "--report", "data/inputs.json", *mistake.split())[0]
        == 2
    )
    assert contents() == before


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("line", ["inspect model.onnx", "--help"])
def test_standard_output_on_a_full_disk_is_exit_3(line):
    with Path("/dev/full").open("w") as full:
        ended = subprocess.run([sys.executable, "-m", "lowcast", *line.split()], stdout=full, stderr=subprocess.PIPE)
    assert ended.returncode == 3
    assert ended.stderr.decode() == "ERROR  Cannot write to standard output: No space left on device.\n"


def test_a_reader_that_went_away_is_exit_141():
    reader, writer = os.pipe()
    os.close(reader)
    ended = subprocess.run([sys.executable, "-m", "lowcast", "inspect", "model.onnx"], stdout=writer)
    os.close(writer)
    assert ended.returncode == 141
