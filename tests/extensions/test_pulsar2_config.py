import re
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lowcast import InputError
from lowcast.extensions.pulsar2 import schema
from lowcast.extensions.pulsar2.binding import read_request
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "text"), [("c.json", RELAXED), ("c.YAML", YAML), ("c.toml", TOML)])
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


@pytest.mark.parametrize(
    ("document", "overrides", "message"),
    [
        ({"quant": {"calibration_metod": "MSE"}}, {}, "Did you mean 'calibration_method'"),
        ({"quant": {"input_configs": [{"mean": [1]}]}}, {}, "Did you mean 'calibration_mean'"),
        ({"layer_configs": []}, {}, "It belongs at 'quant.layer_configs'"),
        ({"quant": {"layer_configs": [{"data_type": "FP16"}]}}, {}, r"layer_configs\[0\].data_type' must be one of U8"),
        ({"quant": {"input_configs": [{"tensor_name": "x"}]}}, {}, "needs the field 'calibration_dataset'"),
        ({"compiler": {"check": 4}}, {}, "one of 0, 1, 2, 3"),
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


def field_names(kind=schema.Config):
    for each in fields(kind):
        yield each.name
        inner = [kind for kind in (each.type, *get_args(each.type)) if isinstance(kind, type)]
        yield from (name for table in filter(is_dataclass, inner) for name in field_names(table))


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
