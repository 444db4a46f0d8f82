"""The colours of all pictures. A dtype always has the same one, and nothing else has that."""

import colorsys
import zlib
from collections.abc import Sequence

from ggbench.reports import names
from ggbench.reports.changes import Change
from ggbench.reports.names import Row

# Okabe and Ito's palette, which people with colour blindness can tell apart.
_OF_DTYPES = {
    "f32": "#0072b2",
    "f16": "#e69f00",
    "bf16": "#009e73",
    "q8_0": "#cc79a7",
    "q4_0": "#d55e00",
    "q4_k": "#56b4e9",
    "q6_k": "#b8ad1f",
}
_OF_OTHERS = "#6b7280", "#6a3d9a", "#8c510a", "#111827", "#a50f15", "#b3a2d4"


def of_dtype(dtype: str) -> str:
    hue = zlib.crc32(dtype.lower().encode()) / 2**32
    mixed = "".join(f"{round(255 * part):02x}" for part in colorsys.hls_to_rgb(hue, 0.62, 0.5))
    return _OF_DTYPES.get(dtype.lower(), f"#{mixed}")


def of_other(number: int) -> str:
    return _OF_OTHERS[number % len(_OF_OTHERS)]


def of_rows(rows: Sequence[Row]) -> list[str]:
    """Colour the rows by dtype, unless they have one dtype and differ in other settings."""
    settings = names.varying_settings(rows)
    if "dtype" in settings or not settings:
        return [of_dtype(row.case.dtype) for row in rows]
    kinds = [names.name(row, settings) for row in rows]
    numbers = {kind: number for number, kind in enumerate(dict.fromkeys(kinds))}
    return [of_other(numbers[kind]) for kind in kinds]


def of_contrasts(rows: Sequence[Row], found: Sequence[Change]) -> dict[str, str]:
    colours: dict[str, str] = {}
    for change in (change for change in found if change.contrast not in colours):
        theirs, ours = (rows[index].case.dtype for index in change.pair)
        others = sum(colour in _OF_OTHERS for colour in colours.values())
        colours[change.contrast] = of_other(others) if ours == theirs else of_dtype(ours)
    return colours
