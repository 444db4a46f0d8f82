import math
import shlex
from pathlib import Path

import pytest
import scipy.stats
from msgspec.structs import replace

from ggbench.files import content_hash
from ggbench.records.stats import unpaired_ratio
from tests.runs import case, save, sized

MIB = 1 << 20


def pairs(result):
    return [(c["baseline"], c["case"]) for c in result.json["comparisons"]]


def test_the_unpaired_interval_is_welchs_widened_by_the_drift():
    old, new = [1.0, 1.1, 0.95], [1.4, 1.2, 1.5, 1.25]
    logs = ([math.log(t) for t in times] for times in (new, old))
    low, high = scipy.stats.ttest_ind(*logs, equal_var=False).confidence_interval()
    ratio = unpaired_ratio([[t] for t in old], [[t] for t in new], 0.1, 0.1)
    assert ratio.interval == pytest.approx((math.exp(low) / 1.1, math.exp(high) * 1.1))


def test_bare_compare_takes_the_two_latest_and_offers_one_command_for_both(cli):
    save(case(9.0))
    save(case(0.2))
    save(case(0.1, dtype="f16", host_peak_bytes=case().host_peak_bytes // 2))
    (comparison,) = cli("compare --json").json["comparisons"]
    assert (comparison["verdict"], comparison["paired"]) == ("faster", False)
    assert (comparison["time_ratio"], comparison["memory_ratio"]) == pytest.approx((0.5, 0.5))
    offered = cli("compare").out.splitlines()[-1]
    assert offered == "  ggbench add --dtype f32,f16 --backend cpu --shape 500M"


@pytest.mark.parametrize(
    "line",
    [
        "pool2d --shape 64x64x2 --mode max --kernel 3x2 --stride 1 --padding 1x0",
        "cont --shape 8x4x2 --permute 1,2,0,3",
        "cont --shape 8x4 --permute 0,1,2,3",
        "mul --shape 8x4 --b-shape 1x4 --inplace",
        "expr '-tanh(a*b+c)' --shape 8x4 --input c=8 --fusion off",
    ],
)
def test_the_offered_command_measures_the_same_cases(cli, line):
    def planned(command):
        run = cli(f"{command} --dry-run --json").json
        keys = ("op", "shape", "params", "dtype", "inplace", "fusion")
        return [{key: found[key] for key in keys} for found in run["cases"]]

    wanted = planned(f"{line} --dtype f32,f16 --backend cpu")
    for fields in wanted:
        save(case(**fields, elements=math.prod(fields["shape"])))
    offered = shlex.split(cli("compare").out.splitlines()[-1])
    assert planned(shlex.join(offered[1:])) == wanted


def test_drift_is_not_taken_for_change(cli):
    save(case(0.100))
    save(case(0.108))
    text = cli("compare").text
    assert "is inconclusive: 0.926x as fast" in text
    assert "widened by 10%" in text
    assert cli("compare --drift 0% --json").json["comparisons"][0]["verdict"] == "slower"


def test_equal_settings_pair_first_and_the_rest_is_listed(cli):
    old = save(case(), case(dtype="f16"), sized(64), sized(8, status="unsupported"), label="old")
    environment = replace(old.environment, processor="Other")
    save(
        case(dtype="f16"),
        case(),
        case(dtype="bf16"),
        sized(8),
        label="new",
        environment=environment,
    )
    result = cli("compare old new --json")
    assert pairs(result) == [(1, 4), (0, 5)]
    assert (result.json["one_sided"], result.json["status_changes"]) == (
        [2, 6],
        [{"baseline": 3, "case": 7}],
    )
    assert result.json["environment_differences"] == {
        "processor": [old.environment.processor, "Other"]
    }
    text = cli("compare old new").text
    for part in (
        "Only in old: 64 f32",
        "Only in new: 500M bf16",
        "unsupported in old, but ok in new",
    ):
        assert part in text


def test_three_runs_and_a_chosen_baseline(cli):
    for dtype in ("f32", "f16", "bf16"):
        save(case(dtype=dtype), label=f"in {dtype}")
    line = "compare 'in f32' 'in f16' 'in bf16' --json"
    assert pairs(cli(line)) == [(0, 1), (0, 2)]
    assert pairs(cli(f"{line} --baseline dtype=half")) == [(1, 0), (1, 2)]
    assert cli(f"{line} --baseline 'label=in bf16'").json["runs"][0]["label"] == "in bf16"
    assert "There are: backend=cpu" in cli(f"{line} --baseline backend=torch").message


@pytest.mark.parametrize(
    ("new", "options", "finding"),
    [
        ({"time_s": 0.12}, "--fail-if-slower 5%", "slower"),
        ({"time_s": 0.12}, "--fail-if-slower 25%", None),
        ({"time_s": 0.104}, "--fail-if-slower 5", None),
        ({"time_s": 0.108}, "--fail-if-slower 5% --fail-if-inconclusive", "inconclusive"),
        ({"time_s": 0.1}, "--fail-if-slower 15% --fail-if-inconclusive", None),
        ({"time_s": 0.1}, "--fail-if-inconclusive", "inconclusive"),
        ({"host_peak_bytes": 6400 * MIB}, "--fail-if-larger 5%", "larger"),
        ({"host_peak_bytes": 6200 * MIB}, "--fail-if-larger 5%", None),
        ({"status": "wrong"}, "--fail-if-larger 5%", "broken"),
        ({"status": "unsupported"}, "--fail-if-slower 5%", "broken"),
    ],
)
def test_the_gate(cli, new, options, finding):
    save(case(0.1))
    save(case(**new))
    result = cli(f"compare {options} --json")
    assert [found["kind"] for found in result.json["gate"]["findings"]] == [finding] * bool(finding)
    assert result.code == bool(finding)
    straddled = options in ("--fail-if-slower 25%", "--fail-if-slower 5")
    text = cli(f"compare {options}").text
    assert text.startswith("Failed" if finding else "Passed")
    assert ("is not ruled out" in text) == straddled


def test_the_smallest_detectable_slowdown_is_the_one_that_trips_the_gate(cli):
    save(case(0.1), label="old")
    save(case(0.1))
    smallest = cli("compare --fail-if-slower 5% --json").json["gate"][
        "smallest_detectable_slowdown"
    ]
    for factor, code in ((0.999, 3), (1.001, 1)):
        save(case(0.1 * (1 + smallest) * factor))
        assert cli("compare old latest --fail-if-slower 5%").code == code


def test_an_interrupted_run_does_not_pass(cli):
    save(case(), sized(64))
    save(case(), complete=False)
    assert cli("compare --fail-if-slower 5%").code == 1
    assert cli("compare --fail-if-slower 5% --allow-missing").code == 1


@pytest.mark.parametrize(
    ("new", "option", "cause"),
    [
        ({"rounds": 1}, "5%", "could never fail"),
        ({}, "0.05", "percentage or a ratio"),
        ({}, "nan", "such as 5%"),
    ],
)
def test_a_gate_that_cannot_judge_is_an_error(cli, new, option, cause):
    save()
    save(case(**new))
    result = cli(f"compare --fail-if-slower {option}")
    assert (result.code, cause in result.message) == (2, True)


def test_backends_stay_paired_when_the_threads_changed(cli):
    for threads in (4, 8):
        save(case(threads=threads), case(backend="torch", threads=threads))
    assert pairs(cli("compare --json")) == [(0, 2), (1, 3)]


def test_a_new_wrong_case_trips_the_gate(cli):
    save()
    save(case(), sized(64, status="wrong"))
    assert cli("compare --fail-if-slower 5%").code == 1


def test_latest_cannot_stand_in_for_a_run_that_was_never_saved(cli):
    save(label="old")
    assert cli("compare old latest --fail-if-slower 5%").code == 2


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {}),
        ({"inplace": False}, {"inplace": True}),
        ({"build": "a", "library_path": "k.py"}, {"build": "b", "library_path": "k.py"}),
        ({}, {"build": "mine", "library_path": "gone.py"}),
        ({}, {"build": "mine", "library_path": "k.py", "file_hashes": {"k.py": "edited since"}}),
    ],
)
def test_no_command_is_offered_that_would_measure_only_one_side(cli, old, new):
    Path("k.py").touch()
    save(case(**old))
    save(case(**new))
    text = cli("compare").text
    assert ("widened by 10%" in text, "measure them together" in text) == (True, False)


