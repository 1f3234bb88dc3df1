"""Samples as people save them give what the clean ones give, or a message that names the ambiguity."""

import io
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy

import lowcast
from lowcast.data.samples import Samples
from lowcast.graph.load import load
from tests.models import graph, normal

POLYGRAPHY = Path(__file__).with_name("polygraphy")
"""Written by Polygraphy 0.53 for SCALED: `polygraphy run --onnxrt --save-inputs --save-outputs --save-input-blob`."""
SCALED = "(float[1,3] x, int64[1] k) => (float[1,3] y) { f = Cast<to=1>(k)  s = Mul(x, f)  y = %s(s) }"
PAIR = graph("(float[1,2,3] x, int64[1,4] ids) => (float[1,2,3] y, int64[1,4] z) { y = Neg(x)  z = Neg(ids) }")
CLEAN = [{"x": normal(1, 2, 3), "ids": np.arange(4)[None] + at} for at in range(11)]


def taking(shape, kind="float"):
    return graph(f"({kind}[{shape}] x) => ({kind}[{shape}] y) {{ y = Identity(x) }}")


def read(data, model=PAIR):
    return Samples(data, load(model).model)


def assert_same(samples, expected):
    assert len(samples) == len(expected)
    for got, want in zip(samples, expected, strict=True):
        assert got.keys() == want.keys()
        for name in want:
            np.testing.assert_array_equal(got[name], want[name], strict=True)


