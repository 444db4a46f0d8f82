"""Finds the ops that a change can reach, by following names through the source.

Every backend chooses its kernel under a label such as `case GGML_OP_ADD:`. So a changed function
leads to the code that mentions it, and so on, until each way ends under such a label. This reads
text and can miss a way. It decides where the time goes, and every other op still gets a sample.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

from ggbench.review.names import OP_CONSTANT, declared_ops, holds_one_of, spelled
from ggbench.review.sources import TESTS_SOURCE, Sources

_WORD = re.compile(r"[A-Za-z_]\w*")
_WRAPPER = re.compile(r'^\s*(?:namespace[\w\s:]*|extern "C"\s*)\{', re.MULTILINE)
_LABEL = re.compile(r"\s*(?:case\s+(\w+)|default)\s*:")
_MAKES_NODE = re.compile(rf"->op\s*=\s*{OP_CONSTANT}")
_LAYOUT = re.compile(r"(?:typedef )?(?:enum|struct)\b[^(;]*\{|#\s*define GGML_MAX_")
_SHARED_HEADERS = "ggml.h", "ggml-backend.h", "ggml-impl.h", "ggml-backend-impl.h"
_NOT_IN_GRAPHS = re.compile(r"(?:typedef )?enum ggml_(?:ftype|log_level)\b")
# Not those of 8 bits, which also hold the activations of other types.
_QUANTISED_TYPE = re.compile(r"_([it]?q[1-6](?:_[a-z0-9]{1,3})?|[mn][xv]fp4)(?=_|$)")
_RUNS_EVERY_OP = "graph_compute"


@dataclass(frozen=True)
class Reach:
    ops: frozenset[str] = frozenset()
    is_general: bool = False  # it may reach any other op too
    rebuilt_ops: frozenset[str] = frozenset()  # whose nodes the change makes differently
    moves_layouts: bool = False  # of the enums and structs that ggml's libraries share
    changed_names: Collection[str] = ()  # of functions, which often name the dtypes that they serve
    unused: Collection[str] = ()  # the changed functions that neither an op nor a test leads to
    declared: Collection[str] = field(default_factory=frozenset)  # all of ggml's ops

    def has(self, op: str) -> bool:
        """A test of several ops is reached if one of them is."""
        is_compound = bool(self.declared) and op not in self.declared
        return op in self.ops or (is_compound and holds_one_of(op, self.ops))

    def serves(self, dtypes: Iterable[str]) -> bool:
        """Whether a changed function is named for one of these dtypes, other than the usual f32."""
        names = " ".join(self.changed_names).lower()
        return any(dtype.lower() in names for dtype in dtypes if dtype != "f32")

    @property
    def only_dtypes(self) -> list[str]:
        """The quantised types that the changed functions are named for, if every one is."""
        found = [_QUANTISED_TYPE.search(name.lower()) for name in self.changed_names]
        return sorted({each[1] for each in found if each}) if all(found) else []


class _Piece(NamedTuple):
    """A definition, or the part of one that stands under the labels of some ops."""

    name: str | None
    ops: frozenset[str]
    text: str


def find_reach(old: Sources, new: Sources, edited: Collection[str], live: Iterable[str]) -> Reach:
    """`live` are the files whose code can run in this review, and `edited` are some of them."""
    known = declared_ops(old) | declared_ops(new)
    users: dict[str, set[_Piece]] = defaultdict(set)
    changed: set[_Piece] = set()
    moves_layouts = False
    for name in live:
        after = {*_pieces(new.code(name), known)}
        before = {*_pieces(old.code(name), known)} if name in edited else after
        changed |= before ^ after
        if PurePosixPath(name).name in _SHARED_HEADERS:
            moves_layouts |= any(_is_shared_layout(piece.text) for piece in before ^ after)
        for piece in before | after:
            for word in {*_WORD.findall(piece.text)}:
                users[word].add(piece)

    ways = {piece: _follow(piece, users) for piece in changed}
    stems = {spelled(PurePosixPath(name).stem) for name in edited}  # a shader is loaded by its name
    in_tests = {*_WORD.findall(new.code(TESTS_SOURCE))}
    rebuilt = {op for way in ways.values() for op in way.rebuilt_ops} & known
    aimless = {piece: way for piece, way in ways.items() if not (way.ops or way.is_general)}
    # A backend's own code is also called through pointers, and its shaders by their names.
    is_a_backends = any(re.search(r"src/ggml-\w+/", name) for name in edited)
    can_tell = bool(in_tests) and not is_a_backends
    unused = {piece for piece, way in aimless.items() if can_tell and not way.names & in_tests}
    return Reach(
        ops=frozenset(stems & known).union(*(way.ops for way in ways.values())),
        is_general=not ways or any(w.is_general for w in ways.values()) or unused != {*aimless},
        rebuilt_ops=frozenset(rebuilt),
        moves_layouts=moves_layouts,
        changed_names={str(piece.name) for piece in changed},
        unused=sorted({str(piece.name) for piece in unused}),
        declared=known,
    )


def _is_shared_layout(definition: str) -> bool:
    return bool(_LAYOUT.match(definition)) and not _NOT_IN_GRAPHS.match(definition)


class _Way(NamedTuple):
    """All that uses a piece."""

    ops: set[str]
    rebuilt_ops: set[str]  # which use it to make their nodes
    names: set[str | None]

    @property
    def is_general(self) -> bool:
        return any(name is None or _RUNS_EVERY_OP in name for name in self.names)


def _follow(start: _Piece, users: dict[str, set[_Piece]]) -> _Way:
    way, waiting = _Way(set(), set(), set()), [start]
    while waiting:
        piece = waiting.pop()
        way.ops.update(piece.ops)
        way.rebuilt_ops.update(map(spelled, _MAKES_NODE.findall(piece.text)))
        if not piece.ops and piece.name not in way.names:
            way.names.add(piece.name)
            waiting += users.get(piece.name or "", ())
    return way


def _pieces(code: str, known: Collection[str]) -> Iterator[_Piece]:
    for lines in _definitions(code):
        name, whole = _name(lines), " ".join(lines)
        made = frozenset(op for op in map(spelled, _MAKES_NODE.findall(whole)) if op in known)
        for ops, part in _by_label(lines, known).items():
            yield _Piece(name, ops or made, " ".join(" ".join(part).split()))


def _definitions(code: str) -> Iterator[list[str]]:
    """Split a file into its functions, types, variables and directives."""
    lines: list[str] = []
    depth = 0
    for line in filter(str.strip, _WRAPPER.sub("", code.replace("\\\n", " ")).splitlines()):
        lines.append(line)
        is_directive = line.lstrip().startswith("#")
        depth += 0 if is_directive else line.count("{") - line.count("}")
        # The branches of an #if can leave braces unmatched, so the margin counts for more.
        is_closed = (line.startswith("}") or depth <= 0) and line.rstrip().endswith((";", "}"))
        if is_closed or (is_directive and len(lines) == 1):
            yield lines
            lines, depth = [], 0
    if lines:
        yield lines


def _name(lines: list[str]) -> str | None:
    if lines[0].lstrip().startswith("#"):
        macro = re.match(r"\s*#\s*define\s+(\w+)", lines[0])
        return macro[1] if macro else None
    text = re.sub(r"template\s*<[^{;]*?>|\[[^]]*]|__\w+__\s*\([^)]*\)+", " ", " ".join(lines[:40]))
    if pointer := re.match(r"[^{(=;]*\(\s*\*\s*(\w+)\s*\)", text):
        return pointer[1]
    for _ in range(3):  # template arguments may be nested
        text = re.sub(r"<[^<>{(;=]*>", " ", text)
    head = re.split(r"[{(=;<]| : ", text, maxsplit=1)[0]
    words = _WORD.findall(head)
    return words[-1] if words else None


def _by_label(lines: list[str], known: Collection[str]) -> dict[frozenset[str], list[str]]:
    """Group a definition's lines by the ops under whose labels they stand."""
    parts: dict[frozenset[str], list[str]] = defaultdict(list)
    ops: frozenset[str] = frozenset()
    label_indent, follows_label = 0, False
    for line in lines:
        indent, label = len(line) - len(line.lstrip()), _LABEL.match(line)
        constant = re.fullmatch(OP_CONSTANT, label[1] or "") if label else None
        if constant and spelled(constant[1]) in known:
            ops = (ops if follows_label else frozenset()) | {spelled(constant[1])}
            label_indent = indent
        elif indent < label_indent + bool(label) and not line.lstrip().startswith("#"):
            ops, label_indent = frozenset(), 0
        follows_label = bool(label) and line.rstrip().endswith(":")
        parts[ops].append(line)
    return parts
