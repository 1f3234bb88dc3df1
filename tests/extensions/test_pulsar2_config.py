import re
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lowcast import InputError
from lowcast.extensions.pulsar2 import schema
from lowcast.extensions.pulsar2.binding import dotted_names, read_request
from lowcast.extensions.pulsar2.syntax import relaxed_json

RELAXED = """{
  // both kinds of comment, and commas to spare
  "model_type": "ONNX",  # "a quote" in one
\xa0 /* a block */
  "quant": {
    "input_configs": [{"tensor_name": "a//b#c", "calibration_dataset": "x,].tar", "calibration_std": [58, 57.5,],},],
    "layer_configs": [{"start_tensor_names": "13", "end_tensor_names": ["15"], "data_type": "U16"}],
    "calibration_method": "MSE", "finetune_lr": 1e-4,
  },
}"""
YAML = """
model_type: ONNX
quant:
  input_configs:
    - {tensor_name: "a//b#c", calibration_dataset: "x,].tar", calibration_std: [58, 57.5]}
  layer_configs:
    - {start_tensor_names: 13, end_tensor_names: [15], data_type: U16}
  calibration_method: MSE
  finetune_lr: 1e-4
"""
TOML = """
modelType = 0
[quant]
Calibration_Method = "mse"
finetune_lr = 1e-4
[[quant.input_configs]]
tensor_name = "a//b#c"
calibration_dataset = "x,].tar"
calibration_std = [58, 57.5]
[[quant.layer_configs]]
start_tensor_names = ["13"]
end_tensor_names = ["15"]
data_type = 3
"""
PROTOTXT = """
model_type: ONNX  # a comment
quant {
  input_configs { tensor_name: "a//b#c" calibration_dataset: 'x,].tar' calibration_std: 58 calibration_std: 57.5 }
  layer_configs: [{start_tensor_names: "13", end_tensor_names: ["15"], data_type: U16}]
  calibration_method: MSE; finetune_lr: 1e-4
}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    ("name", "text"), [("c.json", RELAXED), ("c.YAML", YAML), ("c.toml", TOML), ("c.prototxt", PROTOTXT)]
)
def test_every_syntax_gives_the_same_config(name, text, encoding):
    Path(name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    request = read_request(name, {})
    assert request.config.quant == schema.Quant(
        input_configs=(schema.InputConfig("a//b#c", "x,].tar", calibration_std=(58, 57.5)),),
        layer_configs=(schema.LayerConfig(start_tensor_names=("13",), end_tensor_names=("15",), data_type="U16"),),
        calibration_method="MSE",
        finetune_lr=1e-4,
    )
    assert list(request.idle) == ["quant.finetune_lr"]


def test_overrides_beat_the_file():
    overrides = {
        "quant.calibration_method": "KL",
        "compiler.static_batch_sizes": ["1", "4"],
        "onnx_opt.model_check": "1",
    }
    config = read_request({"quant": {"calibration_method": "MSE"}}, overrides).config
    assert (config.quant.calibration_method, config.compiler.static_batch_sizes) == ("KL", (1, 4))
    assert config.onnx_opt.model_check


def test_overrides_reach_into_tables_and_lists_without_changing_them():
    entry = {"tensorName": "x", "calibration_dataset": "a.tar", "calibrationSize": 4}
    document = {"Quant": {"inputConfigs": entry, "calibration_method": "MSE"}}
    overrides = {
        "quant.input_configs[0].calibration_size": "1e2",
        "quant.calibration-method": None,
        "compiler.npu_perf": True,
        "compiler": {"check": "3"},
    }
    request = read_request(document, overrides)
    assert request.config.quant == schema.Quant((schema.InputConfig("x", "a.tar", calibration_size=100),))
    assert request.config.compiler == schema.Compiler(check=3, npu_perf=True)
    assert list(request.idle) == ["compiler.npu_perf"]
    assert (entry["calibrationSize"], document["Quant"]["calibration_method"]) == (4, "MSE")


@pytest.mark.parametrize("given", [None, "", 0, 0.0, "0", " S32 ", "DefaultDataType"])
def test_protobufs_ways_to_ask_for_the_default(given):
    assert read_request({"quant": {"conv_bias_data_type": given}}, {}).config == schema.Config()


@pytest.mark.parametrize(
    ("document", "overrides", "message"),
    [
        ({"quant": {"calibration_metod": "MSE"}}, {}, "Did you mean 'calibration_method'"),
        ({"quant": {"input_configs": [{"mean": [1]}]}}, {}, "Did you mean 'calibration_mean'"),
        ({"layer_configs": []}, {}, "It belongs at 'quant.layer_configs'"),
        ({"quant": {"layer_configs": [{"data_type": "FP16"}]}}, {}, r"layer_configs\[0\].data_type' must be one of U8"),
        ({"quant": {"input_configs": [{"tensor_name": "x"}]}}, {}, "needs the field 'calibration_dataset'"),
        ({"compiler": {"check": 4}}, {}, "one of 0, 1, 2, 3"),
        ({"compiler": {"check_atol": True}}, {}, "'compiler.check_atol' must be a number, not True"),
        ({"compiler": {"check_atol": "inf"}}, {}, "must be a finite number"),
        ({"compiler": {"static_batch_sizes": [1, 2.5]}}, {}, r"static_batch_sizes\[1\]' must be a whole number"),
        ({"output_dir": "a", "outputDir": "b"}, {}, "has 'outputDir' twice"),
        ({}, {"input_processors[0].mean": 1}, "has no such entry"),
        ({"quant": []}, {}, "must be a table"),
        ({}, {"quant.precision_analysys": True}, "Did you mean 'quant.precision_analysis'"),
        ({}, {"quant.precision_analysis": "maybe"}, "true or false"),
    ],
)
def test_a_wrong_field_is_named_with_its_remedy(document, overrides, message):
    with pytest.raises(InputError, match=message):
        read_request(document, overrides)


def test_a_syntax_error_keeps_its_line():
    Path("c.json").write_text('{\n/* two\nlines */\n"input": oops }')
    with pytest.raises(InputError, match="line 4"):
        read_request("c.json", {})


def test_attributes_in_prototxt_are_a_struct():
    pads = 'fields { key: "pads" value { list_value { values { number_value: 1 } values { number_value: -2 } } } }'
    Path("c.pbtxt").write_text(f'op_processors {{ op_name: "p" attrs {{ {pads} }} }} onnx_opt {{ model_check: true }}')
    config = read_request("c.pbtxt", {}).config
    assert config.op_processors == (schema.OpProcessor("p", {"pads": [1, -2]}),) and config.onnx_opt.model_check


@pytest.mark.parametrize("text", ["quant {", "quant { check: [1, ", "}", 'input: "a', "op_processors { attrs: 1 }"])
def test_broken_prototxt_is_refused(text):
    Path("c.pbtxt").write_text(text)
    with pytest.raises(InputError, match="not valid prototxt"):
        read_request("c.pbtxt", {})


def field_names():
    return [name.rpartition(".")[2] for name in dotted_names()]


def test_the_docs_name_every_field():
    page = (Path(__file__).parents[2] / "docs" / "pulsar2.md").read_text()
    assert [name for name in field_names() if not re.search(rf"[`.]{name}`", page)] == []


_LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "U8", "1", "\0", "²"])
_KEYS = st.sampled_from(sorted(set(field_names())))


@given(st.dictionaries(_KEYS, st.recursive(_LEAVES, lambda inner: st.lists(inner) | st.dictionaries(_KEYS, inner))))
def test_any_document_binds_or_is_refused(document):
    with suppress(InputError):
        assert isinstance(read_request(document, {}).config, schema.Config)


@given(st.text(alphabet='"\\/#*,]} \nab'))
def test_text_in_a_string_is_never_taken_for_syntax(text):
    quoted = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    assert relaxed_json(f'["{quoted}", // it\n]') == [text]
