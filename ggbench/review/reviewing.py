"""Runs a review's stages in order, and keeps one run of all that they have found."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from dataclasses import replace as changed
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from ggbench.cases.options import GGML_LIB, METHOD
from ggbench.listener import Listener
from ggbench.measuring.conformance import targets
from ggbench.measuring.environment import capture_environment
from ggbench.measuring.recording import Recording
from ggbench.ops.catalog import CHECKED, trials
from ggbench.ops.dtypes import DType
from ggbench.ops.errors import InputError, unknown
from ggbench.planning.schedule import Schedule
from ggbench.records.run import SCHEMA, Run
from ggbench.records.store import Saving, Store, new_id
from ggbench.review.backend_ops import BASE, CHANGE, BackendOps, NoBackendOpsError, TreeCase
from ggbench.review.coverage import close_coverage
from ggbench.review.model_race import with_names
from ggbench.review.names import require_known
from ggbench.review.own_checks import OwnChecks
from ggbench.review.own_race import OwnRace
from ggbench.review.preparing import Builds, Question
from ggbench.review.record import FAILING, Coverage, Review
from ggbench.review.scope import Edits, Scope, scope_of_builds
from ggbench.review.tree_race import TREE_RACE_S, TreeRace
from ggbench.review.tree_tests import TreeTests

_SAVE_EVERY_S = 5


@dataclass
class _Relay(Saving):
    """Hands a stage's run to the review, in the place of saving it."""

    receive: Callable[[Run], None] = field(kw_only=True)

    def save(self, run: Run) -> None:
        self.receive(run)


