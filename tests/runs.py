"""Saved runs with chosen figures, made from the fixture of the current format."""

import itertools
import statistics
from datetime import timedelta
from pathlib import Path

from msgspec.structs import replace

from ggbench.records.pairing import compare_in_run, pair_up
from ggbench.records.reading import read_run
from ggbench.records.store import Store, new_id
from ggbench.records.yardstick import Reading, Yardstick

FIXTURES = Path(__file__).parent / "fixtures"
_minutes = itertools.count()


def case(time_s=0.1, rounds=5, **fields):
    """An f32 add of 500M on cpu, whose rounds lie within 0.2% of `time_s`."""
    template = read_run(FIXTURES / "schema-1.json").cases[0]
    if fields.get("status", "ok") != "ok":
        untimed = {"samples_s": [], "heats": [], "median_s": None, "bandwidth_gbs": None}
        return replace(
            template, **untimed, spread=None, host_peak_bytes=None, reason="why", **fields
        )
    samples = [[time_s * (1 + 0.001 * (n - rounds // 2))] * 3 for n in range(rounds)]
    median_s = statistics.median(itertools.chain(*samples))
    timed = {"samples_s": samples, "heats": list(range(rounds)), "median_s": median_s}
    return replace(template, **timed, bandwidth_gbs=template.bytes_moved / median_s / 1e9, **fields)


def sized(elements, **fields):
    return case(shape=[elements, 1, 1, 1], elements=elements, planned_bytes=12 * elements, **fields)


def yardstick(slowdown=1, waiting=0, readings=5):
    """`waiting` is the share of the time in which other work had the cores."""
    arithmetic_s = 0.02 * slowdown
    return Yardstick(2, [Reading(0.01 * slowdown, arithmetic_s, waiting * arithmetic_s)] * readings)


def save_compared(*cases, **fields):
    """Save a run with the comparisons that measuring these cases would give."""
    pairs = pair_up([case.work for case in cases], [case.spelled for case in cases], {})
    comparisons = [found for pair in pairs if (found := compare_in_run(cases, pair, True))]
    return save(*cases, comparisons=comparisons, **fields)


def save(*cases, **fields):
    """Each run is a minute later than the one before."""
    template = read_run(FIXTURES / "schema-1.json")
    own = {"id": new_id(), "created": template.created + timedelta(minutes=next(_minutes))}
    run = replace(template, cases=list(cases or [case()]), **{"comparisons": []} | own | fields)
    Store.for_saving(Path("results")).save(run)
    return run
