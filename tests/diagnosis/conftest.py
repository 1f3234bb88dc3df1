import json
import shlex
import sys
from pathlib import Path

import pytest

from benchmarks import faulty_backend


@pytest.fixture
def faulty():
    """Makes a `cmd:` backend with the given faults."""

    def backend(*faults):
        Path("faults.json").write_text(json.dumps(faults))
        return (
            f"cmd:{shlex.join([sys.executable, faulty_backend.__file__])} faults.json {{model}} {{inputs}} {{outputs}}"
        )

    return backend
