"""The kernel for get-rows: a thread for each pack of the result."""

from ggbench.backends.cuda.source import (
    KernelSource,
    load_pack,
    pack_lanes,
    store_pack,
    thread_kernel,
)
from ggbench.ops.tensors import Tensor


def get_rows_kernel(name: str, node: Tensor) -> KernelSource:
    table, length = node.sources[0], node.shape[0]
    lanes, last = pack_lanes([table], length), table.shape[1] - 1
    body = [
        f"const index first = thread * {lanes}, column = first % {length};",
        f"const u32 id = in1[first / {length}];",
        "// Ids are checked before any run. Even so, none can lead outside the table.",
        f"in0 += (index)(id < {last}u ? id : {last}u) * {table.strides[1]};",
        *load_pack("x", table, "in0", "column", lanes),
        *store_pack(node, "out + first", lanes, f"widen_{table.dtype}(x.lanes[lane])"),
    ]
    return thread_kernel(name, node, node.elements // lanes, body)
