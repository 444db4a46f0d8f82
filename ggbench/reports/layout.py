"""A report's parts, and their layout as plain text and as Markdown."""

import html
import re
import textwrap
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TypeAlias

from ggbench.reports.sharing import without_homes

WIDTH = 80
MISSING = "-"
_CONTINUED_COLUMNS = 3  # so that the memory figures stay together


@dataclass(frozen=True)
class Column:
    name: str
    unit: str = ""
    numeric: bool = False

    @property
    def title(self) -> str:
        return f"{self.name} ({self.unit})" if self.unit else self.name


@dataclass(frozen=True)
class Table:
    columns: list[Column]
    rows: list[list[str]]
    keys: int = 0  # leading columns that name a row; with them, too wide a table can be split

    @classmethod
    def of(cls, columns: dict[Column, list[str]], keys: int = 0) -> "Table":
        """Build a table from its columns, leaving out those that are empty."""
        filled = {column: cells for column, cells in columns.items() if any(cells)}
        return cls(list(filled), [list(row) for row in zip(*filled.values(), strict=True)], keys)


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Statements:
    """Sentences that each stand on their own."""

    lines: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Verbatim:
    """Lines to copy, such as a command. They are never wrapped."""

    lines: list[str]


@dataclass(frozen=True)
class Folded:
    """Details that open with a click. Plain text has only their summary."""

    summary: str
    blocks: list["Block"]


Block: TypeAlias = Table | Heading | Statements | Verbatim | Folded


def printable(text: str) -> str:
    """Spell out the characters that would move the cursor or reorder a line."""
    if text.isprintable():
        return text
    return "".join(
        ascii(character)[1:-1] if _is_control(character) else character for character in text
    )


def as_text(blocks: Sequence[Block]) -> str:
    return "\n".join(f"{text}\n" for text in map(_text_block, blocks) if text)


def as_markdown(blocks: Sequence[Block]) -> str:
    return "\n\n".join(filter(None, map(_markdown_block, blocks))) + "\n"


def _is_control(character: str) -> bool:
    reorders = unicodedata.bidirectional(character) in ("LRO", "RLO", "LRE", "RLE", "LRI", "RLI")
    return reorders or unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp")


def _text_block(block: Block) -> str:
    match block:
        case Heading(text) | Folded(text):
            return _wrap(text)
        case Statements(lines):
            return "\n".join(map(_wrap, lines))
        case Verbatim(lines):
            return "\n".join(f"  {printable(line)}" for line in lines)
        case Table():
            return _text_table(block)


def _wrap(text: str) -> str:
    return textwrap.fill(
        printable(text),
        WIDTH,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _text_table(table: Table) -> str:
    from rich.cells import cell_len  # rich's own tables would add 50 ms to every command

    rows = [[column.name for column in table.columns]]
    if any(column.unit for column in table.columns):
        rows.append([column.unit for column in table.columns])
    rows = [list(map(printable, row)) for row in (*rows, *table.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    # What does not fit is first set closer, and then continued below.
    gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= WIDTH else " "
    fitting = sum(end <= WIDTH + 1 for end in accumulate(width + 1 for width in widths))
    if table.keys and table.keys < fitting < len(widths):
        cut = min(fitting, max(table.keys + 1, len(widths) - _CONTINUED_COLUMNS))
        parts = range(cut), [*range(table.keys), *range(cut, len(widths))]
        return "\n\n".join(_text_table(_with_columns(table, part)) for part in parts)

    def pad(cell: str, column: Column, width: int) -> str:
        padding = " " * (width - cell_len(cell))
        return padding + cell if column.numeric else cell + padding

    return "\n".join(gap.join(map(pad, row, table.columns, widths)).rstrip() for row in rows)


def _with_columns(table: Table, chosen: Sequence[int]) -> Table:
    rows = [[row[n] for n in chosen] for row in table.rows]
    return Table([table.columns[n] for n in chosen], rows, table.keys)


def _markdown_block(block: Block) -> str:
    match block:
        case Heading(text):
            return f"**{_escape(text.strip())}**"
        case Statements(lines):
            # A leading marker would turn the item into a heading or a nested list.
            marker = re.compile(r"^\s*(\d*)([-+#.)])(?=[\s#-])")
            return "\n".join("- " + marker.sub(r"\1\\\2", _escape(line)) for line in lines)
        case Verbatim(lines):
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", " ".join(lines)))])
            return "\n".join([f"{fence}text", *(printable(without_homes(x)) for x in lines), fence])
        case Folded(summary, blocks):
            title = html.escape(printable(without_homes(summary)), quote=False)
            return f"<details>\n<summary>{title}</summary>\n\n{as_markdown(blocks)}\n</details>"
        case Table(columns, rows):
            cells = [[_escape(column.title) for column in columns]]
            cells.append(["---:" if column.numeric else ":---" for column in columns])
            cells += [list(map(_escape, row)) for row in rows]
            return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def _escape(text: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]|~$]", r"\\\g<0>", printable(without_homes(text)))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
