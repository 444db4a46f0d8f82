"""When a comparison has had enough rounds. This sees numbers only.

Stopping at the first verdict would inflate false ones. So a comparison is looked at only after
planned numbers of rounds, and those looks share the error rate.
"""

import math
import statistics
from dataclasses import dataclass, field

from ggbench.records import stats

# Rounds, and each look's share. These add up to less than `stats.ERROR_RATE`.
LOOKS = {5: 0.01, 8: 0.007, 12: 0.006, 18: 0.005, 27: 0.004, 40: 0.004, 60: 0.004, 90: 0.003}
LOOKS |= {135: 0.002, 200: 0.0015, 300: 0.001, 450: 0.001, 675: 0.0005, 1000: 0.0005}
FEWEST_ROUNDS, MOST_ROUNDS = min(LOOKS), max(LOOKS)
FEW_COMPARISONS = 2
_BEYOND_DOUBT = math.log(1.25)
_USUAL_NOISE, _PATIENCE = 0.04, 30  # of a round; and the rounds that cost one standard error


def error_rate(rounds: int) -> float:
    """Rounds that end between two looks, as time runs out, take the later one's place."""
    return next((share for look, share in LOOKS.items() if look >= rounds), LOOKS[MOST_ROUNDS])


@dataclass
class Decision:
    """Among many comparisons, a difference is only a suspect until fresh rounds alone show it."""

    comparisons: int  # in the whole run
    threshold: float | None = None  # a gate's, as a time ratio: then only that needs deciding
    in_review: bool = False  # where a gain counts too, and no difference is taken on trust
    rounds: dict[int, float] = field(default_factory=dict)  # each one's log ratio, by its number
    first_rounds: dict[int, float] | None = None  # of a suspect
    is_done: bool = False

    def add(self, number: int, log_ratio: float) -> None:
        if self.is_done:
            return
        self.rounds[number] = log_ratio
        if len(self.rounds) not in LOOKS or not self._decides(self.ratio):
            self.is_done = len(self.rounds) == MOST_ROUNDS
        elif self.is_suspect:
            self.start_afresh()
        else:
            self.is_done = True

    def start_afresh(self) -> None:
        self.first_rounds, self.rounds = self.rounds, {}

    @property
    def counted(self) -> dict[int, float]:
        """The fresh rounds, once there are enough of them."""
        few = len(self.rounds) < FEWEST_ROUNDS
        return self.first_rounds if self.first_rounds and few else self.rounds

    @property
    def error_rate(self) -> float:
        # A false verdict must pass both stages, so up to 20 comparisons need no smaller share.
        confirming = self.first_rounds is not None and self.counted is self.rounds
        return error_rate(len(self.counted)) / (max(1, self.comparisons / 20) if confirming else 1)

    @property
    def ratio(self) -> stats.Ratio:
        return stats.mean_ratio(list(self.counted.values()), self.error_rate)

    @property
    def is_suspect(self) -> bool:
        ratio = self.ratio
        trips = self.threshold and ratio.interval and ratio.interval[0] > self.threshold
        first = [*(self.first_rounds or {}).values()]
        repeats = first and stats.mean_ratio(first, self.error_rate).log * ratio.log > 0
        if repeats or not (trips or ratio.verdict in ("faster", "slower")):
            return False
        # On a busy machine ggml's threads wake early or late, and a few rounds may agree by chance.
        if self.in_review:
            return True
        strict = stats.mean_ratio(list(self.rounds.values()), self.error_rate / self.comparisons)
        is_beyond_doubt = abs(strict.log) - (strict.margin or 0) >= _BEYOND_DOUBT
        return self.comparisons > FEW_COMPARISONS and not is_beyond_doubt

    @property
    def is_unconfirmed(self) -> bool:
        return self.counted is self.first_rounds or self.is_suspect

    @property
    def hangs(self) -> bool:
        """Whether it awaits fresh rounds, or looks too slow and so keeps a gate from passing."""
        return self.is_unconfirmed or self.ratio.value > (self.threshold or math.inf)

    @property
    def urgency(self) -> float:
        """Highest for what seems to have moved past the threshold, and has had few rounds."""
        logs = [*(self.first_rounds or {}).values(), *self.rounds.values()]
        if len(logs) < 2:
            return math.inf
        # A few rounds can agree by chance, so the usual noise counts as two more.
        variance = (statistics.variance(logs) * (len(logs) - 1) + 2 * _USUAL_NOISE**2) / (
            len(logs) + 1
        )
        beyond = abs(statistics.median(logs)) - math.log(self.threshold or 1)
        return min(1, beyond / math.sqrt(variance / len(logs))) - len(logs) / _PATIENCE

    def rounds_needed(self) -> int | None:
        """Roughly, in all, if the ratio and the noise are as they seem. None once it is decided."""
        ratio, so_far = self.ratio, len(self.rounds) + len(self.first_rounds or ())
        if self.is_unconfirmed:
            return 2 * len(self.counted) + FEWEST_ROUNDS
        if self._decides(ratio):
            return None
        size = abs(ratio.log)
        room = max(math.log1p(stats.SAME_WITHIN) - size, size - math.log1p(stats.DIFFERENT_BEYOND))
        if self.threshold:
            room = max(abs(ratio.log - math.log(self.threshold)), 0.005)
        # The interval also narrows as the noise becomes better known, so start from the noise.
        usual = stats.mean_ratio(list(self.counted.values()), error_rate=0.32).margin or room
        needed = math.ceil(len(self.counted) * (3.5 * usual / room) ** 2)
        return max(2 * so_far, next((look for look in LOOKS if look >= needed), needed))

    def _decides(self, ratio: stats.Ratio) -> bool:
        if self.threshold and ratio.interval:
            low, high = ratio.interval
            may_gain = low < 1 / self.threshold and high >= 1 - stats.SAME_WITHIN
            return not (low <= self.threshold < high or (self.in_review and may_gain))
        return ratio.verdict not in (None, "inconclusive")
