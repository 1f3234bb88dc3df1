import math

import numpy as np
import pytest

from lowcast.evaluate.agreement import Agreement
from tests.models import normal


def test_pooling_equals_measuring_everything_at_once():
    want = normal(200_000).astype(np.float64)
    got = want + normal(200_000, scale=0.01)
    pooled = Agreement.between(want[:70], got[:70]) + Agreement.between(want[70:], got[70:])
    assert pooled.sqnr_db == pytest.approx(10 * np.log10(want @ want / ((want - got) @ (want - got))))
    assert pooled.cosine == pytest.approx(want @ got / np.linalg.norm(want) / np.linalg.norm(got))
    assert pooled.largest_error == np.abs(want - got).max()


@pytest.mark.parametrize("got", [[1, np.nan], [1, np.inf], [1, 2, 3]])
def test_nan_overflow_and_other_shapes_are_broken(got):
    found = Agreement.between(np.array([1.0, 2.0]), np.array(got, float))
    assert found.sqnr_db == -math.inf
    assert math.isnan(found.cosine)


def test_an_infinity_that_both_sides_have_is_agreement():
    assert Agreement.between(np.array([1, -np.inf]), np.array([1, -np.inf])).sqnr_db == math.inf


def test_noise_on_silence_fails():
    assert Agreement.between(np.zeros(3), np.full(3, 1e-9)).sqnr_db == -math.inf


def test_top1_counts_rows():
    assert Agreement.of_top1(np.eye(4), np.eye(4)[[0, 1, 3, 2]]).top1 == 0.5
