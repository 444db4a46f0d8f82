"""Against the real libggml of the `ggml` extra."""

import shutil
from pathlib import Path

import pytest

from ggbench.backends.ggml.locate import default_library, find_library
from ggbench.harness import heat
from tests.helpers import QUICK, needs

pytestmark = needs("ggml")


def copy_of_the_build(folder):
    return shutil.copytree(default_library().parent, Path(folder, "deep", "bin")).resolve()


def test_ggml_agrees_with_the_reference_on_every_op(cli):
    result = cli("check --backend ggml --json")
    cases = result.json["cases"]
    assert [case for case in cases if case["status"] in ("wrong", "failed")] == []
    assert {case["op"] for case in cases if case["status"] == "passed"} == {c["op"] for c in cases}
    assert result.code == 0


def test_two_builds_race_each_with_its_own_files(cli, monkeypatch):
    old, new = copy_of_the_build("old"), copy_of_the_build("new")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(old))
    line = "add --shape 256x64 --ggml-lib old=old --ggml-lib new=new --rounds 2 --samples 2"
    result = cli(f"{line} --baseline build=new --fail-if-larger 50% --json")
    run = result.json
    for case, folder, name in zip(run["cases"], (old, new), ("old", "new"), strict=True):
        assert (case["backend"], case["build"], case["status"]) == ("ggml", name, "ok")
        assert case["library_path"] == str(folder / "libggml.so")
        assert [Path(file).parent for file in case["loaded_files"]] == [folder] * 3
        assert {"ggml", "ggml commit", "ggml features"} <= case["versions"].keys()
    assert [(c["baseline"], c["case"]) for c in run["comparisons"]] == [(1, 0)]
    assert (result.code, run["gate"]["passed"]) == (0, True)
    assert cli("check --ggml-lib new=new --op neg --dtype f32").code == 0


@pytest.mark.parametrize(("option", "mib"), [("", 96), ("--inplace", 64)])
def test_its_allocator_keeps_the_inputs_unless_asked_not_to(cli, option, mib):
    (case,) = cli(f"mul --shape 4096x2048 --backend ggml {option} {QUICK} --json").json["cases"]
    assert (case["status"], case["host_peak_bytes"] >> 20) == ("ok", pytest.approx(mib, abs=2))


def test_what_ggml_cannot_do_is_unsupported_and_one_axis_is_warned_of(cli):
    result = cli(f"add --size 1M --dtype f32,f32:f16 --backend ggml --threads 2 {QUICK} --json")
    assert (result.code, [c["status"] for c in result.json["cases"]]) == (0, ["ok", "unsupported"])
    assert "does not combine f32 with f16" in result.json["cases"][1]["reason"]
    assert "one-dimensional tensor to a single core" in result.message


def test_an_abort_is_a_failed_row_with_ggmls_own_message(cli):
    cases = cli(f"add --size 64 --dtype f32:f16,f32 --backend recklessggml {QUICK} --json").json[
        "cases"
    ]
    assert [case["status"] for case in cases] == ["failed", "ok"]
    assert "unsupported types" in cases[0]["reason"]


def test_bad_folders_are_refused_before_measuring(cli, monkeypatch):
    monkeypatch.setattr(heat.Heat, "run", lambda _: pytest.fail("something was measured"))
    Path("empty").mkdir()
    Path("broken").mkdir()
    Path("broken/libggml.so").write_text("not a library")
    for option, cause in [
        ("a=empty", "BUILD_SHARED_LIBS"),
        ("a=nowhere", "no folder"),
        ("a=broken", "does not load"),
        ("empty", "name and a value"),
        ("a=empty --ggml-lib a=broken", "twice"),
    ]:
        result = cli(f"add --size 1K --backend cpu --ggml-lib {option}")
        assert (result.code, cause in result.message) == (2, True)


def test_a_folder_with_different_builds_is_ambiguous():
    copy_of_the_build("tree/one")
    other = copy_of_the_build("tree/two")
    assert find_library(Path("tree")).name == "libggml.so"
    with (other / "libggml-cpu.so").open("ab") as file:
        file.write(b"changed")
    with pytest.raises(ValueError, match="several builds"):
        find_library(Path("tree"))
