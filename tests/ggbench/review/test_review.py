"""Whole reviews, with real git, CMake and ggml. Only the tests of speed replace the clock."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from ggbench.backends.ggml.locate import default_library
from ggbench.cases.suites import read_suite
from ggbench.listener import Listener
from ggbench.ops.catalog import CHECKED
from ggbench.ops.errors import InputError
from ggbench.review import builds, own_checks, preparing, reviewing
from ggbench.review.checkout import Checkout
from tests.ggbench.measuring.test_stopping import timed  # noqa: F401
from tests.helpers import ROOT, needs
from tests.standin.small_ggml import edit, git, make_checkout, snapshot

pytestmark = [
    needs("ggml"),
    pytest.mark.skipif(
        sys.platform != "linux" or not all(map(shutil.which, ("git", "cmake", "cc"))),
        reason="needs Linux with git, CMake and a C compiler",
    ),
]
WRONG_TAILS = 'if (a->ne[0] == 7 && a->type == GGML_TYPE_F16) name = "ggml_sub";'
# These race by the real clock, on cores that other tests share, so no time may fail them.
SMALL = "--op add --dtype f16 --suite small.toml --max-time 0.1s --threads 1"
SMALL += " --fail-if-slower 99999%"


@pytest.fixture(autouse=True)
def _small(tmp_path, monkeypatch):
    """A few of add's checks, and one case to race."""
    every = reviewing.trials
    chosen = "every row length", "in place"
    few = lambda *a: (t for t in every(*a) if t.about in chosen or t.number == 1)  # noqa: E731
    monkeypatch.setattr(reviewing, "trials", few)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("small.toml").write_text('[[case]]\nop = "add"\nshape = "64x4"\ndtype = "f16"\n')


def test_a_wrong_edit_fails_and_its_mending_passes(cli):
    ggml = make_checkout("llama", within="ggml")
    (ggml / "src/LICENSE").symlink_to("../../LICENSE")
    git("llama", "add", ".")
    git("llama", "commit", "-m", "a link that leads outside")
    edit(ggml, WRONG_TAILS)
    before = snapshot("llama")
    wrong = cli(f"review master --repo llama {SMALL}")
    assert snapshot("llama") == before
    assert (wrong.code, wrong.out.splitlines()[0]) == (1, "Failed: new faults in add.")
    for words in ("add(7 f16, 7 f16)", "ggbench check --op add --dtype f16", "with edits"):
        assert words in wrong.text
    assert str(Path("cache/ggbench").resolve()) in wrong.err
    shown = cli("show").out
    assert shown.startswith(wrong.out)
    assert ("Versions:" in shown, "Versions:" in wrong.out) == (True, False)
    assert cli("show --format markdown").out.startswith("**Failed: new faults in add.**")
    assert cli("report").code == 0
    assert "Failed: new faults in add." in Path("report.html").read_text()

    git("llama", "commit", "-am", "wrong")
    git("llama", "revert", "--no-edit", "HEAD")
    mended = cli(f"review master~1 master --repo llama/ggml/src {SMALL} --json")
    assert (mended.message.count("Already built"), "Building" in mended.message) == (2, False)
    kinds = {each["kind"] for each in mended.json["review"]["shifts"]}
    assert (mended.code, mended.json["verdict"], kinds) == (0, "passed", {"mended"})


def test_a_fault_of_both_is_not_the_changes_and_a_crash_is(cli, monkeypatch):
    ggml = make_checkout("ggml")
    edit(ggml, WRONG_TAILS)
    git("ggml", "commit", "-am", "wrong")
    line = f"review HEAD {SMALL.replace('small.toml', str(Path('small.toml').resolve()))}"
    monkeypatch.chdir("ggml")
    same = cli(line)
    assert (same.code, same.out.startswith("Passed: no new faults")) == (0, True), same.text
    assert "Both builds have faults in add. They are not the change's." in same.text
    assert git(".", "status", "--porcelain") == ""  # though the run is saved here
    edit(ggml, f'{WRONG_TAILS} if (a->ne[0] == 20) name = "ggml_mul";')
    hidden = cli(line)
    assert (hidden.code, "add(20 f16, 20 f16)" in hidden.text) == (1, True)
    edit(ggml, f"{WRONG_TAILS} if (a->ne[0] == 64 && a->ne[1] == 4) __builtin_trap();")
    crashing = cli(line)
    assert (crashing.code, "Newly failing: add f16, in the race (64x4)" in crashing.text) == (
        1,
        True,
    )


