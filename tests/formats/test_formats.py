import gfloat
import gfloat.formats
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lowcast.formats.floats import BFLOAT16, FLOAT16, peak

ORACLES = [(FLOAT16, gfloat.formats.format_info_binary16), (BFLOAT16, gfloat.formats.format_info_bfloat16)]


@pytest.mark.parametrize(("ours", "oracle"), ORACLES)
@given(st.floats(width=32, allow_nan=False))
def test_rounding_matches_gfloat(ours, oracle, number):
    assert float(ours.store(np.array(number, np.float32))) == gfloat.round_float(oracle, number)


@pytest.mark.parametrize(("ours", "oracle"), ORACLES)
def test_limits_match_gfloat(ours, oracle):
    assert (ours.largest, ours.smallest_normal) == (oracle.max, oracle.smallest_normal)
    assert ours.significant_bits == oracle.precision


def test_peak_ignores_what_is_not_finite():
    assert peak(np.array([1.0, -3.0, np.inf, np.nan])) == 3
    assert peak(np.array([])) == 0
