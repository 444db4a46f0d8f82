"""The backends and their devices as a report."""

from dataclasses import dataclass

from ggbench.backends.devices import Device
from ggbench.records.run import Environment
from ggbench.reports import machine
from ggbench.reports.formats import Cell, Sheet
from ggbench.reports.layout import MISSING, Block, Column, Statements, Table
from ggbench.units import format_mib

_DEVICE_COLUMNS = ("name", "total_bytes", "free_bytes")


@dataclass(frozen=True)
class BackendRow:
    backend: str  # with the build's name, for a named one
    reason: str | None  # why it is unavailable
    versions: dict[str, str]
    devices: list[Device]


@dataclass(frozen=True)
class DevicesReport:
    environment: Environment
    backends: list[BackendRow]

    def blocks(self, for_sharing: bool) -> list[Block]:
        columns = [Column("backend"), Column("device"), Column("name")]
        columns += [Column(name, "MiB", numeric=True) for name in ("memory", "free")]
        rows = [
            [row.backend, device.id, device.name, _mib(device.total_bytes), _mib(device.free_bytes)]
            for row in self.backends
            for device in row.devices
        ]
        notes = [
            f"{row.backend} is unavailable: {row.reason}"
            if row.reason
            else f"{row.backend}: {machine.versions_text(row.versions)}."
            for row in self.backends
        ]
        about = Statements([machine.machine_sentence(self.environment)])
        return [Table(columns, rows), Statements(notes), about]

    def document(self) -> object:
        return self

    def sheet(self) -> Sheet:
        no_device: list[Device | None] = [None]
        rows: list[dict[str, Cell]] = [
            {"backend": row.backend, "reason": row.reason, "device": getattr(device, "id", None)}
            | {column: getattr(device, column, None) for column in _DEVICE_COLUMNS}
            for row in self.backends
            for device in row.devices or no_device
        ]
        return Sheet(["backend", "device", *_DEVICE_COLUMNS, "reason"], rows)


def _mib(size_bytes: int | None) -> str:
    return MISSING if size_bytes is None else format_mib(size_bytes)
