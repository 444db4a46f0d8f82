"""Time and memory of large tensor ops in ggml's style.

The names listed here are public. All modules but `ggbench.ops` are internal.
"""

TYPE_CHECKING = False  # even `typing` takes too long to import before the command can catch Ctrl-C
if TYPE_CHECKING:
    from ggbench import ops
    from ggbench.api import compare, compute, load, measure

__version__ = "0.1.0"
__all__ = ["compare", "compute", "load", "measure", "ops"]


def __getattr__(name: str) -> object:
    """The public names load when they are first used."""
    from importlib import import_module

    if name not in __all__:
        raise AttributeError(f"module 'ggbench' has no attribute {name!r}")
    if name == "ops":
        return import_module("ggbench.ops")
    return getattr(import_module("ggbench.api"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
