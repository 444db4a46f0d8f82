"""Builds of ggml in one process: each runs its own code, and a fault names its side."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest

from ggbench.backends.ggml.copying import copy_renamed
from ggbench.backends.ggml.locate import default_library
from tests.helpers import needs

pytestmark = needs("ggml")
RACE = "--backend ggml --threads 2 --rounds 3 --samples 5 --json"
# It takes the place of libggml-cpu, so that two builds differ only behind one and the same name.
FRONT = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include "ggml.h"

enum ggml_status ggml_graph_compute(struct ggml_cgraph* graph, void* plan) {
    static int calls, is_shared, has_met;
    if (!calls++) {
        Dl_info own;
        dladdr(&calls, &own);
        is_shared = !strstr(own.dli_fname, "ggml-cpu");
        has_met = is_shared && mkdir("met-NAME", 0700);
    }
    __typeof__(ggml_graph_compute)* real = dlsym(RTLD_NEXT, "ggml_graph_compute");
    enum ggml_status status = real(graph, plan);
    struct ggml_tensor* out = ggml_graph_node(graph, -1);
    PLANTED;
    return status;
}
"""


def build(name, planted):
    installed, folder = default_library().parent, Path(name).resolve()
    shutil.copytree(installed, folder)
    (folder / "libggml-cpu.so").rename(folder / "libggml-rest.so")
    Path("front.c").write_text(FRONT.replace("PLANTED", planted).replace("NAME", name))
    command = ["gcc", "-shared", "-fPIC", "front.c", f"-I{installed.parents[1] / 'include'}"]
    command += [f"-L{folder}", "-Wl,--no-as-needed,-rpath,$ORIGIN", "-lggml-rest", "-lggml-base"]
    subprocess.run([*command, "-o", folder / "libggml-cpu.so"], check=True)


def race(cli, planted, first="good", work="add --shape 64x4"):
    build("good", "")
    build("bad", planted)
    order = [first, *({"good", "bad"} - {first})]
    result = cli(f"{work} {RACE} " + " ".join(f"--ggml-lib {name}={name}" for name in order))
    return result, {case["build"]: case for case in result.json["cases"]}


@pytest.mark.parametrize("first", ["good", "bad"])
def test_a_planted_delay_is_in_its_own_sides_every_sample(cli, first):
    _, cases = race(cli, "if (is_shared) usleep(30000)", first)
    assert [case["shares"] for case in cases.values()] == ["tensors", "tensors"]
    assert (
        min(map(min, cases["bad"]["samples_s"])) >= 0.03 > min(map(min, cases["good"]["samples_s"]))
    )


@pytest.mark.parametrize("first", ["good", "bad"])
@pytest.mark.parametrize(
    ("planted", "status"),
    [
        ("((float*)out->data)[5] = 1", "wrong"),
        ("if (has_met) ((float*)out->data)[5] = 1", "wrong"),
        ("if (is_shared && !has_met) ((float*)out->data)[5] = 1", "wrong"),
        ("if (has_met && calls > 6) raise(SIGSEGV)", "failed"),
    ],
)
def test_a_planted_fault_costs_only_its_own_side(cli, first, planted, status):
    result, cases = race(cli, planted, first)
    assert (result.code, cases["bad"]["status"], cases["good"]["status"]) == (1, status, "ok")
    assert len(cases["good"]["samples_s"]) == 3


@pytest.mark.parametrize(
    "planted",
    [
        "if (is_shared) raise(SIGSEGV)",
        "if (is_shared) ((float*)out->data)[5] = 1",
        "if (has_met) ((float*)out->src[0]->data)[5] = 1e9",
    ],
)
def test_a_fault_that_may_come_from_sharing_blames_nobody(cli, planted):
    result, cases = race(cli, planted)
    assert "could not share a process" in result.message
    for case in cases.values():
        assert (case["status"], len(case["samples_s"])) == ("ok", 3)
        assert case["apart_because"] == "sharing one failed"


def test_weights_that_one_side_spoils_blame_nobody(cli):
    planted = "if (has_met && calls > 6) memset(out->src[0]->data, 0x11, 4096)"
    result, cases = race(cli, planted, work="mul-mat --shape 256x64 --dtype q4_0")
    assert (cases["good"]["status"], "could not share" in result.message) == ("ok", True)


def test_memory_is_each_sides_own(cli):
    _, cases = race(cli, "if (calls == 2) memset(malloc(64 << 20), 1, 64 << 20)")
    peaks = [cases[name]["host_peak_bytes"] >> 20 for name in ("good", "bad")]
    assert peaks[0] < 4 < 63 < peaks[1]


def test_repacked_weights_and_scratch_are_shared_and_verified(cli):
    _, cases = race(cli, "", work="mul-mat --shape 256x64 --dtype q4_0")
    assert {(c["status"], c["shares"], c["verified"]) for c in cases.values()} == {
        ("ok", "tensors", "full")
    }


def test_builds_that_cannot_share_say_why(cli):
    _, cases = race(cli, "", work="add --shape 64x4 --inplace")
    assert {(case["shares"], case["apart_because"]) for case in cases.values()} == {
        (None, "they work in place")
    }
    assert "separate processes, because they work in place" in cli("show").text


def test_copies_keep_their_own_static_variables(tmp_path):
    source = 'inline int& n() { static int n; return n; } extern "C" int next() { return ++n(); }'
    Path("counter.cpp").write_text(source)
    subprocess.run(["g++", "-shared", "-fPIC", "counter.cpp", "-o", "libggml.so"], check=True)
    copies = (copy_renamed([Path("libggml.so")], tmp_path)[0] for _ in range(2))
    assert [ctypes.CDLL(str(copy)).next() for copy in copies] == [1, 1]
