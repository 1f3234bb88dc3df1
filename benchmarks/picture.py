"""Draw docs/report.png: the report on the Flan-T5 encoder with every node in float16. Needs chromium on PATH."""

import contextlib
import io
import shutil
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

import lowcast

PICTURE = Path(__file__).parents[1] / "docs" / "report.png"
WIDTH, HEIGHT, SHARPNESS = 1320, 1600, 1.5


def write_page(home: Path) -> Path:
    source = shutil.copy(home / "model.onnx", "flan-t5.onnx")
    lowcast.lower(source, "flan-t5.plain-fp16.onnx", plan=lowcast.Plan("fp16"))
    lowcast.write_report(lowcast.compare(source, "flan-t5.plain-fp16.onnx", data=home / "test"), "report.html")
    return Path("report.html").absolute()


def photograph(page: Path) -> Image.Image:
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-lcd-text"])
        tab = browser.new_page(viewport={"width": WIDTH, "height": HEIGHT}, device_scale_factor=SHARPNESS)
        tab.goto(page.as_uri())
        bottom = tab.locator("tr.bad + tr").evaluate("row => row.getBoundingClientRect().bottom")
        return Image.open(io.BytesIO(tab.screenshot(clip={"x": 0, "y": 0, "width": WIDTH, "height": bottom})))


if __name__ == "__main__":
    zoo = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        picture = photograph(write_page(zoo / "t5_encoder"))
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(PICTURE, optimize=True)
    print(f"Wrote {PICTURE}: {PICTURE.stat().st_size:,} bytes.")