def test_two_kernel_files_that_still_exist_are_offered_together(cli):
    for name in "ab":
        (path := Path(f"{name}.py")).write_text(name)
        hashes = {path.name: content_hash(path)}
        save(case(build=name, library_path=path.name, file_hashes=hashes))
    assert cli("compare").text.endswith("--kernel-file a=a.py --kernel-file b=b.py")


@pytest.mark.parametrize(
    ("work", "is_same"),
    [
        ({"op": "add"}, True),
        ({"op": "mul", "params": {"b_shape": [64, 1, 1, 1]}}, True),
        ({"op": "expr", "params": {"expr": "silu(a)*b"}}, True),
        ({"op": "expr", "params": {"expr": "rms_norm(a)*b"}}, False),
        ({"op": "rms-norm"}, False),
    ],
)
def test_one_row_pairs_with_as_many_elements_in_rows_if_the_op_is_elementwise(cli, work, is_same):
    save(sized(4 * MIB, **work))
    save(case(shape=[4096, 1024, 1, 1], elements=4 * MIB, **work))
    result = cli("compare --fail-if-slower 5%")
    assert result.code == (0 if is_same else 1)
    assert ("The shapes differ: 4M in earlier and 4096x1024 in later" in result.text) == is_same


def test_an_equal_shape_is_preferred_to_an_equal_count(cli):
    rows = case(shape=[4096, 1024, 1, 1], elements=4 * MIB)
    save(sized(4 * MIB), rows)
    save(rows)
    assert pairs(cli("compare --json")) == [(1, 2)]
