"""Time and memory of large tensor ops in ggml's style.

The names listed here are public. All modules but `ggbench.ops` are internal.
"""

from ggbench import ops
from ggbench.api import compare, compute, load, measure

__version__ = "0.1.0"
__all__ = ["compare", "compute", "load", "measure", "ops"]
