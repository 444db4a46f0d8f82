"""Everything that differs between Linux, macOS and Windows."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import platform
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

_HUGE_PAGE_BYTES = 2 << 20
_CPUS = Path("/sys/devices/system/cpu")
_USERS_TUNABLES = os.environ.get("GLIBC_TUNABLES", "")
# An environment in which glibc reuses a call's temporaries. By default it may give their pages back
# after each call, depending on what the process did before. The user's own values win.
KEEP_FREED_MEMORY = (
    ("MALLOC_MMAP_THRESHOLD_", os.environ.get("MALLOC_MMAP_THRESHOLD_", str(32 << 20))),
    ("MALLOC_TRIM_THRESHOLD_", os.environ.get("MALLOC_TRIM_THRESHOLD_", str(128 << 20))),
    # Its cache of small scraps would keep freed blocks from merging, so the heap would only grow.
    ("GLIBC_TUNABLES", f"glibc.malloc.tcache_count=0:{_USERS_TUNABLES}".rstrip(":")),
)


@dataclass(frozen=True)
class CacheLevel:
    level: int
    size_bytes: int  # of one instance
    instances: int  # among the cores that this process may use


def processor_name() -> str:
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string")
    if sys.platform == "linux":
        found = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.M)
        if found:
            return found[1].strip()
    return platform.processor() or platform.machine()


@functools.cache
def has_f16_arithmetic() -> bool:
    """Whether the processor can add f16 vectors without widening them. Most Arm ones can."""
    is_arm = platform.machine().lower() in ("arm64", "aarch64")
    return is_arm or "avx512_fp16" in _read(Path("/proc/cpuinfo")).split()


def physical_cores() -> int:
    """The cores that this process may use, counting a core's hardware threads once."""
    if sys.platform == "linux":
        siblings = [_read(cpu / "topology/thread_siblings_list") or cpu for cpu in _usable_cpus()]
        return len(set(siblings))
    if sys.platform == "darwin" and (fast_cores := _sysctl("hw.perflevel0.physicalcpu")):
        return int(fast_cores)  # a share for an efficiency core would finish last
    return psutil.cpu_count(logical=False) or 1


def logical_cpus() -> int:
    return len(_usable_cpus()) if sys.platform == "linux" else os.cpu_count() or 1


@functools.cache
def caches() -> list[CacheLevel]:
    """The data caches, nearest first. Empty where the system does not tell, as on Windows."""
    if sys.platform == "darwin":
        return _mac_caches()
    levels: dict[int, dict[str, int]] = {}
    for cpu in _usable_cpus():
        for index in cpu.glob("cache/index*"):
            if _read(index / "type") != "Instruction" and (size := _read(index / "size")):
                instances = levels.setdefault(int(_read(index / "level")), {})
                instances[_read(index / "shared_cpu_list")] = int(size.rstrip("K")) << 10
    return [
        CacheLevel(level, max(sizes.values()), len(sizes))
        for level, sizes in sorted(levels.items())
    ]


def last_level_bytes(threads: int) -> int | None:
    """How much cache that many threads can reach."""
    return next((c.size_bytes * min(threads, c.instances) for c in reversed(caches())), None)


def huge_page_mode() -> str | None:
    chosen = re.search(r"\[(\w+)]", _read(Path("/sys/kernel/mm/transparent_hugepage/enabled")))
    return chosen[1] if chosen else None


def reserve_pages(size_bytes: int) -> memoryview:
    """Map untouched private memory, in huge pages where the system gives them on request."""
    if sys.platform == "win32":
        return memoryview(mmap.mmap(-1, size_bytes))
    pages = mmap.mmap(-1, size_bytes + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    start = -address % _HUGE_PAGE_BYTES
    advise_huge_pages(address + start, size_bytes)
    return memoryview(pages)[start : start + size_bytes]


def advise_huge_pages(address: int, size_bytes: int) -> None:
    """Ask for huge pages, but only whole ones: rounding up would show in the measured peak."""
    start = address + -address % _HUGE_PAGE_BYTES
    whole = (address + size_bytes - start) // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES
    if sys.platform == "linux" and whole > 0:
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(whole), mmap.MADV_HUGEPAGE
        )


def library_pattern(name: str) -> str:
    """A glob for a shared library's file, with or without a version in its name."""
    patterns = {"win32": f"*{name}.dll", "darwin": f"lib{name}.*dylib"}
    return patterns.get(sys.platform, f"lib{name}.so*")


def search_path_preferring(library: Path) -> dict[str, str]:
    """Give the environment changes that make the loader prefer `library` to its namesakes.

    Each search folder that holds a namesake is replaced by the library's own.
    """
    variable = "DYLD_LIBRARY_PATH" if sys.platform == "darwin" else "LD_LIBRARY_PATH"
    if variable not in os.environ:
        return {}
    pattern = f"{library.name.partition('.')[0]}*"
    folders = os.environ[variable].split(os.pathsep)
    mended = (str(library.parent) if any(Path(f).glob(pattern)) else f for f in folders)
    return {variable: os.pathsep.join(mended)}


def load_library(path: Path) -> ctypes.CDLL:
    if sys.platform == "win32":  # Python does not search PATH for the DLLs that this one needs
        for folder in _cuda_folders():
            os.add_dll_directory(folder)
    return ctypes.CDLL(str(path))


def cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def mapped_files() -> list[Path]:
    """The files in this process's memory. macOS does not tell."""
    if sys.platform == "darwin":
        return []
    if sys.platform == "linux":  # psutil also counts the pages, which costs each round 10 ms
        names = re.findall(rb" (/.*)", Path("/proc/self/maps").read_bytes())
        return sorted(Path(os.fsdecode(name)) for name in {*names})
    return sorted(Path(region.path) for region in psutil.Process().memory_maps())


def give_back_freed_memory() -> None:
    """Freed memory that glibc keeps would count in a peak, or hide what is allocated next."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class ResidentPeak:
    """The growth of this process's resident peak from the moment of construction."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._stopped = threading.Event()
        give_back_freed_memory()
        self.source = "VmHWM" if self._reset_high_water_mark() else "sampled RSS"
        self._baseline = self._sampled_peak = self._process.memory_info().rss
        if self.source == "VmHWM":
            self._baseline, self._code_bytes = _status_bytes("VmHWM"), _status_bytes("RssFile")
        else:
            threading.Thread(target=self._sample, daemon=True).start()

    def forget(self) -> None:
        """Reset the peak to the baseline, to forget memory that has been given back."""
        give_back_freed_memory()
        self._reset_high_water_mark()
        self._sampled_peak = self._baseline

    def stop(self) -> int:
        self._stopped.set()
        if self.source == "VmHWM":
            # A forked worker maps in a library's pages as it first runs them.
            code_bytes = _status_bytes("RssFile") - self._code_bytes
            return max(0, _status_bytes("VmHWM") - self._baseline - max(0, code_bytes))
        return max(self._sampled_peak, self._process.memory_info().rss) - self._baseline

    def _sample(self) -> None:
        while not self._stopped.wait(0.01):
            self._sampled_peak = max(self._sampled_peak, self._process.memory_info().rss)

    @staticmethod
    def _reset_high_water_mark() -> bool:
        # ru_maxrss would not do: it starts from the parent's peak.
        try:
            Path("/proc/self/clear_refs").write_text("5")
        except OSError:
            return False
        return True


def _status_bytes(field: str) -> int:
    found = re.search(rf"^{field}:\s*(\d+)", Path("/proc/self/status").read_text(), re.M)
    return int(found[1]) << 10 if found else 0


def threads_are_running() -> bool:
    """Whether another thread of this process is running, after a moment to let them stop."""
    if sys.platform == "linux":
        time.sleep(2e-4)
        others = (
            t for t in Path("/proc/self/task").iterdir() if int(t.name) != threading.get_native_id()
        )
        with contextlib.suppress(OSError):  # one has just ended
            return any((task / "stat").read_text().rpartition(") ")[2][0] == "R" for task in others)
        return True
    window_s, before = 1.25 / 64, time.process_time()  # that clock moves by scheduler ticks
    time.sleep(window_s)
    return time.process_time() - before > 0.1 * window_s


def cpu_clock() -> Callable[[], float]:
    """Seconds of CPU time that this process's present threads have used."""
    if sys.platform != "linux":
        return time.process_time
    # The process's own clock lags by a tick for each running thread, but a thread's is exact.
    thread_clocks = [~int(task.name) << 3 | 6 for task in Path("/proc/self/task").iterdir()]

    def read() -> float:
        try:
            return sum(map(time.clock_gettime, thread_clocks))
        except OSError:  # one has ended
            return math.nan

    return read


def affinity(of_parent: bool = False) -> list[int] | None:
    """The CPUs that this thread, or the parent process, may run on. Only Linux tells."""
    if sys.platform != "linux" or (of_parent and not os.getppid()):
        return None
    return sorted(os.sched_getaffinity(os.getppid() if of_parent else 0))


class Suspensions:
    """Counts how often this process was stopped and continued, as by Ctrl-Z and `fg`."""

    count = 0

    @classmethod
    def watch(cls) -> None:
        def note(*_: object) -> None:
            cls.count += 1

        if sys.platform != "win32":
            signal.signal(signal.SIGCONT, note)
            signal.siginterrupt(signal.SIGCONT, False)


def die_with_parent() -> None:
    """End this process when its parent ends, even in the middle of a native call."""
    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
        return

    def watch() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(os.getppid()).wait()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _mac_caches() -> list[CacheLevel]:
    """Read the caches on macOS. On Apple silicon the plain names describe the efficiency cores."""
    group = "hw.perflevel0" if _sysctl("hw.perflevel0.l2cachesize") else "hw"
    cores, found = physical_cores(), []
    for level, name in enumerate(("l1d", "l2", "l3"), 1):
        sharers = 1 if level == 1 else int(_sysctl(f"{group}.cpusper{name}") or cores)
        if size_bytes := int(_sysctl(f"{group}.{name}cachesize") or 0):
            found.append(CacheLevel(level, size_bytes, -(-cores // sharers)))
    return found


def _cuda_folders() -> list[Path]:
    toolkit = os.environ.get("CUDA_PATH")
    folders = [Path(toolkit, "bin"), Path(toolkit, "bin/x64")] if toolkit else []
    folders += [path for path in map(Path, os.get_exec_path()) if any(path.glob("cudart64*.dll"))]
    return [folder.absolute() for folder in folders if folder.is_dir()]


def _usable_cpus() -> list[Path]:
    if sys.platform != "linux":
        return []
    return [_CPUS / f"cpu{number}" for number in sorted(os.sched_getaffinity(0))]


def _read(path: Path) -> str:
    return path.read_text().strip() if path.exists() else ""


def _sysctl(name: str) -> str:
    return subprocess.run(["sysctl", "-n", name], capture_output=True, text=True).stdout.strip()
