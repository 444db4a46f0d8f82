"""How far a result may be from the true value."""

from dataclasses import dataclass

from ggbench.ops.dtypes import DType

INPUT_CAP = 10
ROUNDING = {DType.F32: 2**-24, DType.F16: 2**-11, DType.BF16: 2**-8}  # relative, at most


@dataclass(frozen=True)
class Tolerance:
    """The error allowed in a result. Its parts add up, and apply before rounding to the dtype."""

    ulps: float = 0  # of f32, at the true value
    absolute: float = 0
    # Times the first operand's magnitude, capped at INPUT_CAP. For rope and the embedding it adds
    # to the angle's error, and for norm, times the squared mean, to the variance's. For a product
    # or attention it adds to the relative error of the last sum.
    per_input: float = 0
    per_logit: float = 0  # adds to the relative error of attention's first product
    precision: DType | None = None  # a peer's result passes through this narrower dtype
    four_bit_activations: bool = False  # a product may round them to FP4, and not to 8 bits
    may_stay_wide: bool = False  # a fused kernel need not round this value at all


EITHER_ZERO = Tolerance()  # exact, but for the sign of a zero
