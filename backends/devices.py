"""The processor and the cards, as any backend lists them."""

from collections.abc import Sequence
from dataclasses import dataclass

_LARGEST_CARD_CACHE_BYTES = 256 << 20


@dataclass(frozen=True)
class Device:
    id: str  # what --device takes
    name: str
    is_card: bool = False
    total_bytes: int | None = None
    free_bytes: int | None = None
    cache_bytes: int | None = None  # a card's L2
    multiprocessors: int | None = None
    capability: int | None = None  # of a CUDA card's compiler target, such as 86
    pci_bus_id: str | None = None
    busy: bool = False  # whether another process is computing on it
    nominal_bandwidth_gbs: float | None = None
    shares_host_memory: bool = False  # an integrated card
    exclusive: bool = False  # only one process at a time may have a context

    @property
    def is_cuda(self) -> bool:
        return self.id.startswith("cuda:")

    @property
    def cache_bytes_at_most(self) -> int:
        return self.cache_bytes or _LARGEST_CARD_CACHE_BYTES

    @property
    def ordinal(self) -> int:
        return int(self.id.removeprefix("cuda:"))

    @property
    def identity(self) -> str:
        """A key that is equal for one piece of hardware, whichever backend lists it."""
        return self.pci_bus_id.lower()[-10:] if self.pci_bus_id else self.id

    def is_same(self, other: "Device") -> bool:
        return self.identity == other.identity


def best_device(devices: Sequence[Device]) -> Device:
    """The first idle card; failing that any card, and then the processor."""
    return min(devices, key=lambda device: (not device.is_card, device.busy))


def find_device(devices: Sequence[Device], spelling: str) -> Device | None:
    """Find a device by id, in any case. `0` is `cuda:0`, and `cuda` or `gpu` is the best card."""
    wanted, cards = str(spelling).strip().lower(), [device for device in devices if device.is_card]
    if wanted in ("cuda", "gpu") and cards:
        return best_device(cards)
    spellings = wanted, f"cuda:{wanted}", wanted.replace("cuda", "cuda:")  # ggml says CUDA0
    return next((device for device in devices if device.id.lower() in spellings), None)
