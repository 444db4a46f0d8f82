"""What gpu-check installs and when, and which sets CI resolves. Nothing here uses the network."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gpu_check
import pytest
import resolve_installs


@pytest.mark.parametrize(
    ("cuda", "card", "machine", "chosen"),
    [
        (13, (9, 0), "x86_64", "cuda13"),
        (14, (12, 0), "aarch64", "cuda13"),
        (13, (7, 5), "x86_64", "cuda13"),
        (12, (8, 6), "x86_64", "cuda12"),
        (13, (7, 0), "x86_64", "cuda12"),
        (13, (6, 1), "x86_64", "cuda12-no-torch"),
        (12, (9, 0), "aarch64", "cuda12-no-torch"),
    ],
)
def test_the_set_fits_the_driver_and_the_card(cuda, card, machine, chosen):
    assert gpu_check.choose_set(cuda, card, machine) == chosen


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A driver with two cards, a Python that lacks some packages, and a record of what is run."""
    state = SimpleNamespace(lacks=set(), commands=[], exit_code=0)
    state.version, state.cards = 13000, [(9, 0), (8, 6)]

    def answering(function):
        return lambda out, *arguments: setattr(out._obj, "value", function(*arguments))

    def load(name):
        if state.version is None:
            raise OSError(name)
        return SimpleNamespace(
            cuInit=lambda flags: 0 if state.cards else 100,
            cuDriverGetVersion=answering(lambda: state.version),
            cuDeviceGetCount=answering(lambda: len(state.cards)),
            cuDeviceGet=answering(int),
            cuDeviceGetAttribute=answering(lambda part, card: state.cards[card][part - 75]),
        )

    def run(command, **options):
        state.commands.append(command)
        if "venv" in command:
            Path(command[-1]).mkdir(parents=True, exist_ok=True)
        return SimpleNamespace(returncode=0 if "venv" in command else state.exit_code)

    (tmp_path / "pyproject.toml").write_bytes((gpu_check.ROOT / "pyproject.toml").read_bytes())
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    monkeypatch.setattr(gpu_check, "find_spec", lambda name: None if name in state.lacks else name)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr("ctypes.CDLL", load)
    monkeypatch.setattr(subprocess, "run", run)
    return state


def test_this_python_is_seen_to_have_the_dependencies():
    assert gpu_check.missing_packages() == []


def test_a_complete_python_is_used_as_it_is(machine):
    machine.lacks = {"torch"}
    assert (gpu_check.choose_python(False), machine.commands) == (sys.executable, [])


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"version": None}, "no NVIDIA driver was found"),
        ({"version": 11080}, "runs CUDA 11"),
        ({"cards": []}, "offers no card"),
        ({"lacks": {"msgspec"}}, "pip install 'msgspec>="),
    ],
)
def test_it_says_what_is_missing_and_downloads_nothing(machine, facts, message, capsys):
    vars(machine).update({"lacks": {"cupy"}} | facts)
    with pytest.raises(SystemExit):
        gpu_check.choose_python(False)
    assert (machine.commands, message in capsys.readouterr().err) == ([], True)


@pytest.mark.parametrize(("lacks", "asked"), [({"cupy"}, False), ({"msgspec"}, True)])
def test_it_installs_for_the_oldest_card(machine, tmp_path, lacks, asked):
    machine.lacks, machine.cards = lacks, [(9, 0), (7, 0)]
    assert gpu_check.choose_python(asked) == str(tmp_path / ".venv/gpu-cuda12/bin/python")
    _, pip = machine.commands
    assert {".[dev,cuda12,torch]", "torch==2.10.0"} <= set(pip)


def test_a_failed_install_stops_the_check(machine, capsys):
    machine.lacks, machine.exit_code = {"cupy"}, 1
    with pytest.raises(SystemExit):
        gpu_check.choose_python(False)
    assert "the install failed" in capsys.readouterr().err


def test_the_sets_are_found_where_they_are_written():
    assert set(map(str, resolve_installs.install_sets())) >= {
        ".",
        ".[cuda13]",
        ".[cuda12,ggml,torch] torch<2.11",
        ".[dev] (pinned)",
        ".[dev,cuda13,torch,ggml] torch==2.13.0 (pinned)",
        ".[dev,cuda12] (pinned)",
    }


def test_two_cudas_in_one_set_are_a_conflict():
    one = "nvidia-cuda-nvrtc==13.0.88\n    # via cuda-toolkit\n"
    assert resolve_installs.mixed_cuda(one) is None
    assert "two CUDAs" in resolve_installs.mixed_cuda(f"{one}nvidia-cuda-nvrtc-cu12==12.8.93\n")
