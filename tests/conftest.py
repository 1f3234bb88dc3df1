import os

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NNCF_CI": "1"}

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from lowcast.cli.main import main
from tests.models import rng

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _own_folder_and_draws(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng.bit_generator.state = np.random.default_rng(0).bit_generator.state


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command line, and returns its exit code with all that it printed."""
    monkeypatch.delenv("COLUMNS", raising=False)  # or tables would fold at the width of whoever runs the tests

    def run(*words):
        code = main([str(word) for word in words])
        printed = capsys.readouterr()
        assert "Traceback" not in printed.err
        return code, printed.out + printed.err

    return run
