"""Choices that were found by timing one kind of processor. Other kinds get the defaults."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Preferences:
    stream_level: int = 2  # the cache to fetch into, just ahead of a plain read
    reads_unaided: bool = False  # whether a plain read is quicker without prefetches
    pages_at_once: int = 1  # how many pages to prefetch from in turn
    halves_by_lines: bool = False  # whether to switch between a tensor's halves at every line
    follows_f32_rows: bool = False  # whether it fetches ahead well in four f32 rows of a matrix
    row_ahead_bytes: int = 2048  # how far ahead a row op prefetches
    written_run_bytes: int = 1024  # how much to write in one place when rows are shuffled
    f32_pool_batch: int = 256  # how many results a pool with a stride writes at once
    f16_activation_unrolling: int = 1  # how many of the usual steps to take at once
    # The tiles of a large transpose. It is aligned if its result's rows are whole cache lines.
    aligned_run_bytes: int = 1024  # how much a tile reads of each source row
    unaligned_run_bytes: int = 512
    aligned_tile_columns: int = 128
    tile_ahead_lines: int = 40  # how far ahead a tile prefetches
    fewest_tiled_f32_columns: int = 4  # the elements of shorter rows are fetched one by one
    # Between these multiples of its size, the last-level cache keeps a part of an op's tensors.
    partly_cached: tuple[float, float] = (0, 0)
    has_quick_bf16_dots: bool = False  # Intel's are not known to gain by the instruction
    has_quick_subnormals: bool = False


BY_PROCESSOR = {  # as LLVM names them
    "icelake-server": Preferences(
        pages_at_once=4, written_run_bytes=4096, aligned_run_bytes=512, aligned_tile_columns=64
    ),
    "znver3": Preferences(stream_level=1, reads_unaided=True),
    "znver4": Preferences(
        halves_by_lines=True,
        follows_f32_rows=True,
        row_ahead_bytes=4096,
        f32_pool_batch=32,
        f16_activation_unrolling=2,
        unaligned_run_bytes=2048,
        tile_ahead_lines=160,
        fewest_tiled_f32_columns=18,
        partly_cached=(0.6, 1.4),
        has_quick_bf16_dots=True,
        has_quick_subnormals=True,
    ),
    "znver5": Preferences(stream_level=1, has_quick_bf16_dots=True),
}