class Reviewing:
    def __init__(
        self, question: Question, builds: Builds, listener: Listener, store: Store | None
    ) -> None:
        self._question, self._builds, self._listener = question, builds, listener
        self.saving, self._next_save, created = Saving(store), 0.0, datetime.now(UTC)
        self._request = question.request(builds.by_name, listener)
        place = {name: question.given.get(name) for name in ("device", "threads")}
        self._targets = [*targets(place | {GGML_LIB.name: builds.by_name}, listener)]
        self._scope = self._find_scope()
        self._reach = self._scope.reach
        if question.ops:  # they are all wanted, whatever the change reaches
            self._reach = changed(self._reach, ops=frozenset(question.ops), is_general=False)
        self._coverage = Coverage(
            code_differs=self._scope.ggml_differs or self._scope.llama_differs,
            reached=sorted(self._scope.reach.ops),
            is_general=self._scope.reach.is_general,
            gaps=[*self._scope.gaps],
        )
        self._review = Review(
            base=builds.sides[BASE],
            change=builds.sides[CHANGE],
            cmake_arguments=list(builds.arguments),
            threshold=question.threshold,
            fails_if_inconclusive=question.fails_if_inconclusive,
            coverage=self._coverage,
        )
        self._empty = Run(
            schema=SCHEMA,
            id=new_id(),
            label=self._request.label,
            created=created,
            complete=False,
            command=self._request.command,
            settings=self._request.method,
            environment=capture_environment(),
            cases=[],
            comparisons=[],
        )
        self._own_run = self._model_run = self._empty
        self._tree_race: TreeRace | None = None

    def run(self) -> Run:
        complete, scope, choice = False, self._scope, self._question.whole_model
        model = None
        if choice and self._coverage.code_differs:  # first, because llama.cpp may refuse it
            model = choice.measurement(
                self._builds.by_name,
                self._targets[CHANGE],
                self._question.given,
                self._question.threshold,
                self._listener,
                _Relay(None, receive=self._receive_model),
            )
        try:
            reaches_ops = scope.reach.ops or scope.reach.is_general
            if reaches_ops or scope.tests_differ or (self._question.ops and not scope.gaps):
                with tempfile.TemporaryDirectory() as scratch:
                    self._review_ops(Path(scratch))
            if model and self._faulty_ops:
                self._coverage.notes.append("The model was not raced, because results are wrong.")
            elif model:
                model.run()
            close_coverage(self._coverage, self.so_far(), scope, self._question)
            complete = True
        finally:
            run = self.so_far(complete)
            if complete or self.saving.path or self._review.all_shifts:
                self.saving.save(run)
        return run

    def so_far(self, complete: bool = False) -> Run:
        own, model = self._own_run, self._model_run
        cases, comparisons = [*own.cases], [*own.comparisons]
        tree = self._tree_race.so_far() if self._tree_race else ([], [])
        for more_cases, more in (tree, (model.cases, model.comparisons)):
            first = len(cases)
            comparisons += [
                replace(c, baseline=first + c.baseline, case=first + c.case) for c in more
            ]
            cases += more_cases
        return replace(
            self._empty,
            complete=complete,
            settings=own.settings,
            cases=cases,
            comparisons=comparisons,
            ceilings=model.ceilings,
            warnings=[*dict.fromkeys(own.warnings + model.warnings)],
            yardstick=own.yardstick or model.yardstick,
            review=self._review,
        )

    def _find_scope(self) -> Scope:
        builds, choice = self._builds, self._question.whole_model
        if not builds.sources:
            return scope_of_builds(builds.folders, has_model=bool(choice))
        architecture = choice.architecture if choice else None
        device = self._targets[CHANGE].on.id
        return Edits(builds.sources, builds.folders, device, architecture).scope()

    def _review_ops(self, scratch: Path) -> None:
        program, are_apart = self._open_program(scratch), False
        if program:
            listed = (case for side in (BASE, CHANGE) for case in program.test_cases(side))
            require_known(self._question.ops, {case.op for case in listed})
            are_apart = self._are_apart(program)
            tests = TreeTests(program, self._reach, are_apart, self._coverage, self._listener)
            tests.run(self._is_wanted, self._request.method.seed)
            self._save()
        if self._scope.ggml_differs or self._question.ops:
            # test-backend-ops has given the other ops their sample.
            self._check_own_ops(
                are_all_due=self._reach.is_general or not (program or self._question.ops)
            )
            self._race_own_ops()
            if program:
                self._race_tree_ops(program, are_apart)

    def _open_program(self, scratch: Path) -> BackendOps | None:
        target = self._targets[CHANGE]
        try:
            return BackendOps(self._builds.folders, target.on.id, target.threads, scratch)
        except NoBackendOpsError as error:
            for op in (op for op in self._question.ops if op not in CHECKED):
                cause = f"ggml's other ops are out of reach, because {error}."
                raise InputError(f"{unknown('op', op, CHECKED)} {cause}") from None
            self._coverage.notes.append(f"Only ggbench's own ops were reviewed, because {error}.")
            return None

    def _are_apart(self, program: BackendOps) -> bool:
        moved = "the change edits an enum or a struct that ggml's libraries share"
        if reason := moved if self._reach.moves_layouts else program.why_apart():
            self._coverage.notes.append(f"The builds cannot be loaded together, because {reason}.")
        return bool(reason)

    def _check_own_ops(self, are_all_due: bool) -> None:
        due = [op for op in CHECKED if are_all_due or op in self._reach.ops]
        seed, dtypes = self._request.method.seed, self._question.dtypes or tuple(DType)
        checks = OwnChecks(self._targets, seed, self._review, self._listener)
        checks.run([*trials(seed, due, dtypes)])
        self._save()

    def _race_own_ops(self) -> None:
        request = self._request
        if faulty := self._faulty_ops:  # the verdict is settled, so only their speed is of interest
            cases = [case for case in request.cases if case.work.op in faulty]
            request = changed(request, cases=cases)
        if not request.cases:
            return
        schedule = Schedule.of(request, self._listener)
        if not schedule.groups:
            self._own_run = Recording(schedule).so_far()
            return
        race = OwnRace(schedule, self._listener, self._question.threshold)
        race.saving = _Relay(None, receive=self._receive_own)
        race.run()

    def _race_tree_ops(self, program: BackendOps, are_apart: bool) -> None:
        if self._faulty_ops:
            return

        def is_apart(op: str) -> bool:
            # A card's tensors belong to one build.
            return are_apart or op in self._reach.rebuilt_ops or self._targets[CHANGE].on.is_card

        threshold = self._question.threshold
        self._tree_race = TreeRace(program, self._targets, is_apart, threshold, self._listener)
        seconds = METHOD["max_time_s"].value(self._question.given) or TREE_RACE_S
        self._tree_race.run(self._reach, self._is_wanted, seconds, self._save_now_and_then)

    def _is_wanted(self, case: TreeCase) -> bool:
        ops, dtypes = self._question.ops, self._question.dtypes
        has_dtype = not dtypes or any(dtype in dtypes for dtype in case.dtypes or ["f32"])
        return has_dtype and (not ops or case.op in ops)

    @property
    def _faulty_ops(self) -> set[str]:
        return {each.outcome.op for each in self._review.all_shifts if each.kind in FAILING}

    def _receive_own(self, run: Run) -> None:
        self._own_run = run
        self._save()

    def _receive_model(self, run: Run) -> None:
        self._model_run = with_names(run)
        self._save()

    def _save_now_and_then(self) -> None:
        if time.monotonic() > self._next_save:
            self._save()

    def _save(self) -> None:
        self.saving.save(self.so_far())
        self._next_save = time.monotonic() + _SAVE_EVERY_S
