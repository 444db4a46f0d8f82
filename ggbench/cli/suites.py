"""Suite files: the command line's options as TOML, one `[[case]]` table for each command."""

from dataclasses import asdict, fields, replace
from pathlib import Path

from ggbench.cli import terminal
from ggbench.cli.expand import expand_cases, read_experiment
from ggbench.cli.graphs import expression_workloads, op_workloads
from ggbench.cli.op_commands import NOT_FOR_EXPRESSIONS, inapplicable_options
from ggbench.cli.options import CaseOptions, MethodOptions
from ggbench.cli.suite_file import Options, at, load, read_table, spelled
from ggbench.harness.experiment import Case, require_case_count
from ggbench.ops.catalog import RECIPES
from ggbench.ops.dtypes import DType
from ggbench.ops.errors import InputError, unknown

BUILT_IN = {
    path.stem: path for path in sorted((Path(__file__).parents[1] / "suites").glob("*.toml"))
}
_CASE_KEYS = [field.name for field in fields(CaseOptions)]
_METHOD_KEYS = [field.name for field in fields(MethodOptions)]


def read_suite(
    name: str, case_overrides: CaseOptions, method_overrides: MethodOptions
) -> tuple[list[Case], MethodOptions]:
    """Check the whole file, and give its cases and its method."""
    path = BUILT_IN.get(name) or Path(name)
    document = load(path, BUILT_IN)
    entries = document.pop("case", None) or document.pop("cases", None)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f'{name} lists no cases. Add a [[case]] table with op = "add".')
    with at(name):
        top = read_table(document, _CASE_KEYS + _METHOD_KEYS)
    defaults = {key: value for key, value in top.items() if key in _CASE_KEYS}
    cases: list[Case] = []
    for number, entry in enumerate(entries, 1):
        with at(f"{name}, case {number}"):
            cases += _Entry(entry).cases(defaults, _given(case_overrides), number)
            require_case_count(len(cases))
    method = {key: value for key, value in top.items() if key in _METHOD_KEYS}
    method = {key: value for key, value in method.items() if key not in _given(method_overrides)}
    for key, value in method.items():
        with at(f"{name}: key {spelled(key)!r}"):
            read_experiment(cases, MethodOptions(**{key: value}), "")
    return cases, replace(method_overrides, **method)


class _Entry:
    def __init__(self, table: Options) -> None:
        self._op = str(table.get("op", "expr" if "expr" in table else "")).strip().lower()
        if not self._op:
            raise InputError("key 'op' is missing. Add one, such as op = \"add\".")
        if self._op != "expr" and self._op not in RECIPES:
            raise InputError(f"key 'op': {unknown('op', self._op, [*RECIPES, 'expr'])}")
        self._recipe = RECIPES.get(self._op)
        unused = inapplicable_options(self._recipe) if self._recipe else NOT_FOR_EXPRESSIONS
        self._keys = [key for key in _CASE_KEYS if key not in unused]
        self._parameters = [p.name for p in self._recipe.parameters] if self._recipe else ["expr"]
        if misplaced := [key for key in table if key in _METHOD_KEYS]:
            raise InputError(f"key {misplaced[0]!r} holds for the whole run. Move it to the top.")
        if self._op == "pool1d":  # its windows are numbers, so a list is several of them
            table = {
                k: [*map(str, v)] if k in self._parameters and isinstance(v, list) else v
                for k, v in table.items()
            }
        self._own = read_table(table, ["op", *self._keys, *self._parameters])

    def cases(self, defaults: Options, overrides: Options, number: int) -> list[Case]:
        options = self._merged(self._usable(defaults), self._own)
        usable = self._usable(overrides)
        if "size" in usable and any("x" in shape.lower() for shape in options.get("shape", [])):
            del usable["size"]  # a plain count cannot stand for several axes
        for key in sorted(overrides.keys() & {"size", "dtype"} - usable.keys()):
            terminal.tell(f"Case {number} ({self._op}) cannot take --{key}, and keeps its own.")
        options = self._merged(options, usable)
        try:
            return self._expand(options)
        except InputError as error:
            raise InputError(f"{self._blame(options, error)}{error}") from None

    def _usable(self, common: Options) -> Options:
        """Less what this op has no use for: a suite's dtypes leave an f32-only op as it is."""
        fixed = ["dtype"] if self._recipe and len(self._recipe.dtypes) < len(DType) else []
        return {
            key: value for key, value in common.items() if key in self._keys and key not in fixed
        }

    @staticmethod
    def _merged(under: Options, over: Options) -> Options:
        replaced = {"size", "shape"} if over.keys() & {"size", "shape"} else set()
        return {key: value for key, value in under.items() if key not in replaced} | over

    def _expand(self, options: Options) -> list[Case]:
        common = CaseOptions(**{key: options[key] for key in self._keys if key in options})
        if self._recipe:
            return expand_cases(op_workloads(self._recipe, common, options), common)
        if len(options.get("expr", [])) != 1:
            raise InputError("key 'expr' needs one expression, such as expr = \"silu(a*b+c)\".")
        return expand_cases(expression_workloads(options["expr"][0], common), common)

    def _blame(self, options: Options, error: InputError) -> str:
        """The last key without which the mistake goes away."""
        for key in reversed(options):
            try:
                self._expand({other: options[other] for other in options if other != key})
            except InputError as other_error:
                if str(other_error) == str(error):
                    continue
            if key != "expr" or str(error).startswith(
                ("column", "the expression", "an expression")
            ):
                return f"key {spelled(key)!r}: "
        return ""


def _given(options: CaseOptions | MethodOptions) -> Options:
    return {
        k: value for k, value in asdict(options).items() if value is not None and value is not False
    }
