"""Every example in the README and the docs runs, and every link and table in them is alive."""

import importlib
import importlib.util
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import lowcast
from benchmarks.common import with_table
from lowcast.cli.parser import build_parser, parse
from lowcast.extensions.plugins.toolchain import Toolchain
from tests.models import cnn, graph, normal, rng
from tests.tasks import folders

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BOARD = """import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
numpy.savez(sys.argv[3], *session.run(None, dict(numpy.load(sys.argv[2]))))
"""


def examples(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def lacking(example):
    """Whether an example needs what is not here. It is then only parsed, and the feature has tests of its own."""
    needs = {"paddle": "paddle", "--black-list": "paddle", "plugins": "tvm"}
    if "--library" in example and Toolchain.find(None, None).onnxruntime is None:
        return True
    missing = any(word in example and importlib.util.find_spec(name) is None for word, name in needs.items())
    return missing or "--scheduler" in example or "watch(module" in example


@pytest.fixture
def files():
    """What the examples speak of."""
    text = """(float[1,4,6,6] x) => (float[1,10] y) { c = Conv(x, k)  encoder_out = Relu(c)  f = Flatten(encoder_out)
        logits = MatMul(f, w)  y = Softmax(logits) }"""
    model = graph(text, k=normal(4, 4, 3, 3, scale=0.2), w=normal(64, 10, scale=0.1))
    model.graph.node[0].name, model.graph.node[1].name = "Conv_12", "Relu_13"
    onnx.save(model, "model.onnx")
    onnx.save(cnn()[0], "resnet.onnx")
    for folder in ("samples", "photos"):
        Path(folder).mkdir()
    for index in range(8):
        np.save(f"samples/{index}", normal(1, 4, 6, 6))
        Image.fromarray(rng.integers(0, 256, (20, 30, 3), np.uint8)).save(f"photos/{index}.jpg")
    shutil.make_archive("photos", "zip", "photos")
    for name, precision in {"candidate": "fp16", "any_other_tool": "fp16", "int8": "int8"}.items():
        lowcast.lower(model, f"{name}.onnx", precision=precision, data="samples")
    dataset = {"tensor_name": "x", "calibration_dataset": "samples", "calibration_format": "Numpy"}
    Path("config.json").write_text(json.dumps({"quant": {"input_configs": [dataset]}}))
    Path("board").write_text(f"#!{sys.executable}\n{BOARD}")
    Path("board").chmod(0o755)


@pytest.fixture
def model_folders():
    """Small stand-ins for the real models that the examples speak of."""
    rows = [(folders.sentence(6), index % 3) for index in range(40)]
    shutil.copytree(folders.classifier("sentiment"), "minilm")
    Path("minilm/config.json").write_text(json.dumps({"architectures": ["ToyModel"]}))
    Path("reviews.tsv").write_text("text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows))
    Path("sentences.txt").write_text("\n".join(text for text, _ in rows))
    Path("text.txt").write_text(folders.sentence(256))
    folders.language_model("smollm2")
    folders.speech_model("whisper", parts=False)
    folders.clips(count=2)
    text = (
        "(float[1,4] x, float[1,4] state) => (float[1,4] y, float[1,4] next) { next = Add(x, state)  y = Tanh(next) }"
    )
    onnx.save(graph(text), "vad.onnx")
    Path("steps").mkdir()
    np.save("steps/x", normal(8, 1, 4))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, files, model_folders, cli):
    given = {"lowcast": lowcast, "a": normal(8, 8), "b": normal(8, 8), "x": normal(2), "my_kernel": np.matmul}
    for language, example in examples(page):
        if language == "python":
            code = compile(example, page.name, "exec")
            if not lacking(example):
                exec(code, given | {"__name__": "__main__"})
            continue
        for line in re.findall(r"^lowcast (.*)", example.replace("\\\n", ""), re.MULTILINE):
            parse(build_parser(), words := shlex.split(line, comments=True))
            if not lacking(line):
                code, printed = cli(*words)
                assert code == 0, f"{line}\n{printed}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_each_table_of_figures_is_written_by_a_benchmark():
    page = (ROOT / "docs" / "benchmarks.md").read_text()
    modules = re.findall(r"bench-(\w+)", re.search(r"BENCHMARKS := .*", (ROOT / "Makefile").read_text())[0])
    titles = [title for name in modules for title in importlib.import_module(f"benchmarks.{name}").TABLES]
    assert sorted(re.findall(r"<!-- (.*) -->\n\|", page)) == sorted(titles)
    for title in titles:
        page = with_table(page, title, [])
    assert page.count("\n|---") == 1  # the list of models
