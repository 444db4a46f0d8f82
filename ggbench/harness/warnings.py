"""Conditions that distort figures, each in a sentence with what to do about it."""

from collections.abc import Iterator, Sequence

import psutil

from ggbench.backends import limits
from ggbench.backends.protocol import Device
from ggbench.harness.fit import exclusive_clash
from ggbench.harness.placement import Placement
from ggbench.harness.schedule import Lineup
from ggbench.harness.session import Round
from ggbench.units import MIB, format_mib, plural

_VRAM_ROUNDING_BYTES = 32 * MIB  # allocators round up, torch's to 20 MiB


def before_measuring(every: Sequence[Placement], lineups: Sequence[Lineup]) -> Iterator[str]:
    placements = [every[case] for lineup in lineups for case in lineup.cases]
    yield from (_card_in_use(p.device) for p in placements if p.device and p.device.busy)
    yield from (placement.advice for placement in placements if placement.advice)
    threads = max(placement.threads or 1 for placement in placements)
    if threads > limits.usable_cpus():
        yield (
            f"{threads} threads exceed the {plural(limits.usable_cpus(), 'CPU')} that this "
            "process may use, so they will wait for each other. Lower --threads."
        )
    busy = sum(psutil.cpu_percent(interval=0.1, percpu=True)) / 100  # the load average lags
    if busy >= 0.5 and busy + threads > (psutil.cpu_count() or 1):
        yield (
            f"other programs keep {busy:.1f} CPUs busy, which will slow the cases. "
            "Stop them for figures that you can quote."
        )
    for lineup in (lineup for lineup in lineups if not lineup.take_turns):
        if card := exclusive_clash([every[case] for case in lineup.cases]):
            yield (
                f"{card} is in exclusive mode, so its cases run one after the other, which hides "
                "small differences. `nvidia-smi -c DEFAULT` lets them take turns."
            )
        else:
            yield (
                "some cases do not fit in memory beside their baseline and run one after the "
                "other, which hides small differences. A smaller size lets them take turns."
            )


def _card_in_use(device: Device) -> str:
    return (
        f"another process is using {device.id}, which distorts time and VRAM. "
        "Stop it, or choose another card with --device."
    )


def after_round(
    placement: Placement, result: Round, together: Sequence[Placement]
) -> Iterator[str]:
    if not result.settled:
        yield (
            f"{placement.entry.title}'s threads keep spinning between its turns, which slows the "
            "other cases. Unset OMP_WAIT_POLICY, or measure that backend alone."
        )
    if not result.finite:
        yield (
            "no generated inputs keep this graph's results finite, and infinity or NaN verifies "
            "little. Try a wider dtype, or choose inputs with --fill."
        )
    card, device = result.card, placement.device
    if card is None or device is None:
        return
    if card.throttling:
        yield (
            f"{device.id} was throttled ({', '.join(card.throttling)}), so times may be too long. "
            "Let it cool, or raise its power limit."
        )
    ours = sum(1 for other in together if other.device and other.device.is_same(device))
    if card.processes is not None and card.processes > ours:
        yield _card_in_use(device)
    planned = placement.case.plan.size_bytes
    slack = max(0.01 * planned, _VRAM_ROUNDING_BYTES)
    expected = planned - slack <= card.vram_peak_bytes <= planned + placement.scratch_bytes + slack
    if card.vram_peak_bytes and not expected:
        yield (
            f"{placement.entry.title} took {format_mib(card.vram_peak_bytes)} MiB of VRAM where "
            f"the plan has {format_mib(planned)}. It keeps temporaries, or another process "
            "changed the card's memory meanwhile; repeat on an idle card to tell which."
        )
