"""What each contrast does to time, memory and error. Cases that behave alike share a sentence."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from ggbench.records.case import CaseRecord
from ggbench.records.deciding import FEW_COMPARISONS
from ggbench.records.gate import MEMORY_NOISE_BYTES
from ggbench.records.pairing import peak_bytes
from ggbench.reports import names
from ggbench.reports.causes import Cause, bytes_differ, causes, explanation
from ggbench.reports.changes import Change, by_contrast
from ggbench.reports.layout import Block, Heading, Statements
from ggbench.reports.names import Row
from ggbench.units import enumerated, plural, significant

_MOST_CONTRASTS, _MOST_IN_FULL, _MOST_TIME_SENTENCES, _MOST_NAMES = 12, 6, 6, 6
# Values are alike if the largest is at most this many times the smallest.
_SPEEDS_ALIKE, _MEMORY_ALIKE, _ERRORS_ALIKE = 1.35, 1.1, 10
_NEARLY_AS_FAST, _SURELY_NOT_MUCH_FASTER, _ERRORS_DIFFER = 1.1, 1.25, 2
_MEMORY_WORDS = {0.25: "a quarter of the", 0.5: "half the", 1: "as much", 2: "twice the"}
_TIME_SENTENCES = {
    "faster": "{case} is faster ({speeds} as fast).",
    "same": "{case} takes the same time as {baseline}.",
    "near": "{case} is about as fast as {baseline} ({speeds}).",
    "slower": "{case} is slower ({speeds} as fast).",
    "unclear": "nothing is proven, but {case} seems {speeds} as fast.",
}
Key = TypeVar("Key")


def conclusions(rows: Sequence[Row], found: Sequence[Change]) -> list[Block]:
    cases, contrasts = [row.case for row in rows], [*by_contrast(found).values()]
    is_brief = len(contrasts) > _MOST_IN_FULL
    paragraphs, blocks = [], list[Block]()
    for own in contrasts[:_MOST_CONTRASTS]:
        if len(own) == 1 or len(found) <= FEW_COMPARISONS:
            paragraphs += _paragraphs(cases, own, is_brief)
            continue
        lines = _time_sentences(cases, own)
        if not is_brief:
            lines += [*_memory_sentences(cases, own), *_error_sentences(cases, own)]
        blocks += [Heading(own[0].contrast), Statements(lines)]
    if rest := contrasts[_MOST_CONTRASTS:]:
        blocks.append(Statements([f"The table has {plural(len(rest), 'more contrast')}."]))
    faulty = [row for row in rows if row.case.status in ("wrong", "failed")]
    if blocks and faulty:
        named = zip(names.case_names(rows), rows, strict=True)
        which = _listed([name for name, row in named if row in faulty])
        paragraphs.insert(0, f"Wrong or failed, and so not counted: {which}.")
    return [Statements(paragraphs), *blocks] if paragraphs else blocks


def _paragraphs(cases: Sequence[CaseRecord], own: Sequence[Change], is_brief: bool) -> list[str]:
    """Give each change a paragraph of its own, which has room for the interval."""
    if is_brief:
        return [change.sentence() for change in own]
    paragraphs = []
    for change, cause in zip(own, causes(cases, own), strict=True):
        error = _error_text(cases, [change]) if _error_is_news(cases, change) else ""
        sentences = change.sentence(), explanation(cause, cases, change), error
        paragraphs.append(" ".join(filter(None, sentences)))
    return paragraphs


def _time_sentences(cases: Sequence[CaseRecord], own: Sequence[Change]) -> list[str]:
    cause_of = dict(zip((change.pair for change in own), causes(cases, own), strict=True))
    kinds = _grouped(own, lambda change: _time_kind(cases, change))
    cause_of |= {change.pair: None for change in kinds.get("unclear", [])}
    groups: list[tuple[str, Cause | None, list[Change]]] = []
    for kind in (kind for kind in _TIME_SENTENCES if kind in kinds):
        within = _SPEEDS_ALIKE if kind in ("faster", "slower") else math.inf
        clusters = [
            (kind, cause, cluster)
            for cause, members in _grouped(kinds[kind], lambda c: cause_of[c.pair]).items()
            for cluster in _clusters(members, lambda change: change.speed, within)
        ]
        groups += sorted(clusters, key=lambda group: -max(change.speed for change in group[2]))
    if len(groups) > _MOST_TIME_SENTENCES:
        groups = [(kind, None, kinds[kind]) for kind in _TIME_SENTENCES if kind in kinds]

    def sentence(kind: str, cause: Cause | None, group: list[Change]) -> str:
        text = _TIME_SENTENCES[kind].format(
            case=group[0].case,
            baseline=group[0].baseline,
            speeds=_extent((change.speed for change in group), _times),
        )
        why = explanation(cause, cases, group[0])
        return f"Time: {_where(cases, group, own)}, {text} {why}".rstrip()

    return [sentence(*group) for group in groups]


def _time_kind(cases: Sequence[CaseRecord], change: Change) -> str:
    """Where the bytes differ much, a few percent either way is the finding that little changes."""
    verdict = change.comparison.verdict
    if bytes_differ(cases, change) and change.interval:
        is_narrow = all(_ratio(end, 1) <= _SURELY_NOT_MUCH_FASTER for end in change.interval)
        is_small = _ratio(change.speed, 1) <= _NEARLY_AS_FAST
        if is_small if verdict in ("faster", "slower") else is_narrow:
            return "near"
    return verdict if verdict in ("faster", "slower", "same") else "unclear"


def _memory_sentences(cases: Sequence[CaseRecord], own: Sequence[Change]) -> list[str]:
    def ratio(change: Change) -> float:
        theirs, ours = (_memory_bytes(cases[index]) for index in change.pair)
        return ours / theirs

    lines = []
    known = [change for change in own if all(_memory_bytes(cases[i]) for i in change.pair)]
    for group in _clusters(known, ratio, _MEMORY_ALIKE):
        ratios, case, baseline = [*map(ratio, group)], group[0].case, group[0].baseline
        near = (w for r, w in _MEMORY_WORDS.items() if all(_ratio(r, x) < 1.05 for x in ratios))
        amount = next(near, f"{_extent(ratios, _times)} the")
        link = "as" if amount == "as much" else "of"
        lines.append(
            f"Memory: {_where(cases, group, own)}, {case} takes {amount} memory {link} {baseline}."
        )
    return lines


def _memory_bytes(case: CaseRecord) -> int:
    """The measured peak. Within its noise, the exact size of the tensors says more."""
    if (peak := peak_bytes(case)) is None:
        return 0
    return case.planned_bytes if abs(peak - case.planned_bytes) <= MEMORY_NOISE_BYTES else peak


def _error_sentences(cases: Sequence[CaseRecord], own: Sequence[Change]) -> list[str]:
    news = [change for change in own if _error_is_news(cases, change)]
    groups = _clusters(news, lambda change: cases[change.comparison.case].error or 0, _ERRORS_ALIKE)
    return [f"Error: {_where(cases, group, own)}, {_error_text(cases, group)}" for group in groups]


def _error_is_news(cases: Sequence[CaseRecord], change: Change) -> bool:
    baseline, case = (cases[index] for index in change.pair)
    if baseline.error is None or case.error is None:
        return False
    return baseline.dtype != case.dtype or _ratio(baseline.error, case.error) > _ERRORS_DIFFER


def _error_text(cases: Sequence[CaseRecord], group: Sequence[Change]) -> str:
    theirs, ours = (max(cases[change.pair[n]].error or 0 for change in group) for n in (0, 1))
    limit = "up to " if len(group) > 1 and ours else ""
    text = f"{group[0].case} has an error of {limit}{_error(ours)}"
    text += f", against {_error(theirs)} for {group[0].baseline}."
    if not all(0 < error < 0.1 for error in (theirs, ours)):
        return text
    before, now = (math.floor(-math.log10(error)) for error in (theirs, ours))
    digits = f" That is about {plural(now, 'right digit')} instead of {before}."
    return text if now == before else text + digits


def _where(cases: Sequence[CaseRecord], group: Sequence[Change], among: Sequence[Change]) -> str:
    """Name a part of a contrast's changes in few words: `for add and mul at 64M`."""
    members = {change.pair for change in group}
    outside = [change.place for change in among if change.pair not in members]
    if not outside:
        return "in every case" if all(c.status == "ok" for c in cases) else "in every timed case"
    sizes: dict[tuple[str, str], dict[str, None]] = {}
    for op, size, settings in (change.place for change in among if change.pair in members):
        # An empty part stands for any. The first of these that leaves the others out is shortest.
        patterns = (op, "", ""), ("", "", settings), (op, size, ""), (op, "", settings)
        exact = (p for p in patterns if not any(_fits(p, place) for place in outside))
        op, size, settings = next(exact, (op, size, settings))
        if not op and any(place[0] for place in outside):
            op = "every op"
        sizes.setdefault((op, settings), {})[size] = None
    ops: dict[tuple[str, str], list[str]] = {}
    for (op, settings), own in sizes.items():
        ops.setdefault((_listed([*own]), settings), []).append(op)
    phrases = [_phrase(_listed(own), at, settings) for (at, settings), own in ops.items()]
    if len(phrases) > _MOST_NAMES or not all(phrases):
        return f"in {len(group)} of {len(among)} cases"
    return f"{', '.join(phrases[:-1])}, and {phrases[-1]}" if phrases[1:] else phrases[0]


