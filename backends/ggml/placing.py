"""Puts ggml's tensors into buffers of our own making, with guard bytes between them."""

from collections.abc import Mapping, Sequence

from ggbench.backends import system
from ggbench.backends.ggml.library import Library
from ggbench.ops.planner import ALIGNMENT, GUARD_BYTES, guard_of
from ggbench.ops.tensors import Tensor

USAGE_ANY, USAGE_WEIGHTS = 0, 1


class GuardedBuffers:
    """A device may limit a buffer's size, so tensors of one usage can need several."""

    def __init__(
        self,
        library: Library,
        context: int,
        kind: int,
        padding_bytes: int,
        borrowed: Sequence[tuple[int, int]] = (),
    ) -> None:
        """`kind` is the buffers' type. In each, the guards grow until they add `padding_bytes`.

        `borrowed` has the `extents` of another's buffers, to use instead of new memory.
        """
        self._borrowed = borrowed
        self.extents: list[tuple[int, int]] = []  # each buffer's address and bytes
        self._library, self._context, self._kind = library, context, kind
        self._padding_bytes = padding_bytes
        self._buffers: dict[int, int] = {}  # by each of ggml's tensors that lies in one
        self.guards: dict[Tensor, Tensor] = {}  # each with the tensor that it lies beside
        self.made: dict[Tensor, int] = {}  # ggml's tensor for each guard
        self.guard_bytes = 0

    def place(self, tensors: Mapping[Tensor, int], usage: int) -> None:
        """Put the tensors in buffers. `tensors` holds ggml's tensor for each of ours."""
        library = self._library
        room = library.backend_buft_get_max_size(self._kind) - self._padding_bytes - GUARD_BYTES
        together: dict[Tensor, int] = {}
        taken = 0
        for tensor, made in tensors.items():
            needed = self._size(made) + ALIGNMENT + GUARD_BYTES
            if together and taken + needed > room:
                self._fill_buffer(together, usage)
                together, taken = {}, 0
            together[tensor] = made
            taken += needed
        if together:
            self._fill_buffer(together, usage)

    def place_over(self, result: int, donor: int) -> None:
        """Put the result in the donor's memory, for an op that runs in place."""
        library = self._library
        library.backend_tensor_alloc(self._buffers[donor], result, library.get_data(donor))

    def close(self) -> None:
        for buffer in set(self._buffers.values()):
            self._library.backend_buffer_free(buffer)

    def _size(self, made: int) -> int:
        """A tensor's bytes, with the padding that a card's kernels read past a quantised one."""
        return int(self._library.backend_buft_get_alloc_size(self._kind, made))

    def _fill_buffer(self, tensors: Mapping[Tensor, int], usage: int) -> None:
        library = self._library
        offsets = {self._guard(GUARD_BYTES, next(iter(tensors))): 0}
        end = GUARD_BYTES
        for tensor, made in tensors.items():
            offsets[made] = end
            start = end + self._size(made)
            start += start % 2  # some blocks have an odd size
            end = start + -start % ALIGNMENT + GUARD_BYTES
            offsets[self._guard(end - start, tensor)] = start
        guard_bytes = GUARD_BYTES * (len(tensors) + 1)
        padding_bytes = max(0, self._padding_bytes - guard_bytes)
        self.guard_bytes += guard_bytes + padding_bytes
        address, size_bytes = next(iter(self._borrowed[len(self.extents) :]), (0, 0))
        if size_bytes == end:
            buffer = library.backend_cpu_buffer_from_ptr(address, end)
        elif not (buffer := library.backend_buft_alloc_buffer(self._kind, end + padding_bytes)):
            raise MemoryError("ggml could not allocate its buffer")
        self._buffers |= dict.fromkeys(offsets, buffer)
        library.backend_buffer_set_usage(buffer, usage)
        base = library.backend_buffer_get_base(buffer)
        self.extents.append((base, end))
        if library.backend_buft_is_host(self._kind):  # the same pages as ours
            system.advise_huge_pages(base, end)
        for made, offset in offsets.items():
            library.backend_tensor_alloc(buffer, made, base + offset)

    def _guard(self, size_bytes: int, neighbour: Tensor) -> int:
        guard = guard_of(size_bytes)
        code = self._library.type_code(guard.dtype)
        self.guards[guard] = neighbour
        self.made[guard] = self._library.new_tensor_4d(self._context, code, *guard.shape)
        return self.made[guard]
