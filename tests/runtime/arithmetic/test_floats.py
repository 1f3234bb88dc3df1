import threading

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import lowcast
from tests import obvious
from tests.models import graph, normal, rng

TYPES = ["float32", "tf32", "tf32-truncated", "float16", "float16-narrow", "bfloat16", "int16", "int31"]


@pytest.mark.parametrize("name", ["tf32", "tf32-truncated", "bfloat16"])
@given(arrays(np.uint32, (64, 1), elements=st.integers(40 << 23, 200 << 23)), st.sampled_from([0, 12, 15]))
def test_both_operands_round_as_gfloat_does(name, bits, cleared):
    x = (bits >> cleared << cleared).view(np.float32) * np.float32([[1], [-1]] * 32)  # clearing bits makes ties
    expected, one = obvious.operand(x, name), np.ones((1, 1), np.float32)
    np.testing.assert_array_equal(lowcast.matmul(x, one, compute_type=name), expected)
    np.testing.assert_array_equal(lowcast.matmul(one, x.T, compute_type=name), expected.T)


@pytest.mark.parametrize("name", TYPES)
def test_matmul_matches_the_obvious_way(name):
    a, b = normal(2, 5, 37), normal(37, 6)
    np.testing.assert_allclose(lowcast.matmul(a, b, compute_type=name), obvious.matmul(a, b, name), atol=5e-6)


CONVOLUTIONS = [
    ((4, 3, 2), {"strides": [2, 1], "pads": [1, 0, 2, 1], "dilations": [1, 2]}),
    ((2, 1, 1), {"groups": 2}),
    ((1, 3, 3), {"groups": 4, "pads": [1, 1, 1, 1]}),
    ((3, 2, 3), {"groups": 2, "strides": [2, 2], "pads": [0, 1, 1, 0], "transposed": True}),
]


@pytest.mark.parametrize(("shape", "settings"), CONVOLUTIONS)
def test_a_narrow_accumulator_in_any_convolution(shape, settings):
    """Small whole numbers stay exact, so the layout is right; large sums are rounded, so the accumulator is narrow."""
    x, w = (rng.integers(-3, 4, each).astype(np.float32) for each in ((2, 4, 6, 7), (4, *shape)))
    bias = normal(6 if settings.get("transposed") else 4)
    exact, narrow = (lowcast.conv(x, w, bias, compute_type=name, **settings) for name in ("float32", "float16-narrow"))
    np.testing.assert_allclose(narrow, exact, atol=1e-5)
    rounded = lowcast.conv(x * 333, w, compute_type="float16-narrow", **settings)
    np.testing.assert_array_equal(rounded, rounded.astype(np.float16))


def test_a_float16_sum_stalls_unless_blocks_carry_it():
    ones = np.ones((1, 4096), np.float16)
    assert lowcast.matmul(ones, ones.T) == 4096
    assert lowcast.matmul(ones, ones.T, compute_type="float16-narrow") == 2048
    assert lowcast.matmul(ones, ones.T, compute_type="float16-mma", target="nvidia") == 4096


def test_gemm_keeps_its_factors_and_a_node_its_own_type():
    text = "(float[9,4] x) => (float[4,5] y) { y = Gemm<alpha=0.5, beta=2.0, transA=1, transB=1>(x, w, b) }"
    x, w, b = normal(9, 4), normal(5, 9), normal(5)
    for name in ("bfloat16", "float16-narrow"):
        ran = lowcast.run(graph(text, w=w, b=b), {"x": x}, compute_type="tf32", node_compute_types={"y_*": name})
        np.testing.assert_allclose(next(ran.outputs())["y"], obvious.matmul(x.T, w.T, name) / 2 + 2 * b, atol=1e-5)


