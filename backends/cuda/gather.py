"""The kernel for get-rows: a thread for each pack of the result."""

from ggbench.backends.cuda.quantising import decoding_kernel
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
    last = table.shape[1] - 1
    to_row = [
        "// Ids are checked before any run. Even so, none can lead outside the table.",
        f"in0 += (index)(in1[row] < {last}u ? in1[row] : {last}u) * {table.steps[1]};",
    ]
    if table.dtype.is_quantised:
        return decoding_kernel(name, node, to_row)
    lanes = pack_lanes([table], length)
    body = [
        f"const index first = thread * {lanes}, row = first / {length}, column = first % {length};",
        *to_row,
        *load_pack("x", table, "in0", "column", lanes),
        *store_pack(node, "out + first", lanes, f"widen_{table.dtype}(x.lanes[lane])"),
    ]
    return thread_kernel(name, node, node.elements // lanes, body)
