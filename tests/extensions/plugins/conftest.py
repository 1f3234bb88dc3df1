import pytest

from lowcast.extensions.plugins.toolchain import Toolchain


@pytest.fixture(scope="session")
def tools():
    pytest.importorskip("tvm", reason="the extra 'plugin' is not installed")
    return Toolchain.find(None, None)


@pytest.fixture
def cpu_only(tools, monkeypatch):
    """A machine with a C++ compiler and nothing of any vendor's."""
    monkeypatch.setattr(Toolchain, "find", lambda *_: Toolchain(tools.cxx, None, None, None))
