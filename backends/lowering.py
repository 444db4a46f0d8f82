"""How a backend opts in to an op. An op with no entry in its table is unsupported there."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from ggbench.backends.devices import Device
from ggbench.ops.declaration import Op
from ggbench.ops.formula import call, operand
from ggbench.ops.tensors import Tensor
from ggbench.ops.tolerance import Tolerance

Build = TypeVar("Build")
Found = TypeVar("Found")
LOWEST_LOGIT = -3.4e38  # a running maximum starts here, because -inf less -inf is NaN
SHARE_OF_LOGIT = call("decay", operand(0) - operand(1))  # given the largest logit


@dataclass(frozen=True)
class Lowering(Generic[Build]):
    """All that one backend knows of one op. A subclass says what depends on the operands."""

    build: Build  # in whatever form the backend's program takes it
    bound: Tolerance | None = None  # where it rounds differently from the op's definition
    specials: str | None = None  # how it differs from the definition on special values
    scratch_per_element: int = 0  # bytes of temporaries for each of the result's

    def refusal(self, node: Tensor, device: Device) -> str | None:
        return None

    def tolerance(self, node: Tensor, device: Device) -> Tolerance | None:
        return self.bound

    def special_values_differ(self, node: Tensor, device: Device) -> str | None:
        return self.specials

    def scratch_bytes(self, node: Tensor, device: Device) -> int:
        return self.scratch_per_element * node.elements


class ProductLowering(Lowering[Build]):
    """Lowers a product to our own kernels, which cover only those that are bound by memory."""

    MAX_COLUMNS = 8

    def refusal(self, node: Tensor, device: Device) -> str | None:
        if node.shape[1] > self.MAX_COLUMNS:
            return (
                f"our kernels multiply at most {self.MAX_COLUMNS} columns; more are bound by "
                "arithmetic, and are for ggml or another peer"
            )
        return None


class AttentionLowering(Lowering[Build]):
    """Lowers attention to our own kernels, likewise only where it is bound by memory."""

    MAX_QUERIES, MAX_HEADS, MAX_HEAD_SIZE = 8, 4096, 1024

    def refusal(self, node: Tensor, device: Device) -> str | None:
        size, heads, queries, _ = node.shape
        if queries > self.MAX_QUERIES:
            return (
                f"our attention takes at most {self.MAX_QUERIES} queries; more are bound by "
                "arithmetic, and are for ggml or another peer"
            )
        if heads > self.MAX_HEADS or size > self.MAX_HEAD_SIZE:
            return f"our attention takes at most {self.MAX_HEADS:,} heads of {self.MAX_HEAD_SIZE:,}"
        return None


def find(table: Mapping[type[Op], Found], node: Tensor) -> Found | None:
    """The entry for the node's op, or else for its family."""
    return next((table[kind] for kind in type(node.op).__mro__ if kind in table), None)


def lowering_of(table: Mapping[type[Op], Found], node: Tensor) -> Found:
    found = find(table, node)
    assert found is not None, f"{node} is unsupported, and was not refused"
    return found
