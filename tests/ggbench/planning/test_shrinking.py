import pytest

from ggbench.backends import limits
from tests.helpers import needs


@pytest.mark.parametrize(
    ("line", "option", "name"),
    [
        pytest.param("flash-attn --context 1G", "--context", "context", marks=needs("ggml")),
        ("mul-mat --batch 1G", "--batch", "batch"),
        ("mul-mat --size 1T", "--size", "size"),
        ("get-rows --rows 1G", "--rows", "number of rows"),
        ("rms-norm --shape 4096x1G", "--shape", "shape"),
    ],
)
def test_the_advice_names_the_option_that_is_too_large(cli, monkeypatch, line, option, name):
    monkeypatch.setattr(limits, "host_memory", lambda: limits.HostMemory(8 << 30, 8 << 30, None))

    def planned(command):
        backend = "ggml" if command.startswith("flash-attn") else "numpy"
        return cli(f"{command} --backend {backend} --dry-run --json").json["cases"][0]

    offered = planned(line)["reason"].partition(f"The largest {name} that fits is about ")[2]
    smaller = planned(f"{line.split()[0]} {option} {offered.rstrip('.')}")
    assert (smaller["status"], smaller["planned_bytes"] > 1 << 30) == ("planned", True)
