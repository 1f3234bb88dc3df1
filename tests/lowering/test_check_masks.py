"""A heavy model's masks are checked on a few samples, which must include any with a wholly masked row."""

import pytest

import lowcast
from lowcast.evaluate.evaluator import Evaluator
from lowcast.lowering import check_masks
from tests import cases


@pytest.mark.parametrize("has_masked_row", [False, True])
def test_a_few_samples_decide_as_all_would(monkeypatch, has_masked_row):
    monkeypatch.setattr(check_masks, "_HEAVY_WEIGHTS", 0)
    monkeypatch.setattr(check_masks, "_SPREAD_SAMPLES", 2)
    checked, score = [], Evaluator.score

    def noting(self, candidate, indices=None, activity=None, **options):
        if activity == "Checking the masks":
            checked.extend(indices)
        return score(self, candidate, indices, activity, **options)

    monkeypatch.setattr(Evaluator, "score", noting)
    model, draw = cases.mask_constant()
    data = [draw() for _ in range(12)]
    if has_masked_row:
        data[7]["hidden"][0] = 1
    result = lowcast.lower(model, precision="fp16", data=data)
    assert bool(result.plan.masks) != has_masked_row
    assert 2 <= len(checked) <= 6