def test_builds_follow_content_and_arguments_and_are_bounded(monkeypatch):
    ggml, checkout = make_checkout("ggml"), Checkout.around(Path("ggml"))
    monkeypatch.setattr(builds, "MOST_BUILDS", 2)

    def build(*arguments):
        return builds.BuildCache(Path("kept"), arguments, Listener()).build(
            checkout.working_tree("new")
        )

    first = build()
    (ggml / "README.md").write_text("not built")
    assert build() == first
    (ggml / "src/new.h").write_text('#define NAME "ggml_mul"\n')  # which git does not know yet
    edit(ggml, '\n#include "new.h"\nname = NAME;')
    second, third = build(), build("-DGGML_SUBTRACTS=ON", "-DUNUSED=$(touch shell); `touch shell`")
    assert b"ggml_mul" in (second / "bin/libggml.so").read_bytes()
    assert "GGML_SUBTRACTS:BOOL=ON" in (third / "CMakeCache.txt").read_text()
    assert (sorted(Path("kept/builds").resolve().iterdir()), [*Path().rglob("shell")]) == (
        sorted([second, third]),
        [],
    )


def test_a_failed_build_shows_its_first_error_and_its_log(cli):
    edit(make_checkout("ggml"), "first_mistake; second_mistake;")
    result = cli(f"review master --repo ggml {SMALL}")
    assert (result.code, "the working tree" in result.message) == (2, True)
    assert result.message.partition("does not build: ")[2].startswith("src/ggml.c:10:")
    assert "second_mistake" in Path(result.err.split()[-1]).read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "a review needs two sides"),
        ("mastr --repo ggml", "no revision 'mastr'"),
        ("--repo ggml -- --output=x", "no revision '--output=x'"),
        ("'master; touch shell' --repo ggml", "no revision"),
        ("master --repo ggml-real", "cannot be read as a checkout"),
        ("master --repo other", "is not ggml"),
        ("master --repo ggml --op addd", "Did you mean 'add'"),
        ("master --repo ggml --op add --dtype q4_K", "no case of add in q4_K"),
        ("master --repo ggml --build-cache ggml/cache", "lies in the checkout"),
        ("master --repo ggml --op ssm-konv", "Did you mean 'ssm-conv'"),
        ("master --repo ggml --model llama-3.2-1b", "is not llama.cpp"),
        ("master --repo ggml --model lama", "unknown model"),
        ("master --repo ggml --context 512", "Add --model"),
        ("master --ggml-lib a=b", "names finished builds"),
    ],
)
def test_what_cannot_work_is_refused_before_any_build(cli, monkeypatch, line, message):
    make_checkout("ggml")
    git(".", "init", "other")
    monkeypatch.setattr(builds.BuildCache, "build", lambda *_: pytest.fail("it was built"))
    result = cli(f"review {line}")
    assert (result.code, message in result.message) == (2, True), result.err


@pytest.mark.parametrize("program", ["git", "cmake"])
def test_a_missing_program_is_named(cli, monkeypatch, program):
    make_checkout("ggml")
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: None if name == program else which(name))
    assert f"{program} is not installed" in cli("review master --repo ggml").message


def test_a_dtype_narrows_the_suite_without_repeating_a_case():
    question = preparing.Question("ggml", 0.05, {"op": "add", "dtype": "f16"}, "")
    request = question.request(dict.fromkeys(("old", "new"), default_library()), Listener())
    assert (len(request.cases), request.pairs) == (4, [(0, 1), (2, 3)])


def test_the_suite_has_every_op_and_ggml_runs_all_of_it_without_advice(cli):
    assert {c.work.op for c in read_suite("ggml", {}, Listener()).cases} == set(CHECKED)
    result = cli("suite ggml --dry-run --json")
    assert [case["reason"] for case in result.json["cases"] if case["reason"]] == []


