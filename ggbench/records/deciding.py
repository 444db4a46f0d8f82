"""Says when a comparison has had enough rounds. This sees numbers only.

Stopping at the first verdict would give too many false ones. So a comparison is judged only after
planned numbers of rounds, and the 5% of errors that we allow is divided among those checkpoints.
"""

import math
import statistics
from dataclasses import dataclass, field

from ggbench.records import stats
from ggbench.records.judge import Policy, Ruling, judge

# Each checkpoint's rounds, and its share. The shares add up to less than `stats.ERROR_RATE`.
CHECKPOINTS = {5: 0.01, 8: 0.007, 12: 0.006, 18: 0.005, 27: 0.004, 40: 0.004, 60: 0.004, 90: 0.003}
CHECKPOINTS |= {135: 0.002, 200: 0.0015, 300: 0.001, 450: 0.001, 675: 0.0005, 1000: 0.0005}
FEWEST_ROUNDS, MOST_ROUNDS = min(CHECKPOINTS), max(CHECKPOINTS)
FEW_COMPARISONS = 2
_BEYOND_DOUBT = math.log(1.25)
_USUAL_NOISE, _PATIENCE = 0.04, 30  # of a round; and the rounds that cost one standard error


def error_rate(rounds: int) -> float:
    """The error rate allowed after that many rounds. Between checkpoints it is the later one's."""
    return next(
        (share for count, share in CHECKPOINTS.items() if count >= rounds), CHECKPOINTS[MOST_ROUNDS]
    )


@dataclass
class Decision:
    """The rounds of one comparison.

    Among many comparisons, some differ by chance. So a difference there is only a suspect: its
    rounds are set aside, and fresh rounds must show it again.
    """

    comparisons: int  # in the whole run
    policy: Policy = field(default_factory=Policy)  # with a threshold, only that needs deciding
    is_thorough: bool = False  # a gain needs deciding too, and every difference is a suspect
    rounds: dict[int, float] = field(default_factory=dict)  # each one's log ratio, by its number
    first_rounds: dict[int, float] | None = None  # the rounds set aside, for a suspect
    is_done: bool = False

    def add(self, number: int, log_ratio: float) -> None:
        if self.is_done:
            return
        self.rounds[number] = log_ratio
        if len(self.rounds) not in CHECKPOINTS or not self._is_decided:
            self.is_done = len(self.rounds) == MOST_ROUNDS
        elif self.is_suspect:
            self.start_afresh()
        else:
            self.is_done = True

    def start_afresh(self) -> None:
        self.first_rounds, self.rounds = self.rounds, {}

    @property
    def counted(self) -> dict[int, float]:
        """The rounds to judge by: the first ones, until there are enough fresh ones."""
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
    def ruling(self) -> Ruling:
        """The ruling on the ratio so far, ignoring that a difference may need confirming."""
        ratio = self.ratio
        return judge(ratio.value, ratio.interval, self.policy)

    @property
    def is_suspect(self) -> bool:
        first = [*(self.first_rounds or {}).values()]
        repeats = first and stats.mean_ratio(first, self.error_rate).log * self.ratio.log > 0
        ruling = self.ruling
        if repeats or not (ruling.differs or ruling.standing == "too slow"):
            return False
        # On a busy machine ggml's threads wake early or late, and a few rounds may agree by chance.
        if self.is_thorough:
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
        return self.is_unconfirmed or self.ruling.standing in ("too slow", "looks too slow")

    @property
    def urgency(self) -> float:
        """How badly this comparison needs another round.

        It is highest if the ratio seems to be past the threshold and there have been few rounds.
        """
        logs = [*(self.first_rounds or {}).values(), *self.rounds.values()]
        if len(logs) < 2:
            return math.inf
        # A few rounds can agree by chance, so the usual noise counts as two more.
        variance = (statistics.variance(logs) * (len(logs) - 1) + 2 * _USUAL_NOISE**2) / (
            len(logs) + 1
        )
        beyond = abs(statistics.median(logs)) - math.log1p(self.policy.threshold or 0)
        return min(1, beyond / math.sqrt(variance / len(logs))) - len(logs) / _PATIENCE

    def rounds_needed(self) -> int | None:
        """Estimate the total rounds needed to decide, or give None if it is decided.

        This assumes that the ratio and the noise are as they seem so far.
        """
        ratio, so_far = self.ratio, len(self.rounds) + len(self.first_rounds or ())
        if self.is_unconfirmed:
            return 2 * len(self.counted) + FEWEST_ROUNDS
        if self._is_decided:
            return None
        size, policy = abs(ratio.log), self.policy
        room = max(
            math.log1p(policy.same_within) - size, size - math.log1p(policy.different_beyond)
        )
        if policy.threshold is not None:
            room = max(abs(ratio.log - math.log1p(policy.threshold)), 0.005)
        # The interval also narrows as the noise becomes better known, so start from the noise.
        usual = stats.mean_ratio(list(self.counted.values()), error_rate=0.32).margin or room
        needed = math.ceil(len(self.counted) * (3.5 * usual / room) ** 2)
        return max(2 * so_far, next((n for n in CHECKPOINTS if n >= needed), needed))

    @property
    def _is_decided(self) -> bool:
        ruling, (low, _) = self.ruling, self.ratio.interval or (0, 0)
        may_be_a_gain = low < 1 / (1 + (self.policy.threshold or 0))
        if self.is_thorough and may_be_a_gain and ruling.verdict == "inconclusive":
            return False
        return not ruling.is_open
