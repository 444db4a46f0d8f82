"""Measures a model's ops, all of them once in each round, so that a round has a total."""

from collections.abc import Iterator, Sequence

from ggbench.listener import Listener
from ggbench.measuring.measurement import Measurement
from ggbench.planning.models import ModelSchedule
from ggbench.planning.schedule import Group
from ggbench.records.store import Store


class ModelMeasurement(Measurement):
    def __init__(self, model: ModelSchedule, listener: Listener, store: Store | None) -> None:
        super().__init__(model.schedule, listener, store)
        self.recording.model, self.recording.estimates = model.facts, model.estimates

    def _rounds(self) -> Iterator[tuple[Group, Sequence[int]]]:
        for _ in range(self._request.method.rounds):
            yield from ((group, group.members) for group in self._schedule.groups)
