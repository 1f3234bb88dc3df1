from hypothesis import given
from hypothesis import strategies as st

from lowcast.support.bisection import first_true, minimal_subset


@given(st.integers(0, 200), st.none() | st.integers(-5, 220))
def test_first_true_finds_the_border_from_any_guess(border, guess):
    assert first_true(lambda k: k >= border, 0, 200, guess) == border


def test_a_right_guess_costs_two_calls():
    asked = []
    first_true(lambda k: asked.append(k) or k >= 37, 0, 1000, 37)
    assert asked == [37, 36]


@given(st.sets(st.integers(0, 60), max_size=5))
def test_minimal_subset_finds_exactly_what_is_needed(needed):
    assert minimal_subset(range(61), lambda items: needed <= set(items)) == sorted(needed)
