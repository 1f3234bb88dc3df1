"""Whatever a file holds, its parser gives a result or an InputError. LOWCAST_TEST_ROUNDS sets how long to try."""

import copy
import io
import json
import os
import random
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy

import lowcast
from lowcast import targets
from lowcast.data.archives import files_in, unpacked
from lowcast.data.checkpoints import read_checkpoints
from lowcast.data.pickles import read_numpy_objects
from lowcast.extensions.pulsar2.binding import read_request
from lowcast.graph.load import load
from tests import cases
from tests.extensions.test_pulsar2_config import RELAXED, TOML, YAML
from tests.models import attention, cnn, mlp, normal

ROUNDS = int(os.environ.get("LOWCAST_TEST_ROUNDS", "1"))
DATA = Path(__file__).with_name("data")
ODD = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**31,
    2**63,
    10**400,
    1e308,
    0.5,
    float("nan"),
    "",
    "x",
    "\0",
    "\ud800",
    "../x",
    [],
    {},
]
ODD += [[-1], [0, 2**62], [[]], ["x"], [None, None], {"x": None}, {"x": {}}]


def with_other_bytes(contents, draw):
    changed = bytearray(contents)
    for _ in range(draw.choice([1, 1, 2, 4])):
        at, source = draw.randrange(len(changed) + 1), draw.randrange(len(contents))
        span, new = draw.choice(
            [
                (1, draw.randbytes(1)),
                (1, bytes([draw.choice(b"0129-\0\xff[]{}\"',x\n")])),
                (4, draw.choice([b"\xff\xff\xff\x7f", b"\xff" * 4, bytes(4)])),
                (draw.randrange(16), b""),
                (0, contents[source : source + draw.randrange(24)]),
                (len(changed) * (draw.random() < 0.3), b""),
            ]
        )
        changed[at : at + span] = new
    return bytes(changed)


def with_another_value(document, draw):
    """Still well formed, so that it gets past the syntax."""

    def places(holder):
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            yield holder, key
            if isinstance(holder[key], dict | list):
                yield from places(holder[key])

    root = [copy.deepcopy(document)]
    every = list(places(root))
    (holder, key), (other, its) = draw.choice(every), draw.choice(every)
    if holder is not root and draw.random() < 0.15:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(other[its] if draw.random() < 0.3 else draw.choice(ODD))
    return root[0]


def other_json(contents, draw):
    return json.dumps(with_another_value(json.loads(contents), draw)).encode()


def other_header(contents, draw):
    end = 8 + int.from_bytes(contents[:8], "little")
    header = other_json(contents[8:end], draw)
    return len(header).to_bytes(8, "little") + header + contents[end:]


def other_member(contents, draw):
    """With a right checksum."""
    with zipfile.ZipFile(io.BytesIO(contents)) as old, zipfile.ZipFile(packed := io.BytesIO(), "w") as new:
        for name in old.namelist():
            parsed = name.endswith((".pkl", ".npy"))
            new.writestr(name, with_other_bytes(old.read(name), draw) if parsed else old.read(name))
    return packed.getvalue()


def other_line(contents, draw):
    lines = contents.decode().splitlines()
    at = draw.choice([index for index, line in enumerate(lines) if line[:1] not in ("", "#")])
    value = draw.choice([json.dumps(draw.choice(ODD)), "{a = 1}", "{a = []}", "{a = {b = 1}}", "1979-05-27", "inf"])
    lines[at] = draw.choice([f"{lines[at].partition('=')[0]}= {value}", draw.choice(lines), f"[{lines[at]}]"])
    return "\n".join(lines).encode()


def fuzz(name, parse, changes=(), count=150):
    path, draw, refused = Path(name), random.Random(name), 0
    sound = path.read_bytes()
    parse()
    for _ in range(count * ROUNDS):
        path.write_bytes(draw.choice([with_other_bytes, *changes, *changes])(sound, draw))
        try:
            parse()
        except lowcast.InputError:
            refused += 1
    assert refused > count * ROUNDS / 10


def tensors(name):
    return lambda: [array.tobytes() for array in read_checkpoints(name).values()]


def test_safetensors():
    safetensors.numpy.save_file({"a": normal(2, 3), "b": np.arange(4)}, "t.safetensors", {"note": "x"})
    fuzz("t.safetensors", tensors("t.safetensors"), [other_header])