@pytest.fixture
def race(cli, timed):  # noqa: F811
    """Takes the change's time for each op, where the base takes 1."""

    def run(times, options=""):
        timed(lambda job, n: times(job.case.work.op, n) if job.entry.build == "new" else 1)
        both = f"--ggml-lib old={default_library()} --ggml-lib new={default_library()}"
        return cli(f"review {both} --op sub,div,neg,abs,sqr --dtype f32 {options}")

    return run


def test_a_slowdown_fails_a_gain_is_named_and_the_rest_is_folded(cli, race):
    result = race(lambda op, n: {"div": 1.1, "neg": 0.5}.get(op, 1), "--max-time 99s")
    assert (result.code, result.out.splitlines()[0]) == (1, "Failed: over 5% slower in div.")
    assert "div f32 4096x128 is 10.0% slower" in result.message
    assert ("neg f32" in result.out, "sub f32" in result.out) == (True, False)
    assert "<summary>Unchanged, and not 5% slower: 3 cases." in cli("show --format md").out
    allowed = race(lambda op, n: 1.1 if op == "div" else 1, "--max-time 99s --fail-if-slower 20%")
    assert (allowed.code, allowed.out.splitlines()[0]) == (
        0,
        "Passed: no new faults; 1 a little slower.",
    )


@pytest.mark.parametrize("options", ["--max-time 1s", "--max-time 99s", "--op div --max-time 1s"])
def test_rounds_that_agree_by_chance_fail_nothing_and_time_cuts_no_confirming(race, options):
    by_chance = race(lambda op, n: 3 if op == "div" and n < 3 else 1, options)
    assert by_chance.out.startswith("Passed: no new faults; none faster or slower")
    lasting = race(lambda op, n: 1.1 if op == "div" else 1, options)
    assert (lasting.code, lasting.out.splitlines()[0]) == (1, "Failed: over 5% slower in div.")


def test_a_suspect_that_still_seems_too_slow_is_followed_past_the_time(race):
    def noisy_later(op, n):
        return 1.3 * (1.15 ** (-1) ** n if n > 2 else 1) if op == "div" else 1

    assert race(noisy_later, "--max-time 1s").out.startswith("Failed: over 5% slower in div.")


def test_time_goes_to_what_seems_to_have_moved(cli, race):
    def noisy(op, n):
        return (1.1 if op == "div" else 1) * 1.04 ** (-1) ** n

    assert race(noisy, "--max-time 60s --fail-if-inconclusive").code == 1
    rounds = {case["op"]: len(case["samples_s"]) for case in cli("show --json").json["cases"]}
    assert rounds.pop("div") > 1.5 * max(rounds.values())


