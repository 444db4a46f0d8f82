"""Source that reads the levels and scales of a quantised block, at any place in it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from ggbench.backends.blocks import FORMATS, RUN, Bits, Field, WeightRun
from ggbench.backends.cuda.source import indented, unrolled
from ggbench.ops.tensors import Tensor

_NO_BITS = Bits(0, 0, 0)


def decoded_pack(tensor: Tensor, row: str, lanes: int) -> tuple[list[str], str]:
    """Give statements, and an expression for the level at `column + lane` of a row, less its zero.

    The statements define `scale`, and `minimum` if the type has one. `lanes` is 4, 8 or 16.
    """
    dtype, layout = tensor.dtype, FORMATS[tensor.dtype]
    run = ChosenRun(tensor, layout.runs, "run")
    lines = [
        f"const index offset = column / {dtype.block_elements} * {dtype.block_bytes};",
        f"const u8* block = {row} + offset;",
        f"const int run = column % {dtype.block_elements} / {RUN};",
        f"const float scale = {run.scale};",
        *([f"const float minimum = {run.minimum};"] if layout.minimum_byte is not None else []),
        *run.load_levels("levels", f"column % {RUN}", lanes),
    ]
    if layout.level_bits == 8:  # a whole byte is signed
        return lines, "byte_less(levels[lane / 4] ^ 0x80808080, lane % 4, 128)"
    return lines, f"byte_less(levels[lane / 4], lane % 4, {layout.zero})"


@dataclass(frozen=True)
class ChosenRun:
    """The one of `runs` that the variable `choice` names.

    It lies in the block at the pointer `block`, which is `offset` bytes into its row.
    """

    tensor: Tensor
    runs: Sequence[WeightRun]
    choice: str

    @property
    def scale(self) -> str:
        byte = FORMATS[self.tensor.dtype].scale_byte
        return self._factor(byte, [run.scale for run in self.runs])

    @property
    def minimum(self) -> str:
        byte = FORMATS[self.tensor.dtype].minimum_byte
        return self._factor(byte or 0, [run.minimum for run in self.runs])

    def load_levels(self, words: str, within: str, count: int) -> list[str]:
        """Define the array `words`, with a byte for each of `count` levels from `within` on."""
        lines, terms = [], []
        for n, part in enumerate(zip(*(run.level for run in self.runs), strict=True)):
            byte = f"{self._chosen(part, lambda bits: bits.byte)} + {within}"
            lines += self._load_words(f"part{n}", byte, count // 4)
            shift, mask = self._chosen(part, lambda bits: bits.shift), part[0].mask * 0x01010101
            terms.append(f"(part{n}.lanes[n] >> {shift} & {mask:#x}) << {part[0].place}")
        lines += unrolled("n", count // 4, [f"{words}[n] = {' | '.join(terms)};"])
        return [f"u32 {words}[{count // 4}];", "{", *indented(lines), "}"]

    def _load_words(self, pack: str, byte: str, count: int) -> list[str]:
        declaration = f"Pack<u32, {count}> {pack}"
        if self.tensor.dtype.block_bytes % 16 == 0:
            return [f"{declaration};", f"{pack}.load((const u32*)(block + {byte}));"]
        # Where all rows start on a word, the skew is the same in each and is computed once.
        rows_are_aligned = all(step % 4 == 0 for step in self.tensor.steps[1:])
        skew = f"({'offset' if rows_are_aligned else '(u64)block'} + {byte}) & 2"
        return [f"const {declaration} = skewed_words<{count}>(block + {byte}, {skew});"]

    def _factor(self, byte: int, fields: Sequence[Field]) -> str:
        factor, terms = f"widen_f16(*(const u16*)(block + {byte}))", []
        for part in zip_longest(*fields, fillvalue=_NO_BITS):
            value = f"block[{self._chosen(part, lambda bits: bits.byte)}]"
            if part[0].width == 8:
                return f"{factor} * (signed char){value}"
            shift = self._chosen(part, lambda bits: bits.shift)
            mask = self._chosen(part, lambda bits: bits.mask)
            terms.append(f"({value} >> {shift} & {mask}) << {part[-1].place}")
        return f"{factor} * ({' | '.join(terms)})" if terms else factor

    def _chosen(self, part: Sequence[Bits], what: Callable[[Bits], int]) -> str:
        """Write an expression for the chosen run's value.

        The values are packed into constants, eight to each, which is cheaper than a load.
        """
        least, choice = min(map(what, part)), self.choice
        if not any(excess := bytes(what(bits) - least for bits in part)):
            return str(least)
        low, high = (int.from_bytes(excess[at : at + 8], "little") for at in (0, 8))
        chosen = f"(u8)(({choice} < 8 ? {low:#x}ull : {high:#x}ull) >> {choice} % 8 * 8)"
        return f"({least} + {chosen})"
