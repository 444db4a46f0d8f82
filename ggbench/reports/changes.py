"""Comparisons with their names, as sentences and as a table."""

from collections.abc import Sequence
from dataclasses import dataclass

from ggbench.records.case import CaseRecord, Figure, with_columns
from ggbench.records.deciding import FEW_COMPARISONS
from ggbench.records.gate import MEMORY_NOISE_BYTES, GateResult
from ggbench.records.pairing import Pair, gated_pairs, peak_bytes, times_disagree
from ggbench.records.run import Comparison
from ggbench.reports import names, tables
from ggbench.reports.layout import MISSING, Block, Column, Statements, Table
from ggbench.reports.names import Row
from ggbench.units import format_duration, significant, time_unit

WIDEST_INTERVAL = 4  # its high end over its low, beyond which the ends mean nothing
_MOST_TICKS = 6
_LONGEST_ADVISED_S = 3600
_VERBS = {
    "faster": "{case} is faster than {baseline}",
    "slower": "{case} is slower than {baseline}",
    "same": "{case} is the same as {baseline}",
    "inconclusive": "{case} against {baseline} is inconclusive",
    None: "{case} against {baseline}",
}


@dataclass(frozen=True)
class Change:
    """A comparison with its names. People think in speed, which is the time ratio's inverse."""

    comparison: Comparison
    case: str
    baseline: str
    # The op, size and settings that the two have in common and others do not.
    place: tuple[str, str, str] = ("", "", "")

    @property
    def shared(self) -> str:
        return " ".join(filter(None, self.place))

    @property
    def contrast(self) -> str:
        return f"{self.case} against {self.baseline}"

    @property
    def about(self) -> str:
        return self.contrast + (f" ({self.shared})" if self.shared else "")

    @property
    def pair(self) -> Pair:
        return self.comparison.baseline, self.comparison.case

    @property
    def speed(self) -> float:
        return 1 / self.comparison.time_ratio

    @property
    def interval(self) -> tuple[float, float] | None:
        """The interval of the speed ratio, or None if it is unknown or too wide to be of use."""
        if (ends := self.comparison.interval) is None or ends[1] > WIDEST_INTERVAL * ends[0]:
            return None
        return 1 / ends[1], 1 / ends[0]

    @property
    def interval_text(self) -> str:
        if self.interval:
            return " to ".join(map(significant, self.interval))
        if (ends := self.comparison.interval) is None:
            return MISSING
        bounds = {
            "faster": f"over {significant(1 / ends[1])}",
            "slower": f"under {significant(1 / ends[0])}",
        }
        return bounds.get(str(self.comparison.verdict), "too wide")

    @property
    def slowdown(self) -> str:
        ratio = self.comparison.time_ratio
        return f"{significant(ratio)} times slower" if ratio >= 10 else f"{ratio - 1:.1%} slower"

    def bar(self, low: float, high: float) -> tuple[float, float]:
        """Clip the interval to an axis. After only one round it fills the whole axis."""
        if (ends := self.comparison.interval) is None:
            return low, high
        return max(low, 1 / ends[1]), min(high, 1 / ends[0])

    @property
    def verdict(self) -> str:
        return "unconfirmed" if self.comparison.unconfirmed else self.comparison.verdict or MISSING

    def sentence(self) -> str:
        comparison = self.comparison
        text = _VERBS[comparison.verdict].format(case=self.case, baseline=self.baseline)
        text += f" ({self.shared})" if self.shared else ""
        text += f": {significant(self.speed)}x as fast"
        if self.interval_text == "too wide":
            text += ", but the interval is too wide to be of use"
        elif comparison.interval:
            text += f" (95%: {self.interval_text})"
        if comparison.memory_ratio:
            text += f", with {significant(comparison.memory_ratio)}x the memory"
        known = (
            f" It is {at_worst([self])}."
            if comparison.verdict == "inconclusive" and self.interval
            else ""
        )
        return f"{text}.{known}"


