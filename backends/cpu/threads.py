"""A pool of native threads that wakes in well under a microsecond.

Python starts the threads, which then stay in the generated code below. They spin briefly
between tasks and otherwise sleep on CPython's own locks, which exist on every system and need no
GIL. Each thread owns one share of a task, and takes chunks of the others' when its own is done.
"""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, fields
from enum import IntEnum

import numpy as np
from llvmlite import ir

from ggbench.backends.cpu.code import I32, I64, VOID, Code, Index, Value, raw
from ggbench.backends.cpu.kernel import Units
from ggbench.backends.cpu.target import MachineCode, Target
from ggbench.backends.host import reserve

_CHUNK_BYTES = 4 << 20  # small enough to even out slow cores, large enough to cost nothing
_SPINS = 20_000  # some hundreds of microseconds
_SPINS_PER_YIELD = 256
_EMPTY, _POSTED, _SLEEPING = range(3)
_STOP = 0  # in place of a task's address


@dataclass(frozen=True)
class Task:
    """One kernel over its units. The native code reads these fields as 64-bit words."""

    kernel: int  # address of void(buffer, begin, end)
    buffer: int
    units: int
    threads: int
    share: int
    chunk: int

    @classmethod
    def split(cls, kernel: int, buffer: int, work: Units, size_bytes: int, threads: int) -> "Task":
        granules = -(-work.count // work.granule)
        share = -(-granules // threads)
        chunk = min(share, max(1, granules * _CHUNK_BYTES // size_bytes))
        used = -(-granules // share)
        return cls(kernel, buffer, work.count, used, share * work.granule, chunk * work.granule)


class _Seat(IntEnum):
    """Word offsets in a thread's record. Words that different threads write lie lines apart."""

    START = 0  # a signal: a state, then its lock
    TASK = 2
    DONE = 16  # a signal
    CURSOR = 32  # the next unit of this thread's share
    WORDS = 48


class ThreadPool:
    """A pool of threads that run kernels. The caller is thread 0."""

    def __init__(self, threads: int) -> None:
        self._library = _library()
        self._seats = reserve(threads * _Seat.WORDS * 8).view(np.uint64).reshape(threads, -1)
        self._locks = [_python_function("PyThread_allocate_lock")() for _ in range(2 * threads)]
        for lock in self._locks:
            _python_function("PyThread_acquire_lock", 2)(lock, 1)
        self._seats[:, [_Seat.START + 1, _Seat.DONE + 1]] = np.reshape(self._locks, (threads, 2))
        self._threads = [
            threading.Thread(target=self._native("serve"), args=(self._address, i), daemon=True)
            for i in range(1, threads)
        ]
        for thread in self._threads:
            thread.start()

    def runner(self, tasks: Sequence[Task]) -> Callable[[], None]:
        """A call that runs `tasks` in order, with no Python in between."""
        words = [self._address, len(tasks), *(word for task in tasks for word in astuple(task))]
        schedule = ctypes.byref((ctypes.c_uint64 * len(words))(*words))
        # The call's own cost shows on small tensors: so convert no argument, and keep the GIL
        # for work too short to need a second thread.
        brief = all(task.threads == 1 and task.chunk == task.share for task in tasks)
        run = (ctypes.PYFUNCTYPE if brief else ctypes.CFUNCTYPE)(None)(self._library.address("run"))
        run.argtypes = None  # type: ignore[assignment]
        return functools.partial(run, schedule)

    def close(self) -> None:
        for seat, thread in enumerate(self._threads, 1):
            self._native("dismiss")(self._address, seat)
            thread.join()
        for lock in self._locks:
            _python_function("PyThread_release_lock", 1)(lock)
            _python_function("PyThread_free_lock", 1)(lock)
        self._threads, self._locks = [], []

    @property
    def _address(self) -> int:
        return int(self._seats.ctypes.data)

    def _native(self, name: str) -> Callable[[int, int], None]:
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(self._library.address(name))


def _python_address(name: str) -> int:
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _python_function(name: str, arguments: int = 0) -> Callable[..., int]:
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * arguments)(_python_address(name))


@functools.cache
def _library() -> MachineCode:
    return Target.host().compile(pool_module(Target.host()))


def pool_module(target: Target) -> ir.Module:
    module = ir.Module("pool")
    _PoolCode(module, "serve", 2, target).serve()
    _PoolCode(module, "dismiss", 2, target).dismiss()
    _PoolCode(module, "run", 1, target).run()
    return module


class _PoolCode(Code):
    """The pool's functions. Every argument and address is a 64-bit integer."""

    def __init__(self, module: ir.Module, name: str, arguments: int, target: Target) -> None:
        super().__init__(module, name, [I64] * arguments)
        self._target = target
        self._arguments = [self.index(argument) for argument in self.function.args]

    def serve(self) -> None:
        seats, me = self._arguments
        with self.forever() as leave:
            self._wait(self._field(seats, me, _Seat.START))
            task = self._load(self._field(seats, me, _Seat.TASK))
            leave.when(task.equals(_STOP))
            self._work(seats, task, me)
            self._post(self._field(seats, me, _Seat.DONE))
        self.finish()

    def dismiss(self) -> None:
        seats, thread = self._arguments
        self._start(seats, thread, self.index(_STOP))
        self.finish()

    def run(self) -> None:
        (schedule,) = self._arguments
        seats = self._load(schedule)
        with self.count(0, self._load(schedule + 8)) as number:
            address = schedule + 16 + number * (8 * len(fields(Task)))
            task = self._task(address)
            with self.when(task["chunk"] < task["share"]), self.count(0, task["threads"]) as thread:
                self._store(self._field(seats, thread, _Seat.CURSOR), thread * task["share"])
            with self.count(1, task["threads"]) as thread:
                self._start(seats, thread, address)
            self._work(seats, address, self.index(0))
            with self.count(1, task["threads"]) as thread:
                self._wait(self._field(seats, thread, _Seat.DONE))
        self.finish()

    def _start(self, seats: Index, thread: Index, task: Index) -> None:
        self._store(self._field(seats, thread, _Seat.TASK), task)
        self._post(self._field(seats, thread, _Seat.START))

    def _work(self, seats: Index, address: Index, me: Index) -> None:
        task = self._task(address)

        def compute(begin: Index, owner: Index) -> None:
            end = (begin + task["chunk"]).at_most(share_end(owner))
            self.call_address(task["kernel"], VOID, raw(task["buffer"]), raw(begin), raw(end))

        def share_end(owner: Index) -> Index:
            return ((owner + 1) * task["share"]).at_most(task["units"])

        with self.builder.if_else(task["chunk"] < task["share"]) as (in_chunks, at_once):
            with at_once:
                compute(me * task["share"], me)
            with in_chunks, self.count(0, task["threads"]) as turn, self.forever() as leave:
                owner = (me + turn) % task["threads"]
                begin = self._atomic("add", self._field(seats, owner, _Seat.CURSOR), task["chunk"])
                leave.unless(begin < share_end(owner))
                compute(begin, owner)

    def _post(self, signal: Index) -> None:
        with self.when(self._atomic("xchg", signal, _POSTED).equals(_SLEEPING)):
            release = self.index(_python_address("PyThread_release_lock"))
            self.call_address(release, VOID, raw(self._load(signal + 8)))

    def _wait(self, signal: Index) -> None:
        pointer, spins = self._pointer(signal), self.variable(0)
        with self.forever() as leave:
            state = self.index(self.builder.load_atomic(pointer, "acquire", 8, typ=I64))
            leave.when(state.equals(_POSTED))
            spins.set(spins.get() + 1)
            with self.when(spins.get().equals(_SPINS)):
                swap = self.builder.cmpxchg(pointer, I64(_EMPTY), I64(_SLEEPING), "seq_cst")
                with self.when(self.builder.extract_value(swap, 1)):
                    acquire = self.index(_python_address("PyThread_acquire_lock"))
                    self.call_address(acquire, I32, raw(self._load(signal + 8)), I32(1))
            # The awaited thread may have been woken on this very core.
            with self.when((spins.get() % _SPINS_PER_YIELD).equals(0)):
                self.call_address(self.index(_yield_address()), I32)
            self._pause()
        self.builder.store_atomic(I64(_EMPTY), pointer, "monotonic", 8)

    def _pause(self) -> None:
        if self._target.is_x86:
            self.intrinsic("llvm.x86.sse2.pause", VOID)
        elif self._target.is_arm:
            self.intrinsic("llvm.aarch64.isb", VOID, I32(15))

    def _task(self, address: Index) -> dict[str, Index]:
        return {field.name: self._load(address + 8 * i) for i, field in enumerate(fields(Task))}

    def _field(self, seats: Index, thread: Index, word: _Seat) -> Index:
        return seats + (thread * int(_Seat.WORDS) + int(word)) * 8

    def _pointer(self, address: Index) -> Value:
        return self.builder.inttoptr(address.value, I64.as_pointer())

    def _load(self, address: Index) -> Index:
        return self.index(self.builder.load(self._pointer(address), typ=I64))

    def _store(self, address: Index, value: Index) -> None:
        self.builder.store(value.value, self._pointer(address))

    def _atomic(self, operation: str, address: Index, value: Index | int) -> Index:
        pointer = self._pointer(address)
        return self.index(self.builder.atomic_rmw(operation, pointer, raw(value), "seq_cst"))
