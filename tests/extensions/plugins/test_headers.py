"""The hand-written C++ that kernels call, against NumPy."""

import ctypes
import math
from pathlib import Path

import numpy as np
import pytest

from lowcast.extensions.plugins import projects, sources
from lowcast.extensions.plugins.toolchain import TUNED_FLAGS

EXACT = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


@pytest.fixture(scope="module")
def call(tools, tmp_path_factory):
    folder = tmp_path_factory.mktemp("headers")
    library = projects.Library("headers.so", str(Path(__file__).with_name("through_headers.cpp")), TUNED_FLAGS)
    assert library.build(folder, tools, Path(sources.__file__).parent) is None
    loaded = ctypes.CDLL(str(folder / library.name))

    def call(name, x, dtype, size=None):
        y = np.zeros(size or x.size, dtype)
        loaded[f"over_{name}"](ctypes.c_int64(x.size), x.ctypes, y.ctypes)
        return y

    return call


def floats_of_every_kind():
    spread = np.arange(0, 2**32, 20011).astype(np.uint32).view(np.float32)
    ends = np.float32([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 88.72, 88.73, -103.9, -104.1])
    return np.concatenate([spread, ends, np.linspace(-110, 110, 100_000, dtype=np.float32)])


@pytest.mark.parametrize("name", EXACT)
def test_elementary_functions_are_within_8_ulps_everywhere(call, name):
    x = floats_of_every_kind()
    got = call(name, x, np.float32)
    with np.errstate(all="ignore"):
        wanted = EXACT[name](x.astype(np.float64)).astype(np.float32)
        finite = np.isfinite(wanted)
        np.testing.assert_array_equal(got[~finite], wanted[~finite])
        slack = 8 * np.spacing(np.abs(wanted[finite]))
        if name == "sigmoid":
            slack = np.maximum(slack, np.finfo(np.float32).tiny)
        assert (np.abs(got[finite] - wanted[finite]) <= slack).all()
    np.testing.assert_array_equal(got[np.isinf(x)], wanted[np.isinf(x)])


def test_float16_conversions_are_numpys(call):
    halves = np.arange(2**16).astype(np.uint16).view(np.float16)
    np.testing.assert_array_equal(call("widen", halves, np.float32), halves.astype(np.float32))
    with np.errstate(all="ignore"):
        ties = (halves[:-1].astype(np.float32) + halves[1:].astype(np.float32)) / 2
        x = np.concatenate([floats_of_every_kind(), ties, np.float32([65519.99, 65520])])
        np.testing.assert_array_equal(call("narrow", x, np.float16), x.astype(np.float16))


@pytest.mark.parametrize(
    "name",
    ["top_5_float32", "top_40_float32", "bottom_5_float32", "bottom_5_uint32", "top_5_int64", "bottom_40_float64"],
)
def test_top_k_is_a_stable_sort_cut_short(call, name):
    end, k, dtype = name.split("_")
    random = np.random.default_rng(0)
    for length in (int(k), 41, 200, 3001):
        for spread in (2, 50, 10**6):
            x = random.integers(-spread, spread, length).astype(dtype)
            if x.dtype.kind == "f":
                x *= random.choice([-1, 1], length)  # zeros of both signs are equal
            wanted = np.argsort(-x if end == "top" else x, kind="stable")[: int(k)]
            np.testing.assert_array_equal(call(name, x, np.int64, int(k)), wanted)
