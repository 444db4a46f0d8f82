"""A mistake is answered with what to type, and Ctrl-C with nothing."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("layer-norm", "Did you mean 'norm'?"),
        ("check --op LayerNorm", "Did you mean 'norm'?"),
        ("expr 'layer_norm(x)'", "Did you mean 'norm'?"),
        ("add --backend gpu", "Did you mean 'cuda'?"),
        ("add --dtype int8", "'int8'. Choose from: f32, f16, bf16."),
        ("add --dtype Q4_K_M", "'Q4_K_M'. Choose from: f32, f16, bf16."),
        ("mul-mat --dtype int8", "Did you mean 'q8_0'?"),
        ("add 100M", "Write --size 100M"),
        ("add --dtype f16 100M", "Write --size 100M"),
        ("add 4096x512", "Write --shape 4096x512"),
        ("add --dtype f32 f16", "--dtype f32,f16"),
        ("add --backend=cpu, torch ggml", "--backend cpu,torch,ggml"),
        ("add --threads 1 2", "--threads 1,2"),
        ("add --shape 4096 512", "--shape 4096x512"),
        ("add --shape 8x4 16x4", "--shape 8x4 --shape 16x4"),
        ("expr a + b", "in quotes"),
    ],
)
def test_a_mistake_gets_the_spelling_to_use(cli, line, advice):
    result = cli(line)
    assert (result.code, advice in result.message) == (2, True), result.err


@pytest.mark.parametrize("command", ["", "add"])
def test_help_is_a_command_too(cli, command):
    assert cli(f"help {command}") == cli(f"{command} --help")


# Sends Ctrl-C as a module starts to load, and lets `wrap` stand for what a library makes of it.
INTERRUPTING = """
import signal, sys

def plain():
    signal.raise_signal(signal.SIGINT)

def as_another_error():
    try:
        plain()
    except KeyboardInterrupt:
        raise ImportError("could not load") from None

def in_a_finaliser():
    type("Dying", (), dict(__del__=lambda self: plain()))()

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, about: event == "import" and about[0] == "{module}" and {wrap}())
from ggbench.cli.main import main
main()
"""


@pytest.mark.parametrize(
    ("module", "wrap"),
    [
        ("ggbench.ops.errors", "plain"),
        ("typer", "as_another_error"),
        ("typer", "in_a_finaliser"),
    ],
)
def test_ctrl_c_while_modules_load_exits_130_in_silence(module, wrap):
    script = INTERRUPTING.format(module=module, wrap=wrap)
    done = subprocess.run([sys.executable, "-c", script, "list"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")
