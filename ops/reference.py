"""The right values of any chosen elements of a graph, in memory bounded by how many are chosen."""

from collections.abc import Mapping

from ggbench.ops.bounds import Expected
from ggbench.ops.dtypes import Array
from ggbench.ops.tensors import Shape, Tensor
from ggbench.ops.tolerance import Tolerance


class Reference:
    """Evaluates a graph with NumPy. Make one per batch of indexes: it keeps what it computed."""

    def __init__(
        self, blocks: Mapping[Tensor, Array], tolerances: Mapping[Tensor, Tolerance] | None = None
    ) -> None:
        """Each input is its flat block, repeated. `tolerances` replace some nodes' own."""
        self._blocks, self.tolerances = blocks, tolerances or {}
        self._known: dict[tuple[Tensor, int], tuple[Array, Expected]] = {}
        self._offsets: dict[tuple[Shape, Shape, Shape, int], tuple[Array, Array]] = {}

    def apart(self) -> "Reference":
        """For a batch that is not worth keeping."""
        return Reference(self._blocks, self.tolerances)

    def at(self, tensor: Tensor, indexes: Array) -> Expected:
        """`tensor` at flat `indexes`, counted through its own shape."""
        return self.tiled(tensor, indexes, tensor.shape)

    def tiled(self, tensor: Tensor, indexes: Array, within: Shape) -> Expected:
        """`tensor`, tiled to the shape `within`, at flat `indexes` of that shape."""
        # Arrays are known by identity, and stored so that no other can take their id.
        key = (tensor.shape, tensor.strides, within, id(indexes))
        if key not in self._offsets:
            self._offsets[key] = indexes, tensor.offsets(indexes, within)
        return self.stored(tensor.storage, self._offsets[key][1])

    def stored(self, storage: Tensor, offsets: Array) -> Expected:
        """What the memory of `storage` holds at `offsets`."""
        key = (storage, id(offsets))
        if key not in self._known:
            if storage.op:
                expected = storage.op.reference(storage, offsets, self)
            else:
                block = self._blocks[storage]
                values = block.take(offsets - offsets // len(block) * len(block))
                expected = Expected(values, copied=True)
            self._known[key] = offsets, expected
        return self._known[key][1]
