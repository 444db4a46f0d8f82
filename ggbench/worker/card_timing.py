"""Times a card as an engine uses it: many calls are queued, and the host waits once."""

from collections.abc import Sequence

from ggbench.backends.protocol import Program, Step, in_sequence
from ggbench.worker.timing import CLOCK_RESOLUTION_S, MIN_SAMPLE_S, SHORT_CALL_S, Timer

_RECORDED_BELOW_S = 500e-6  # the host queues a longer call well before the last one ends
_OPENINGS = 2  # ggml records its own CUDA graph when it meets a graph for the second time
_LONE_CALLS, _MOST_CALLS = 5, 1 << 14
_STALLING_FLUSHES = 32


class CardTimer(Timer):
    """Times calls on a card. A sample is one batch of calls, which is challenged as a whole.

    Launching a short call takes Python longer than the card needs for it. So a batch of those is
    recorded once and then replayed, as llama.cpp replays a token.
    """

    _batch: Step
    _one_replayed: Step | None = None

    def choose_batch(self) -> None:
        # One call could be slow by chance, and then a round would time launches and not the kernel.
        lone_calls = _LONE_CALLS if self.call_s < SHORT_CALL_S else 0
        fastest_s = min((self._calls(1, own=True) for _ in range(lone_calls)), default=self.call_s)
        calls = self._copies or [self._program]  # each copy in turn, so that all stay cold
        self.is_replayed = fastest_s < _RECORDED_BELOW_S and self._records_faithfully(calls[0])
        self._set_batch(calls)
        # Python may take longer to launch one call's kernels than the card to run them.
        self._one_replayed = self._program.record([self._program]) if self.is_replayed else None
        while self.calls_per_sample < _MOST_CALLS and self._batch_is_short():
            self._set_batch([*self._calls_of_batch] * 2)

    def sample(self, own: bool = True, challenged: bool = True) -> float:
        """Time a batch, in seconds per call. Then time a lone call on the program's own tensors."""
        if self.calls_per_sample == 1 and not self._copies:
            self.latency_s = super().sample(challenged=challenged)
            return self.latency_s
        for _ in range(_OPENINGS if self.is_replayed else 1):
            self._time_batch()
        self._challenges.withdraw(self._program)
        target = self._chance.choice(self._calls_of_batch)
        # In place, a batch works on its own results. Only the lone call can then be verified.
        if self._restore is None:
            self._challenges.draw()
            self._challenges.pose(target)
        elapsed_s = self._time_batch()
        if self._restore is None:
            self._challenges.note_answer(target)
            self._challenges.withdraw(target)
            if self._copies:
                target.run()  # a copy's results are verified against its usual inputs
        self.latency_s = self._lone_call(challenged)
        return elapsed_s / self.calls_per_sample

    def kernel_sample(self) -> float | None:
        """Time an extra call with the card's own events, which would slow a sample."""
        card = self._program.card
        if card is None or not card.has_events:
            return None
        if self._restore:
            self._restore(self._program)
        self._challenges.draw()
        self._challenges.pose(self._program)
        # The card is still busy with these when the work is queued, which hides launch delay.
        for _ in range(_STALLING_FLUSHES):
            card.flush_cache()
        if not self._copies and not self._restore:
            self._program.run()  # to warm the cache again
        kernel_s = card.time_on_card(self._one_replayed or self._program.run)
        self._challenges.note_answer(self._program)
        return max(kernel_s, CLOCK_RESOLUTION_S)

    def _set_batch(self, calls: Sequence[Program]) -> None:
        replay = self._program.record(calls) if self.is_replayed else None
        self._batch = replay or in_sequence([call.run for call in calls])
        self._calls_of_batch, self.calls_per_sample = calls, len(calls)
        self.is_replayed = replay is not None

    def _batch_is_short(self) -> bool:
        tries = _OPENINGS + 1 if self.is_replayed else 2
        return any(self._time_batch() < MIN_SAMPLE_S for _ in range(tries))

    def _time_batch(self) -> float:
        return self._timed(self._batch, 1)

    def _lone_call(self, challenged: bool) -> float:
        if self._restore:
            self._restore(self._program)
        if challenged:
            self._challenges.draw()
            self._challenges.pose(self._program)
        elapsed_s = self._calls(1, own=True)
        if challenged:
            self._challenges.note_answer(self._program)
        return elapsed_s

    def _records_faithfully(self, program: Program) -> bool:
        """Whether a recording of the program gives the same answer as a plain run.

        A user's kernel may put its work on a stream of its own, which a recording leaves out.
        """
        if (replay := self._program.record([program])) is None:
            return False
        answers = []
        for step in (program.run, replay):
            if self._restore:
                self._restore(program)
            self._challenges.draw()
            self._challenges.pose(program)
            self._timed(step, 1)
            answers.append(self._challenges.read_answer(program))
            self._challenges.withdraw(program)
        return answers[0] == answers[1]
