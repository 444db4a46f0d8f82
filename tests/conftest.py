import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from ggbench.backends.protocol import UnavailableError
from ggbench.measuring.yardstick import YardstickTimer
from ggbench.records.yardstick import Reading
from tests import fakes
from tests.helpers import run_in_process

pytest_plugins = ["tests.skips"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """No test sees another's runs, or the developer's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GGBENCH_RESULTS_DIR", raising=False)
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)  # some tests start a pytest of their own
    monkeypatch.setattr("ggbench.backends.kept.kept", None)  # a session in this process sets it
    root = str(Path(__file__).parent.parent)
    monkeypatch.setenv("PYTHONPATH", root, prepend=os.pathsep)


@pytest.fixture(autouse=True)
def steady_yardstick(monkeypatch):
    """The tests share the cores, so a real yardstick would often find the machine busy."""
    monkeypatch.setattr(YardstickTimer, "_read", lambda timer: Reading(0.01, 0.02, 0))
    monkeypatch.setattr("psutil.cpu_percent", lambda **_: [0.0])


@pytest.fixture
def cli(monkeypatch, capfd):
    """Runs a command line in this process, with the faulty backends of `fakes` available."""
    for entry in fakes.ENTRIES:
        monkeypatch.setitem(fakes.registry.BACKENDS, entry.name, entry)
    return lambda line, *more: run_in_process(line, more, monkeypatch, capfd)


@pytest.fixture(scope="session")
def card():
    try:
        return fakes.registry.BACKENDS["cuda"].load().devices()[0]
    except UnavailableError as error:
        pytest.skip(f"needs a real card: {error}")
