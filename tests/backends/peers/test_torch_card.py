"""torch's card program, with torch.cuda replaced so that its tensors stay in host memory."""

import time
from types import SimpleNamespace

import pytest

from ggbench import ops
from ggbench.backends.registry import BACKENDS
from ggbench.records.run import Method
from ggbench.worker.session import Session
from tests.helpers import job_of

torch = pytest.importorskip("torch")
QUEUED_S = 0.03


@pytest.fixture
def fake_cuda(monkeypatch):
    taken, real_empty = [0], torch.empty

    def empty(*arguments, device=None, **options):
        made = real_empty(*arguments, **options)
        taken.append(made.nbytes if device == "cuda:0" else 0)
        return made

    def event(enable_timing):
        return SimpleNamespace(record=list, synchronize=list, elapsed_time=lambda _: 2.0)

    card = SimpleNamespace(name="Stand-in", total_memory=1 << 30, L2_cache_size=1 << 20)
    card.__dict__.update(pci_domain_id=0, pci_bus_id=0xA1, pci_device_id=0, is_integrated=0)
    replacements = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "get_device_properties": lambda number: card,
        "mem_get_info": lambda *_: (card.total_memory - sum(taken), card.total_memory),
        "set_device": lambda number: None,
        "synchronize": lambda: time.sleep(
            QUEUED_S
        ),  # a launch returns at once; the work ends later
        "empty_cache": list,
        "Event": event,
    }
    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr("ggbench.backends.nvml.driver_version", lambda: None)
    monkeypatch.setattr("gc.disable", list)
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)


def test_it_is_filled_timed_metered_and_verified_like_ours(fake_cuda):
    session = Session()
    session.load(BACKENDS["torch"])
    _, card = session.describe()[0]
    assert (card.id, card.pci_bus_id) == ("cuda:0", "0000:A1:00.0")
    out = ops.div(ops.tensor("bf16", (1024, 256)), ops.tensor("bf16", (1024, 256)))
    session.set_up(job_of(out, card, inplace=True), Method(samples=1))
    session.warm_up()
    session.sample(is_last=True, others_waiting=False)
    result = session.finish()
    assert (result.readings["verified"], result.readings["kernel_samples_s"]) == ("full", [0.002])
    assert (result.card.vram_peak_bytes, result.card.l2_flushed) == (1 << 20, False)
    assert result.samples_s[0] >= QUEUED_S