def made(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return path


def each_sample(change=lambda array: array):
    for at, sample in enumerate(CLEAN):
        np.savez(made(f"d/{at}.npz"), **{name: change(array) for name, array in sample.items()})


def each_array(pattern, write=np.save):
    for at, sample in enumerate(CLEAN):
        for position, (name, array) in enumerate(sample.items()):
            write(made(f"d/{pattern}".format(at=at, name=name, position=position, upper=name.upper())), array)


def stacked(join):
    return {name: join([sample[name] for sample in CLEAN]) for name in CLEAN[0]}


def raw(path, array):
    array.tofile(path)


def proto(path, array, name=None):
    onnx.save_tensor(onnx.numpy_helper.from_array(array, name), path)


def litter(folder):
    for name in (".DS_Store", "._0.npz", "__MACOSX/d/._0.npz", "Thumbs.db", "notes.txt", "model.onnx.data", "plot.png"):
        Path(made(f"{folder}/{name}")).write_bytes(b"\0\5\26\7")
    Path(folder, "labels.json").write_text('{"0": "cat"}')


FORMS = {
    "clean": each_sample,
    "float64 and int32": lambda: each_sample(lambda a: a.astype("f8" if a.dtype.kind == "f" else "i4")),
    "big-endian": lambda: each_sample(lambda a: a.astype(a.dtype.newbyteorder(">"))),
    "Fortran order": lambda: each_sample(np.asfortranarray),
    "no batch axis": lambda: each_sample(lambda a: a[0]),
    "stacked": lambda: np.savez_compressed(made("d/all.npz"), **stacked(np.stack)),
    "joined": lambda: np.savez(made("d/all.npz"), **stacked(np.concatenate)),
    "a stack per input": lambda: [np.save(made(f"d/{name}.npy"), a) for name, a in stacked(np.stack).items()],
    "a folder per input": lambda: each_array("{name}/{at}.npy"),
    "folders in capitals": lambda: each_array("calib/{upper}/{at}.npy"),
    "folders with their own prefixes": lambda: each_array("{name}/{name}{name}_{at}.npy"),
    "a folder per sample": lambda: each_array("sample {at}/{name}.npy"),
    "name, then number": lambda: each_array("{name}_{at:03}.npy"),
    "number, then name": lambda: each_array("{at}-{name}.npy"),
    "raw": lambda: each_array("{name}/{at}.bin", raw),
    "test sets": lambda: each_array("test_data_set_{at}/input_{position}.pb", proto),
    "safetensors": lambda: [safetensors.numpy.save_file(s, made(f"d/{at}.safetensors")) for at, s in enumerate(CLEAN)],
}


@pytest.mark.parametrize("packing", ["", "zip", "gztar"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_samples(form, packing):
    FORMS[form]()
    litter("d")
    path = Path("d").rename("校准 数据")
    samples = read(shutil.make_archive("样本 (1)", packing, ".", path) if packing else path)
    assert_same(samples, CLEAN)
    assert all(name in samples.notes[-1] for name in ("labels.json", "model.onnx.data", "notes.txt and 1 more"))
    assert "scratch" not in samples.labels[0]


def test_paths_with_spaces_and_chinese_through_the_command_line(cli):
    each_sample()
    onnx.save(PAIR, made("我的 模型/模型 一.onnx"))
    data = shutil.make_archive("校准 数据", "zip", "d")
    assert (
        cli("lower", "我的 模型/模型 一.onnx", "-o", "输 出/半 精度.onnx", "--precision", "fp16", "--data", data)[0]
        == 0
    )
    assert cli("run", "输 出/半 精度.onnx", "--data", data, "-o", "结 果", "--backend", "ort")[0] == 0
    np.testing.assert_allclose(np.load("结 果/010.npz")["y"], -CLEAN[10]["x"], rtol=1e-3)


def test_results_kept_in_a_subfolder_are_not_samples():
    each_sample()
    lowcast.run(PAIR, "d", "d/results")
    assert_same(samples := read("d"), CLEAN)
    assert "results/000.npz" in samples.notes[0]


def test_labels_beside_the_only_input_are_not_samples():
    np.save(made("d/x.npy"), xs := normal(5, 3))
    np.save("d/y.npy", normal(5, 3))
    assert_same(read("d", taking("1,3")), [{"x": x[None]} for x in xs])


def test_inputs_that_are_numbered_like_the_samples():
    model = graph('(float[1,3] "0") => (float[1,3] y) { y = Neg("0") }')
    for at, x in enumerate(xs := normal(3, 1, 3)):
        np.save(made(f"d/{at}.npy"), x)
    assert_same(read("d", model), [{"0": x} for x in xs])


def test_names_in_test_sets_win_over_their_numbers():
    for position, name in enumerate(["ids", "x"]):
        proto(made(f"d/test_data_set_0/input_{position}.pb"), CLEAN[0][name], name)
    assert_same(read("d"), CLEAN[:1])


def test_a_test_set_serves_as_samples_and_as_golden_outputs():
    for at, x in enumerate(normal(2, 1, 3)):
        proto(made(f"d/test_data_set_{at}/input_0.pb"), x, "x")
        proto(f"d/test_data_set_{at}/output_0.pb", np.tanh(x), "y")
    archive = shutil.make_archive("all", "gztar", ".", "d")
    for op, verdict in (("Tanh", "pass"), ("Sigmoid", "fail")):
        model = graph(f"(float[1,3] x) => (float[1,3] y) {{ y = {op}(x) }}")
        assert lowcast.diagnose(model, archive, golden=archive, backend="emulator").verdict == verdict


@pytest.mark.parametrize(
    ("name", "count"),
    [("inputs.json", 2), ("inputs", 2), ("blobs", 2), ("torch_inputs.json", 1), ("../samples_by_torch.pt", 2)],
)
def test_inputs_that_polygraphy_and_torch_saved(name, count):
    expected = [{"x": np.float32([[0.5, -1, 0.25]]) * k, "k": np.int64([k])} for k in (1, 2)]
    assert_same(read(POLYGRAPHY / name, graph(SCALED % "Tanh")), expected[:count])


@pytest.mark.parametrize("golden", ["outputs.json", "outputs"])
def test_results_that_polygraphy_saved_are_golden(golden):
    def diagnosis(op):
        data = POLYGRAPHY / "inputs.json"
        return lowcast.diagnose(graph(SCALED % op), data, golden=POLYGRAPHY / golden, backend="emulator")

    assert (diagnosis("Tanh").verdict, diagnosis("Tanh").notes) == ("pass", ())
    assert "y_Softsign" in diagnosis("Softsign").nodes


def test_results_of_two_runners_are_ambiguous():
    text = (POLYGRAPHY / "outputs.json").read_text()
    Path("two.json").write_text(text.replace('"lst": [', '"lst": [["trt-runner", []],'))
    with pytest.raises(lowcast.InputError, match=r"2 runners \(trt-runner, onnxrt"):
        lowcast.compare("two.json", POLYGRAPHY / "outputs.json")


@pytest.mark.parametrize(
    ("shape", "saved", "shapes", "note"),
    [
        ("n,3", (5, 3), [(5, 3)], "read as float32[n, 3]"),
        ("2,3", (4, 3), [(2, 3)] * 2, "were split"),
        ("n,t,3", (5, 3), [(1, 5, 3)], "with n taken as 1"),
    ],
)
def test_a_raw_file_takes_its_shape_from_the_model(shape, saved, shapes, note):
    (values := normal(*saved)).tofile("x.bin")
    samples = read("x.bin", taking(shape))
    assert [each["x"].shape for each in samples] == shapes
    assert np.concatenate([each["x"].ravel() for each in samples]).tolist() == values.ravel().tolist()
    assert note in " ".join(samples.notes)


@pytest.mark.parametrize(
    ("model", "values", "complaint"),
    [
        (taking("1,3,h,w"), normal(48), "2 open axes, its shape is ambiguous"),
        (taking("1,5"), normal(7), "28 raw bytes.*does not divide"),
        (taking("n,64"), normal(64).astype(np.float64), "look like float64"),
        (taking("1,64"), np.arange(64.0), "look like float64"),
        (taking("1,t", "int64"), np.int32([101, 2023, 2003, 102]), "look like int32"),
        (PAIR, normal(6), "one array, but the model takes x, ids"),
    ],
)
def test_a_raw_file_that_could_be_misread_is_refused(model, values, complaint):
    values.tofile("x.bin")
    with pytest.raises(lowcast.InputError, match=complaint):
        read("x.bin", model)


def test_axes_that_the_model_leaves_open():
    assert read(normal(3, 4), taking("n,3,4"))[0]["x"].shape == (1, 3, 4)
    assert "one sample with a first axis of 20" in read(normal(20, 4), taking("n,4")).notes[0]
    assert len(read(normal(20, 4)[:, None], taking("n,4"))) == 20
    with pytest.raises(lowcast.InputError, match="channels last, where the model has them first"):
        read(normal(1, 8, 8, 3), taking("n,3,h,w"))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda: Path("d/ids/4.npy").unlink(), r"d.zip/x/4.npy has no partner for 'ids'"),
        (lambda: Path("d/ids").rename("d/tokens"), "no file or folder named after the input 'ids'"),
        (lambda: np.save("d/ids/4.npy", np.full((1, 4), 2**63, np.uint64)), "values that do not fit int64"),
        (lambda: Path("d/x/4.npy").write_bytes(b""), r"d.zip/x/4.npy is empty"),
        (lambda: Path("d/x/4.npy").write_bytes(b"version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
    ],
)
def test_files_that_do_not_make_samples_are_named(change, complaint):
    each_array("{name}/{at}.npy")
    change()
    with pytest.raises(lowcast.InputError, match=complaint):
        read(shutil.make_archive("d", "zip", "d"))


class Plants:
    def __reduce__(self):
        return Path.touch, (Path("planted"),)


@pytest.mark.parametrize("name", ["s.npy", "s.npz", "plain.npy", "s.pt", "s.pkl"])
def test_a_pickle_never_runs(name):
    np.save("s.npy", np.array([Plants()]))
    np.savez("s.npz", x=np.array([Plants()]))
    for file in ("plain.npy", "s.pt", "s.pkl"):
        Path(file).write_bytes(pickle.dumps(Plants()))
    with pytest.raises(lowcast.InputError, match=name):
        read(name, taking("1"))
    assert not Path("planted").exists()


def test_a_tensor_cannot_point_at_another_file():
    Path("private").write_bytes(bytes(4))
    tensor = onnx.TensorProto(data_type=1, dims=[1], data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="private")
    Path("x.pb").write_bytes(tensor.SerializeToString())
    with pytest.raises(lowcast.InputError, match="in another file"):
        read("x.pb", taking("1"))


def test_an_array_that_claims_more_than_its_file_holds():
    np.lib.format.write_array_header_1_0(
        head := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (2**50,)}
    )
    with zipfile.ZipFile("s.npz", "w") as archive:
        archive.writestr("x.npy", head.getvalue())
    with pytest.raises(lowcast.InputError, match=r"s\.npz"):
        read("s.npz", taking("n"))