def test_an_interrupted_review_keeps_what_it_found(cli, monkeypatch):
    edit(make_checkout("ggml"), 'name = "ggml_sub";')
    note = own_checks.OwnChecks._note

    def interrupted(*arguments):
        note(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(own_checks.OwnChecks, "_note", interrupted)
    assert cli(f"review master --repo ggml {SMALL}").code == 130
    shown = cli("show")
    assert (shown.out.startswith("Failed: new faults"), "Only 1 of" in shown.out) == (True, True)
    assert [cli(line).code for line in ("list", "report", "export")] == [0, 0, 0]


def test_a_case_that_looks_too_slow_leaves_the_review_undecided(cli, race):
    result = race(lambda op, n: 1.15 * 1.4 ** (-1) ** n if op == "div" else 1, "--max-time 1s")
    verdict = "Undecided: no new faults, but it looks over 5% slower in div."
    assert (result.code, result.out.splitlines()[0]) == (3, verdict)
    assert "div f32 4096x128 looks" in result.message
    assert cli("show --json").json["verdict"] == "undecided"
    assert all(verdict in cli(f"show --format {name}").out for name in ("md", "html"))


def saved_review(change):
    """A saved review without its faults, after `change` has edited its JSON."""
    run = json.loads((ROOT / "tests/fixtures/review.json").read_text())
    run["review"]["shifts"] = []
    change(run)
    Path("review.json").write_text(json.dumps(run))
    return "show review.json"


def test_a_case_that_is_surely_slower_and_looks_too_slow_is_not_a_little_slower(cli):
    slower = {"time_ratio": 1.09, "interval": [1.03, 1.15], "unconfirmed": False}
    shown = cli(saved_review(lambda run: run["comparisons"][0].update(slower)))
    assert shown.out.startswith("Undecided:")


def test_a_review_that_fails_for_being_inconclusive_does_not_say_passed(cli):
    shown = cli(saved_review(lambda run: run["review"].update(fails_if_inconclusive=True)))
    assert shown.out.startswith("Failed: a slowdown is not ruled out in add")


@pytest.mark.parametrize(
    ("builds", "status", "verdict"),
    [
        (["new"], "unsupported", "Failed: the change no longer runs cases of add"),
        (["old", "new"], "failed", "Failed: workers died on both sides in add"),
    ],
)
def test_cases_that_no_longer_run_fail_the_review(cli, builds, status, verdict):
    def lose_cases(run):
        run["comparisons"] = []
        for case in (case for case in run["cases"] if case["build"] in builds):
            case.update(status=status, samples_s=[], heats=[], median_s=None, bandwidth_gbs=None)

    assert cli(saved_review(lose_cases)).out.startswith(verdict)


def parted_checkout():
    """`branch` is checked out, and master has gained a wrong add since the two parted."""
    ggml = make_checkout("ggml")
    parted = git("ggml", "rev-parse", "HEAD").strip()
    git("ggml", "branch", "branch")
    edit(ggml, WRONG_TAILS)
    git("ggml", "commit", "-am", "wrong")
    git("ggml", "switch", "branch")
    git("ggml", "commit", "--allow-empty", "-m", "its own")
    return parted


def test_the_base_is_where_the_change_left_it(cli):
    parted = parted_checkout()
    result = cli(f"review master --repo ggml {SMALL}")
    assert (result.code, "Mended" in result.out) == (0, False)
    assert f"against {parted[:9]} (where the change left master)" in result.text
    checkout = Checkout.around(Path("ggml"))
    assert checkout.where_they_parted("master", "branch", "old").side.commit == parted
    git("ggml", "merge", "--no-commit", "master")
    assert not checkout.where_they_parted("master", None, "old").side.is_merge_base


def test_revisions_that_never_parted_are_explained():
    parted_checkout()
    git(".", "clone", "--depth=1", "--no-single-branch", Path("ggml").resolve().as_uri(), "shallow")
    with pytest.raises(InputError, match="git fetch --unshallow"):
        Checkout.around(Path("shallow")).where_they_parted("origin/master", None, "old")
    checkout = Checkout.around(Path("ggml"))
    with pytest.raises(InputError, match="already part of 'master'"):
        checkout.where_they_parted("master", "master~1", "old")
    git("ggml", "checkout", "--orphan", "unrelated")
    git("ggml", "commit", "-m", "another root")
    with pytest.raises(InputError, match="no common ancestor"):
        checkout.where_they_parted("master", None, "old")


def test_cmake_can_fetch_with_git_and_sees_no_repository_around_the_cache():
    ggml = make_checkout("ggml")
    for repository in ("dependency", "home"):
        git(".", "init", "--initial-branch=master", repository)
        git(repository, "commit", "--allow-empty", "-m", "first")
    with (ggml / "CMakeLists.txt").open("a") as file:
        file.write(f"""
            include(FetchContent)
            FetchContent_Declare(dependency GIT_REPOSITORY "{Path("dependency").resolve()}")
            FetchContent_MakeAvailable(dependency)
            execute_process(COMMAND git rev-parse HEAD OUTPUT_VARIABLE SEEN ERROR_QUIET
                WORKING_DIRECTORY ${{CMAKE_CURRENT_SOURCE_DIR}})
            set(COMMIT "${{SEEN}}" CACHE STRING "")
        """)
    sources = Checkout.around(ggml).working_tree("new")
    built = builds.BuildCache(Path("home/cache"), [], Listener()).build(sources)
    assert "COMMIT:STRING=\n" in (built / "CMakeCache.txt").read_text()
