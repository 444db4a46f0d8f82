"""Watches a card during one round: its memory while we set up, its condition while we time."""

from ggbench.backends.devices import Device
from ggbench.backends.nvml import Condition, Meter, Sensor, outside_meter
from ggbench.backends.protocol import Program
from ggbench.records.case import CardRound


class CardWatch:
    """Watches a card's memory and condition.

    Make it before the program, so that it sees the card without our context. If that is open
    already, give its size.
    """

    def __init__(self, device: Device, context_bytes: int | None = None) -> None:
        self._context_bytes = context_bytes
        self._sensor = Sensor(device.pci_bus_id)
        self._outside = outside_meter(device, self._sensor)
        self._free_without_context = self._outside.free_bytes() if self._outside else None
        self._conditions: list[Condition] = []

    def take_baseline(self, program: Program) -> None:
        """Note the free memory after a trial run, because libraries load kernels on first use."""
        assert program.card
        self._meter = self._outside or Meter(program.card.source, program.card.free_bytes)
        program.allocate()
        program.zero_ids()
        program.run()
        program.card.flush_cache()
        program.synchronize()
        self._guard_bytes = program.guard_bytes
        program.release()
        self._baseline = self._least_free = self._free_bytes()

    def read_memory(self) -> None:
        """Note the whole card's free memory. Call this only while no other worker sets up."""
        self._least_free = min(self._least_free, self._free_bytes())

    def read_condition(self) -> None:
        self._conditions.append(self._sensor.condition())

    def report(self) -> CardRound:
        def known(name: str) -> list[int]:
            return [value for c in self._conditions if (value := getattr(c, name)) is not None]

        before = self._free_without_context
        growth = None if before is None else max(0, before - self._baseline)
        return CardRound(
            vram_peak_bytes=max(0, self._baseline - self._least_free - self._guard_bytes),
            vram_source=self._meter.source,
            context_bytes=self._context_bytes or growth,
            sm_clock_mhz=min(known("sm_clock_mhz"), default=None),
            memory_clock_mhz=min(known("memory_clock_mhz"), default=None),
            temperature_c=max(known("temperature_c"), default=None),
            throttling=sorted({reason for c in self._conditions for reason in c.throttling}),
            processes=max(known("processes"), default=None),
            l2_flushed=False,
        )

    def _free_bytes(self) -> int:
        if (free_bytes := self._meter.free_bytes()) is None:
            raise RuntimeError(f"{self._meter.source} stopped answering. Check nvidia-smi.")
        return free_bytes
