"""Find where a model's wrong numbers come from, and shrink the fault to a small reproducer.

A diagnosis has three stages, and each returns the `Findings` of `finding.py`:

- `graph_stage.py` and `golden.py` ask whether the model itself is wrong. They rest on `damage.py`, which compares two
  models tensor by tensor, and which `compare` and the reports use too.
- `pipeline.py` asks whether one of the user's own passes breaks it.
- `backend_stage.py` asks whether a backend's optimisers or kernels do, with the oracle as the judge.
"""
