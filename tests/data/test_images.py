import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import lowcast
from lowcast.data.images import read_pixels
from tests.models import graph

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)
PLANES = PIXELS.transpose(2, 0, 1)[None]
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
NORMALISED = ((PIXELS / 255 - MEAN) / STD).transpose(2, 0, 1)[None]


@pytest.fixture(autouse=True)
def _photo(_own_folder_and_draws):
    Path("photos/cats").mkdir(parents=True)
    Image.fromarray(PIXELS).save("photos/cats/1.PNG")


def taking(kind):
    return graph(f"({kind} x) => ({kind} y) {{ y = Identity(x) }}")


def seen(kind, **options):
    return next(lowcast.run(taking(kind), lowcast.Images("photos", **options)).outputs())["y"]


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("float[n,3,8,12]", {"mean": MEAN, "std": STD}, NORMALISED),
        ("float[n,3,h,w]", {"mean": MEAN * 255, "std": STD * 255}, NORMALISED),
        ("float[n,h,w,3]", {"mean": 127.5, "std": 127.5}, PIXELS[None] / 127.5 - 1),
        ("float[3,h,w]", {"std": 255, "colours": "bgr"}, PLANES[0, ::-1] / 255),
        ("float[a,b,c,d]", {"pixel_range": 255, "layout": "NCHW"}, PLANES),
        ("float[n,3,4,6]", {"pixel_range": 1, "resize": 8}, PLANES[..., 2:6, 3:9] / 255),
        ("float[n,3,h,w]", {"pixel_range": 1, "resize": 8}, PLANES[..., 2:10] / 255),
        ("uint8[2,8,12,3]", {}, np.stack([PIXELS] * 2)),
    ],
)
def test_the_model_says_what_the_options_leave_out(kind, options, expected):
    got = seen(kind, **options)
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_sizes_and_grey():
    assert seen("uint8[1,3,5,7]").shape == seen("uint8[1,3,h,w]", resize=(5, 7)).shape == (1, 3, 5, 7)
    assert seen("uint8[1,3,4,w]").shape == (1, 3, 4, 6)
    np.testing.assert_allclose(seen("uint8[1,1,8,12]")[0, 0], PIXELS @ [0.299, 0.587, 0.114], atol=0.51)


@pytest.mark.parametrize(
    ("kind", "options", "complaint"),
    [
        ("float[n,3,8,12]", {}, "nothing says how pixels are scaled"),
        ("float[n,3,8,12]", {"mean": 0, "std": 1}, "from 0 to 1 or from 0 to 255"),
        ("float[n,3,8,12]", {"mean": 123.7, "std": 0.017}, "must be inverted"),
        ("float[n,3,8,12]", {"std": 0}, "above 0"),
        ("float[n,3,8,12]", {"std": 255, "resize": (12, 8)}, "not the model's height and width, 8 x 12"),
        ("float[n,3,8,12]", {"std": 255, "resize": 4}, "does not fit 8 x 12"),
        ("float[n,3,8,12]", {"std": 255, "layout": "NHWC"}, "do not fit"),
        ("float[n,c,h,w]", {"std": 255}, "--layout NCHW or --layout NHWC"),
        ("float[n,3,8,3]", {"std": 255}, "--layout NCHW or --layout NHWC"),
        ("float[n,1,8,12]", {"mean": MEAN}, "one channel"),
        ("float[n,96]", {"std": 255}, "takes no image"),
        ("uint8[n,3,8,12]", {"mean": 0.5}, "as they are"),
    ],
)
def test_an_ambiguity_is_named(kind, options, complaint):
    with pytest.raises(lowcast.InputError, match=complaint):
        seen(kind, **options)


def test_flags_reach_the_images_and_the_next_command(cli):
    onnx.save(taking("float[n,3,h,w]"), "m.onnx")
    flags = ["--data", shutil.make_archive("photos", "zip", "photos"), "--mean", *MEAN, "--std", *STD]
    code, text = cli("run", "m.onnx", "-o", "out", *flags)
    assert code == 0
    assert "read as RGB in NCHW" in text
    assert "--mean 0.485 0.456 0.406 --std" in text
    np.testing.assert_allclose(np.load("out/000.npz")["y"], NORMALISED, atol=1e-5)


def test_options_are_never_ignored(cli):
    onnx.save(taking("float[n,3,h,w]"), "m.onnx")
    np.save("x.npy", NORMALISED)
    assert "has no images" in cli("inspect", "m.onnx", "--data", "x.npy", "--std", 255)[1]
    assert "need images" in cli("inspect", "m.onnx", "--std", 255)[1]


def test_pixels_are_what_a_viewer_shows():
    def again(image, **options):
        image.save("i.png", **options)
        return read_pixels(Path("i.png"), "RGB")

    (exif := Image.Exif())[0x0112] = 6
    np.testing.assert_array_equal(again(Image.fromarray(PIXELS), exif=exif), np.rot90(PIXELS, -1))
    (palette := Image.fromarray(np.uint8([[0, 1]]))).putpalette([9, 8, 7, 1, 2, 3])
    assert again(palette, transparency=1).tolist() == [[[9, 8, 7], [255, 255, 255]]]
    assert again(Image.new("RGBA", (1, 1), (0, 0, 0, 51))).tolist() == [[[204] * 3]]
    assert again(Image.fromarray(np.uint16([[257 * 100]]))).tolist() == [[[100] * 3]]


def test_a_damaged_image_and_a_missing_library(monkeypatch):
    path = Path("photos/cats/1.PNG")
    path.write_bytes(path.read_bytes()[:99])
    with pytest.raises(lowcast.InputError, match=r"1\.PNG.*truncated"):
        seen("uint8[1,3,8,12]")
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(lowcast.InputError, match=r"lowcast\[images\]"):
        seen("uint8[1,3,8,12]")
