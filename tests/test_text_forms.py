"""Plans and targets as editors save them and as people type them."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import lowcast
from lowcast import targets
from lowcast.targets import built_in_names, load_target

PLAN = {"version": 1, "precision": "fp16", "lower_io": True, "nodes": {"层_A": {"precision": "fp32", "reason": "Mine"}}}
TARGET = """version = 1
precisions = ["fp16", "int8"]
float32_ops = ["Softmax", "MyOp"]
[quantisation]
activations = "uint8"
[inputs.float32]
compute_types = ["mine", "float32"]
default = "mine"
[compute_types.mine]
operands = "bfloat16"
"""


def plan(text):
    Path("p.json").write_text(text)
    return lowcast.Plan.load("p.json")


def target(text):
    Path("t.toml").write_text(text)
    return load_target("t.toml")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_encodings_and_line_ends(encoding, newline):
    Path("saved.json").write_text(json.dumps(PLAN, indent=1, ensure_ascii=False), encoding, newline=newline)
    assert lowcast.Plan.load("saved.json") == plan(json.dumps(PLAN))
    Path("saved.toml").write_text(f"# 昆仑\n{TARGET}", encoding, newline=newline)
    assert replace(load_target("saved.toml"), name="t") == target(TARGET)


def test_other_letter_case():
    nodes = {"层_A": {"PRECISION": "FP32", "Reason": "Mine"}}
    assert plan(json.dumps({"Version": 1.0, "Precision": "FP16", "lowerIO": True, "NODES": nodes})) == plan(
        json.dumps(PLAN)
    )
    assert target(TARGET.upper().replace("MYOP", "MyOp").replace("MINE]", "mine]")) == target(TARGET)


@pytest.mark.parametrize("name", built_in_names())
def test_built_in_targets_by_any_spelling(name):
    assert load_target(name.upper().replace("-", "_")) == load_target(Path(targets.__file__).with_name(f"{name}.toml"))


@pytest.mark.parametrize(
    ("read", "text", "complaint"),
    [
        (plan, '{"version": 1, "precision": "fp16", "precision": "bf16"}', "gives 'precision' twice"),
        (plan, '{"version": 1, "precision": "fp16", "Precision": "bf16"}', "gives 'precision' twice"),
        (plan, "```json\n{}", "That line is '```json'"),
        (plan, '{"version": 1, "precision": "fp16", "opset": 4000000000}', "'opset' must be from 0"),
        (plan, "\n", "is empty"),
        (plan, "[" * 100_000, "nested too deeply"),
        (target, "version = 1\nVERSION = 1", "gives 'version' twice"),
        (target, "version =\xa01", r"That line is 'version =\\xa01'"),
        (target, "", "is empty"),
        (target, "a = " + "[" * 100_000, "not valid TOML"),
    ],
    ids=lambda each: each[:20] if isinstance(each, str) else None,
)
def test_what_cannot_be_read_is_pointed_at(read, text, complaint):
    with pytest.raises(lowcast.InputError, match=complaint):
        read(text)


@pytest.mark.parametrize(("encoding", "line"), [("gbk", 11), ("utf-16", 1), ("utf-32", 1)])
def test_another_encoding_is_not_guessed(encoding, line):
    Path("t.toml").write_text(f"{TARGET}# 昆仑", encoding)
    with pytest.raises(lowcast.InputError, match=rf"line {line}\. Save it as UTF-8"):
        load_target("t.toml")