def changes(
    rows: Sequence[Row], comparisons: Sequence[Comparison], gate: GateResult | None = None
) -> list[Change]:
    """Name the two sides of each comparison. With a gate, the worst changes come first."""
    naming = Naming(rows)
    found = [
        Change(comparison, *naming.pair(comparison.baseline, comparison.case))
        for comparison in comparisons
    ]
    failed = {(finding.baseline, finding.case) for finding in gate.findings} if gate else set()
    if gate:
        found.sort(key=lambda change: (change.pair not in failed, change.speed))
    return found


def result_blocks(rows: Sequence[Row], found: Sequence[Change]) -> list[Block]:
    """Lay out the cases, and the comparisons too if they are more than a few."""
    blocks = [*tables.case_tables(rows), Statements(tables.notes(rows, rows))]
    if len(found) > FEW_COMPARISONS:
        blocks += change_blocks(rows, tabled_changes(rows, found), with_times=False)
    return blocks


def tabled_changes(rows: Sequence[Row], found: Sequence[Change]) -> list[Change]:
    """Choose the changes to table. With many ops and several builds, only the builds' count."""
    if len({row.run_name for row in rows}) > 1 or len({*map(names.TRAITS["op"], rows)}) == 1:
        return [*found]
    pairs = gated_pairs([row.case for row in rows], [change.pair for change in found])
    return [change for change in found if change.pair in pairs] or [*found]


def speed_scale(found: Sequence[Change]) -> tuple[float, float, list[float]]:
    """The ends and ticks of a logarithmic axis that holds 1 and every interval."""
    values = [1, *(end for change in found for end in change.interval or [change.speed])]
    margin = max(1.03, (max(values) / min(values)) ** 0.08)
    low, high = min(values) / margin, max(values) * margin
    scales = [[n / 100 for n in range(step, 400, step)] for step in (2, 5, 10, 20, 50)]
    scales += [[float(base) ** n for n in range(-20, 21)] for base in (2, 4, 10, 1000)]
    tick_lists = (
        [tick for tick in scale if low <= tick <= high] for scale in scales if scale[-1] >= high
    )
    return low, high, next((ticks for ticks in tick_lists if len(ticks) <= _MOST_TICKS), [1])


class Naming:
    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows, self._works = rows, names.work_parts(rows)
        self._settings = names.varying_settings(rows)
        self._many_runs = len({row.run_name for row in rows}) > 2

    def pair(self, first: int, second: int) -> tuple[str, str, tuple[str, str, str]]:
        """The case, its baseline, and what the two share that others do not."""
        baseline, case = self._rows[first], self._rows[second]
        differing = names.varying_settings([baseline, case])
        if "backend" in differing:  # unequal threads or devices must not pass unseen
            differing += [
                trait
                for trait in ("device", "threads")
                if len({names.TRAITS[trait](row) for row in (baseline, case)} - {""}) > 1
            ]
        common = [t for t in self._settings if names.TRAITS[t](baseline) == names.TRAITS[t](case)]
        op, size = self._works[second]
        shared = op if op == self._works[first][0] else "", size, names.name(case, common)
        if not differing:
            return "the repeat", "the first measurement", shared
        if len(differing) == 1 or "run" not in differing:
            return names.name(case, differing), names.name(baseline, differing), shared
        differing.remove("run")
        sides = [
            names.name(row, differing)
            + (f" in {row.run_name}" if self._many_runs or row.run.label else "")
            for row in (case, baseline)
        ]
        return sides[0], sides[1], shared


def by_contrast(found: Sequence[Change]) -> dict[str, list[Change]]:
    contrasts: dict[str, list[Change]] = {}
    for change in found:
        contrasts.setdefault(change.contrast, []).append(change)
    return contrasts