def test_the_guard_nests_restores_and_keeps_to_its_thread():
    def probe():
        return lowcast.matmul(np.float32([[1 + 2**-9 + 2**-20]]), np.float32([[1]]), target="nvidia").item() - 1

    seen = []
    with lowcast.compute_type("float32"):
        with pytest.raises(KeyError), lowcast.compute_type("tf32"):
            seen.append(probe())
            raise KeyError
        (thread := threading.Thread(target=lambda: seen.append(probe()))).start()
        thread.join()
        seen.append(probe())
    assert [*seen, probe()] == [2**-9, 2**-9, 2**-9 + 2**-20, 2**-9]


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("length", [8, 64, 512, 4096])
@pytest.mark.parametrize("positive", [False, True])
def test_assert_close_passes_the_right_result_and_catches_a_dropped_product(name, length, positive):
    a, b = (np.abs(each) / 4 if positive else each for each in (normal(16, length), normal(length, 16)))
    exact, got = a.astype(np.float64) @ b, obvious.matmul(a, b, name).astype(np.float32)
    short = obvious.matmul(a[:, :-1], b[:-1], name).astype(np.float32)
    # A format resolves a product that is well above its own rounding of the sum.
    resolves = np.abs(a[:, -1:] * b[-1:]).max() > 5 * np.abs(got - exact).max() and not (positive and length > 64)
    for size in ({"length": length}, {"operands": (a, b)}):
        lowcast.assert_close(got, exact, compute_type=name, **size)
        if resolves or name in ("float32", "int31"):
            with pytest.raises(AssertionError, match=f"more than {name} explains over {length:,} products"):
                lowcast.assert_close(short, exact, compute_type=name, **size)


def test_its_message_names_the_type_that_would_explain_the_errors():
    a, b = normal(16, 256), normal(256, 16)
    with pytest.raises(AssertionError, match="bfloat16 would explain them"):
        lowcast.assert_close(lowcast.matmul(a, b, compute_type="bfloat16"), a @ b, compute_type="tf32", length=256)
    with pytest.raises(AssertionError, match=r"worst is at \[0, 0\]: nan"):
        lowcast.assert_close(np.full((1, 1), np.nan, np.float32), [[1.0]], length=8)


def test_an_unsupported_pair_is_an_error():
    brain = np.ones((2, 2), ml_dtypes.bfloat16)
    with pytest.raises(lowcast.InputError, match="cannot compute bfloat16 inputs in int16"):
        lowcast.matmul(brain, brain, compute_type="int16")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["tf32", "float16"])
def test_against_a_real_gpu(name, monkeypatch):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("there is no GPU with TF32")
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", False)
    a, b = (normal(256, 256).astype(np.float32 if name == "tf32" else np.float16) for _ in range(2))
    real = (torch.from_numpy(a).cuda() @ torch.from_numpy(b).cuda()).cpu().numpy().astype(np.float64)
    emulated, exact = lowcast.matmul(a, b, compute_type=name, target="nvidia"), a.astype(np.float64) @ b
    assert np.abs(real - emulated).mean() < np.abs(real - exact).mean() / 10


@pytest.mark.parametrize("name", ["tf32", "tf32-truncated"])
def test_tf32_keeps_masks_and_infinities(name):
    x = np.float32([[np.inf], [-np.inf], [np.finfo(np.float32).min], [0]])
    np.testing.assert_array_equal(lowcast.matmul(x, np.float32([[1]]), compute_type=name), x)


def test_a_mask_or_an_infinity_does_not_widen_the_other_bounds():
    a, b = normal(8, 64), normal(64, 8)
    masked = a @ b
    masked[0, 0] = -1e9
    with pytest.raises(AssertionError, match="63 of 64"):
        lowcast.assert_close(np.where(masked < -1e8, masked, 0), masked, compute_type="tf32", length=64)
    a[0, 0] = np.inf
    with pytest.raises(AssertionError, match="64 of 64"):
        lowcast.assert_close(np.zeros((8, 8), np.float32), a @ b, compute_type="int16", operands=(a, b))


def test_subnormal_operands_and_cancelling_sums_are_allowed_for():
    a, b = normal(32, 64, scale=1e-5), normal(64, 32)
    got = lowcast.matmul(a, b, compute_type="float16")
    lowcast.assert_close(got, a.astype(float) @ b, compute_type="float16", operands=(a, b))
    a, b = np.abs(normal(8, 1024)) * np.repeat(np.float32([1, -1]), 512), np.abs(normal(1024, 8))
    lowcast.assert_close(np.cumsum(a[..., None] * b, 1)[:, -1], a.astype(float) @ b, operands=(a, b))


def test_a_float16_clip_at_an_old_opset():
    text = "(float16[2,2] x) => (float16[2,2] y) { m = MatMul(x, x)  y = Clip<min=0.0, max=6.0>(m) }"
    ran = lowcast.run(graph(text, 10), np.full((2, 2), 9, np.float16), compute_type="int16")
    assert (next(ran.outputs())["y"] == 6).all()
