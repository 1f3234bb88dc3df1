"""Whatever an output holds, it agrees with itself, and its figures are those of one plain norm."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from lowcast.evaluate.agreement import Agreement
from lowcast.evaluate.kinds.rubric import Rubric, compare_alone
from lowcast.evaluate.score import Score
from lowcast.evaluate.tolerance import Tolerance
from tests.models import normal

SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=6)
NUMBERS = st.sampled_from([0.0, 1.0, -2.5, 1e-30, 0.3, 700.0, -100.0, -1e4, -1e9, 3e38, np.inf, -np.inf])
TYPES = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, np.int64, np.uint8, bool, np.complex64, str]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", TYPES)
@settings(max_examples=25)
@given(st.lists(arrays.arrays(np.float64, SHAPES, elements=NUMBERS), min_size=1, max_size=3))
def test_any_answers_agree_with_themselves(dtype, values):
    with np.errstate(all="ignore"):
        answers = [{"y": each.astype(dtype)} for each in values]
    rubric = Rubric(answers)
    score = Score.of({index: rubric.compare(index, each, each) for index, each in enumerate(answers)})
    assert Tolerance(min_sqnr=200, min_cosine=1).met_by(score)


@pytest.mark.parametrize("shape", [(7,), (3, 5), (2, 300, 301), (1, 70_000)])
def test_sums_by_channel_give_the_plain_figures(shape):
    want = normal(*shape)
    got = want + normal(*shape, scale=0.1)
    plain, by_kind = Agreement.between(want, got), compare_alone({"y": want}, {"y": got}).outputs["y"]
    for figure in ("sqnr_db", "cosine", "gain", "largest_error", "elements"):
        assert getattr(by_kind, figure) == pytest.approx(getattr(plain, figure))