def change_blocks(rows: Sequence[Row], found: Sequence[Change], with_times: bool) -> list[Block]:
    """Build the table of changes, with a note if it holds times that cannot be trusted."""
    cases = [row.case for row in rows]
    uneven = [with_times and times_disagree(cases, change.comparison) for change in found]
    times = [[rows[index].case.median_s or 0 for index in change.pair] for change in found]
    unit, scale = time_unit(min(map(min, times)))
    peaks = [sorted(peak_bytes(rows[index].case) or 0 for index in c.pair) for c in found]
    memory_differs = any(high - low > max(low / 20, MEMORY_NOISE_BYTES) for low, high in peaks)
    memory = [change.comparison.memory_ratio for change in found if memory_differs]
    one_contrast = len({change.contrast for change in found}) == 1
    sides = (found[0].baseline, found[0].case) if one_contrast else ("baseline", "case")
    if max(map(len, sides)) > len("the repeat") + 2:
        sides = "baseline", "case"
    columns = {
        Column("work"): [change.shared for change in found],
        Column("comparison"): [] if one_contrast else [change.contrast for change in found],
        **{
            Column(side, unit, numeric=True): [
                tables.marked(significant(pair[n] * scale), "?", is_uneven, any(uneven))
                for pair, is_uneven in zip(times, uneven, strict=True)
            ]
            for n, side in enumerate(sides)
            if with_times
        },
        Column("speed", numeric=True): [f"{significant(change.speed)}x" for change in found],
        Column("95% interval"): [change.interval_text for change in found],
        Column("memory", numeric=True): [
            f"{significant(ratio)}x" if ratio else MISSING for ratio in memory
        ],
        Column("verdict"): [change.verdict for change in found],
    }
    notes = [tables.UNEVEN_NOTE] if any(uneven) else []
    for name, figure in _compared_figures(cases, found).items() if with_times else ():
        notes += figure.notes(name, cases)
        for n, side in enumerate(sides):
            values = (getattr(cases[change.pair[n]], name) for change in found)
            cells = [MISSING if value is None else figure.spell(value) for value in values]
            columns[Column(side, figure.heading(cases), numeric=True)] = cells
    return [Table.of(columns), Statements(notes)]


def _compared_figures(cases: Sequence[CaseRecord], found: Sequence[Change]) -> dict[str, Figure]:
    """The comparable figures that a table of some comparison's two sides would show."""
    shown = (with_columns([cases[index] for index in change.pair]) for change in found)
    return {name: figure for each in shown for name, figure in each.items() if figure.is_compared}


def at_worst(found: Sequence[Change]) -> str:
    """Say how much slower the changes can be at worst, which is known even without a verdict."""
    if not all(change.interval for change in found):
        return "too noisy to say more"
    slowest = max(change.comparison.interval[1] for change in found if change.comparison.interval)
    return f"no more than {slowest - 1:.1%} slower" if slowest > 1 else "not slower"


def advice(found: Sequence[Change]) -> list[str]:
    if any(change.comparison.verdict is None for change in found):
        return ["One round gives no interval and no verdict. Leave out --rounds."]
    undecided = [c for c in found if c.comparison.verdict == "inconclusive"]
    lines = []
    if undecided and len(found) > FEW_COMPARISONS:
        lines.append(f"What is inconclusive is {at_worst(undecided)}.")
    if any(change.comparison.unconfirmed for change in found):
        lines.append("Unconfirmed is a difference that fresh rounds have yet to show again.")
    if needed := [c.comparison.time_needed_s for c in found if c.comparison.time_needed_s]:
        time = format_duration(min(max(needed), _LONGEST_ADVISED_S))
        advice = f"about {time}: try --max-time {time}, or an idle machine"
        if max(needed) > _LONGEST_ADVISED_S:
            advice = f"over {time} at this noise: try an idle machine, or a larger size"
        lines.append(f"Time ran out. Deciding would take {advice}.")
    elif any(c.comparison.paired and c.comparison.heats is None for c in undecided):
        lines.append("To measure until that is decided, use --rounds auto.")
    return lines
