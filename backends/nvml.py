"""What NVML knows of a card. It answers for the whole card, and needs no CUDA context."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import pynvml

from ggbench.backends import limits
from ggbench.backends.devices import Device

Answer = TypeVar("Answer")

_BUSY_PERCENT = 10
_SLOWDOWNS = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "thermal",
    0x40: "thermal",
    0x80: "power brake",
}


@dataclass(frozen=True)
class Condition:
    sm_clock_mhz: int | None
    memory_clock_mhz: int | None
    temperature_c: int | None
    throttling: list[str]
    processes: int | None  # with a compute context, ours included; None where that says nothing


class Sensor:
    """Reads a card's state. Each reading is None where NVML is missing or cannot answer."""

    def __init__(self, pci_bus_id: str | None) -> None:
        # By PCI id, because NVML's indexes ignore CUDA_VISIBLE_DEVICES and CUDA's own order.
        self._handle = None
        if pci_bus_id and driver_version():
            self._handle = _ask(pynvml.nvmlDeviceGetHandleByPciBusId, pci_bus_id)

    def free_bytes(self) -> int | None:
        memory = self._ask_unless_sliced(pynvml.nvmlDeviceGetMemoryInfo)
        return None if memory is None else int(memory.free)

    def condition(self) -> Condition:
        reasons = self._ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons)
        if reasons is None:  # the call's name in older drivers
            reasons = self._ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons) or 0
        return Condition(
            self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_MEM),
            self._ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
            sorted({name for bit, name in _SLOWDOWNS.items() if reasons & bit}),
            self._processes(),
        )

    def is_busy(self) -> bool:
        use = self._ask_unless_sliced(pynvml.nvmlDeviceGetUtilizationRates)
        return bool(self._processes()) or (use is not None and use.gpu > _BUSY_PERCENT)

    def is_exclusive(self) -> bool:
        mode = self._ask_unless_sliced(pynvml.nvmlDeviceGetComputeMode)
        return bool(mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)

    def nominal_bandwidth_gbs(self) -> float | None:
        clock_mhz = self._ask(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_MEM)
        bus_bits = self._ask_unless_sliced(pynvml.nvmlDeviceGetMemoryBusWidth)
        # Two transfers per clock.
        return 2 * clock_mhz * bus_bits / 8e3 if clock_mhz and bus_bits else None

    def _processes(self) -> int | None:
        # Windows's display driver lists every desktop program, and under WSL2 none of Windows's.
        if self._ask(pynvml.nvmlDeviceGetCurrentDriverModel) == pynvml.NVML_DRIVER_WDDM:
            return None
        processes = self._ask_unless_sliced(pynvml.nvmlDeviceGetComputeRunningProcesses)
        return None if processes is None else len(processes)

    def _ask_unless_sliced(self, query: Callable[..., Any]) -> Any:
        """Ask NVML, except under MIG, where it would answer for the whole card, not our slice."""
        mig_mode = self._ask(pynvml.nvmlDeviceGetMigMode)
        return None if mig_mode and mig_mode[0] else self._ask(query)

    def _ask(self, query: Callable[..., Any], *arguments: object) -> Any:
        return None if self._handle is None else _ask(query, self._handle, *arguments)


def card_device(
    device_id: str,
    name: str,
    *,
    pci_bus_id: str | None,
    total_bytes: int,
    cache_bytes: int | None,
    integrated: bool,
    own_free_bytes: Callable[[], int | None],
) -> Device:
    """Describe a card. `own_free_bytes` is the last resort, because it makes a context."""
    sensor = Sensor(pci_bus_id)
    device = Device(
        id=device_id,
        name=name,
        is_card=True,
        total_bytes=total_bytes,
        cache_bytes=cache_bytes,
        pci_bus_id=pci_bus_id,
        busy=sensor.is_busy(),
        nominal_bandwidth_gbs=sensor.nominal_bandwidth_gbs(),
        shares_host_memory=integrated,
    )
    meter = outside_meter(device, sensor)
    return replace(
        device,
        free_bytes=meter.free_bytes() if meter else own_free_bytes(),
        exclusive=device.is_cuda and sensor.is_exclusive(),
    )


@dataclass(frozen=True)
class Meter:
    source: str
    free_bytes: Callable[[], int | None]


def outside_meter(device: Device, sensor: Sensor) -> Meter | None:
    """A card's free memory, where something knows it better than the library that drives it."""
    if device.shares_host_memory and device.is_cuda:  # CUDA counts the page cache as used
        return Meter("the host's available memory", lambda: limits.host_memory().available_bytes)
    return None if sensor.free_bytes() is None else Meter("NVML", sensor.free_bytes)


@functools.cache
def driver_version() -> str | None:
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    return None


def card_count() -> int:
    return (_ask(pynvml.nvmlDeviceGetCount) or 0) if driver_version() else 0


def _ask(query: Callable[..., Answer], *arguments: object) -> Answer | None:
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None
