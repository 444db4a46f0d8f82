"""The output formats. Each is a function and an entry."""

import csv
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from ggbench.records.store import encode
from ggbench.reports.layout import Block, as_markdown, as_text, printable
from ggbench.reports.sharing import without_homes

Cell: TypeAlias = str | int | float | bool | None


@dataclass(frozen=True)
class Sheet:
    columns: list[str]
    rows: list[dict[str, Cell]]


class Renderable(Protocol):
    def blocks(self, for_sharing: bool) -> list[Block]:
        """The report for people. If it is shared, it must stand alone and name no home folder."""

    def document(self) -> object:
        """The data that is written as JSON."""

    def sheet(self) -> Sheet:
        """The table that is written as CSV."""


@dataclass(frozen=True)
class Format:
    render: Callable[[Renderable], str]
    extensions: tuple[str, ...]
    needs_byte_order_mark: bool = False

    def file_encoding(self, text: str) -> str:
        # Without the mark, Excel reads UTF-8 as the system's code page.
        return "utf-8-sig" if self.needs_byte_order_mark and not text.isascii() else "utf-8"


def _as_json(report: Renderable) -> str:
    # JSON may hold these as they are, but a terminal would act on them.
    text = encode(report.document()).decode()
    return re.sub("[\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda c: f"\\u{ord(c[0]):04x}", text)


def _as_csv(report: Renderable) -> str:
    sheet, text = report.sheet(), io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(sheet.columns)
    writer.writerows([_csv_cell(row[column]) for column in sheet.columns] for row in sheet.rows)
    return text.getvalue()


def _csv_cell(value: Cell) -> Cell:
    if isinstance(value, bool):
        return "true" if value else "false"
    if not isinstance(value, str):
        return value
    text = printable(without_homes(value))
    # The apostrophe keeps a spreadsheet from running the text as a formula.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


FORMATS = {
    "table": Format(lambda report: as_text(report.blocks(for_sharing=False)), (".txt",)),
    "json": Format(_as_json, (".json",)),
    "csv": Format(_as_csv, (".csv",), needs_byte_order_mark=True),
    "markdown": Format(
        lambda report: as_markdown(report.blocks(for_sharing=True)), (".md", ".markdown")
    ),
}