def _phrase(ops: str, sizes: str, settings: str) -> str:
    parts = ("for", ops), ("at", sizes), ("with", settings)
    return " ".join(f"{word} {part}" for word, part in parts if part)


def _fits(pattern: Sequence[str], place: Sequence[str]) -> bool:
    return all(wanted in ("", part) for wanted, part in zip(pattern, place, strict=True))


def _listed(words: Sequence[str]) -> str:
    if "" in words:
        return ""
    rest = len(words) - _MOST_NAMES
    return enumerated([*words[:_MOST_NAMES], f"{rest} more"] if rest > 1 else words)


def _grouped(found: Iterable[Change], key: Callable[[Change], Key]) -> dict[Key, list[Change]]:
    groups: dict[Key, list[Change]] = {}
    for change in found:
        groups.setdefault(key(change), []).append(change)
    return groups


def _clusters(
    found: Sequence[Change], value: Callable[[Change], float], within: float
) -> list[list[Change]]:
    """Cut the changes at their widest gap, until each part's values lie `within` that factor."""
    ordered = sorted(found, key=value)
    values = [*map(value, ordered)]
    if not found or _ratio(values[0], values[-1]) <= within:
        return [ordered] if found else []
    cut = max(range(1, len(values)), key=lambda n: _ratio(values[n - 1], values[n]))
    return [*_clusters(ordered[:cut], value, within), *_clusters(ordered[cut:], value, within)]


def _ratio(a: float, b: float) -> float:
    """Divide the larger by the smaller."""
    if a == b:
        return 1
    return max(a, b) / min(a, b) if min(a, b) else math.inf


def _extent(values: Iterable[float], spell: Callable[[float], str]) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(map(spell, (ordered[0], ordered[-1]))))


def _times(ratio: float) -> str:
    return f"{significant(ratio)}x"


def _error(error: float) -> str:
    return f"{error:.1e}" if error else "0"