@pytest.mark.parametrize("name", ["saved_by_torch.pt", "newer_by_torch.pt", "extras_by_torch.pt"])
def test_torch(name):
    fuzz(shutil.copy(DATA / name, "t.pt"), tensors("t.pt"), [other_member], 400)


@pytest.mark.filterwarnings("ignore:.*created on Python 2")
def test_numpy_and_onnx_tensors():
    np.save("t.npy", normal(2, 3))
    np.savez_compressed("t.npz", a=normal(2, 3))
    onnx.save_tensor(onnx.numpy_helper.from_array(normal(1, 2), "a"), "t.pb")
    for name, changes in (("t.npy", []), ("t.npz", [other_member]), ("t.pb", [])):
        fuzz(name, tensors(name), changes)


@pytest.mark.filterwarnings("ignore:.*created on Python 2")
def test_a_dict_saved_by_numpy():
    np.save("t.npy", {"a": normal(2), "b": np.arange(2)})
    fuzz("t.npy", lambda: read_numpy_objects(Path("t.npy")), count=400)


@pytest.mark.parametrize(
    ("name", "text"), [("c.json", RELAXED), ("c.yaml", YAML), ("c.toml", TOML)], ids=["json", "yaml", "toml"]
)
def test_pulsar2_configs(name, text):
    Path(name).write_text(text, "utf-8")
    fuzz(name, lambda: read_request(name, {}))


def test_pypto():
    normal(2, 3).tofile("t.data")
    Path("t.csv").write_text("key,value\ndtype,7\nshape,2x3\n")
    fuzz("t.csv", tensors("t.data"))


@pytest.mark.parametrize("name", ["inputs.json", "outputs.json", "torch_inputs.json"])
def test_polygraphy(name):
    fuzz(shutil.copy(DATA / "polygraphy" / name, name), tensors(name), [other_json])


def test_a_manifest_of_checkpoints():
    def other_entry(contents, draw):
        lines = contents.splitlines()
        at = draw.randrange(len(lines))
        return b"\n".join([*lines[:at], other_json(lines[at], draw), *lines[at + 1 :]])

    lowcast.Checkpoints("c").save("a", normal(2))
    fuzz("c/checkpoints.jsonl", tensors("c"), [other_entry])


@pytest.mark.parametrize("packing", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_archives(packing):
    def parse():
        with unpacked(path) as folder:
            assert all(file.resolve().is_relative_to(folder.resolve()) for file in files_in(folder))

    Path("d/x").mkdir(parents=True)
    np.save("d/x/0.npy", normal(2))
    for each in Path().rglob("*"):
        os.utime(each, (1e9, 1e9))
    path = Path(Path(shutil.make_archive("a", packing, "d")).name)
    if packing == "tar":
        os.truncate(path, len(path.read_bytes().rstrip(b"\0")) // 512 * 512 + 1024)  # the rest is padding
    fuzz(path.name, parse, count=80)


@pytest.mark.parametrize("name", ["generic", "kunlun-xpu", "x86-avx2"])
def test_targets(name):
    text = Path(targets.__file__).with_name(f"{name}.toml").read_text()
    Path("t.toml").write_text(text + '\n[compute_types.mine]\noperands = "float16"\nblock = 4\n')
    fuzz("t.toml", lambda: targets.load_target("t.toml"), [other_line])


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (cases.mask_constant, {"precision": "fp16"}),
        (cnn, {"precision": "int8", "rest": "fp16", "keep_ops": ["Gemm"]}),
        (attention, {"precision": "int8", "compute_type": "int8=int8"}),
    ],
    ids=["fp16", "int8 and fp16", "smoothed"],
)
def test_plans_are_refused_or_give_a_valid_model(case, options):
    model, draw = case()
    lowcast.lower(model, "m.onnx", data=[draw() for _ in range(4)], widen=False, **options)
    fuzz("m.plan.json", lambda: lowcast.lower(model, plan="m.plan.json"), [other_json], 60)


def test_models():
    def parse():
        with suppress(lowcast.RunError):
            lowcast.lower(load("m.onnx").model, precision="bf16")

    onnx.save(mlp(depth=2, width=2), "m.onnx")
    fuzz("m.onnx", parse)
