"""Whole commands under --rounds auto, with chosen times in place of the clock's."""

import itertools
import os
import sys
from pathlib import Path

import pytest

from ggbench.measuring import measurement
from ggbench.measuring.round import Round
from ggbench.worker.result import Result
from tests.helpers import ROOT

ADD = "add --backend numpy"


@pytest.fixture
def timed(monkeypatch):
    """Takes the seconds of a call from a job and its round. Each round lasts one second."""

    def use(seconds):
        counts, now = {}, [0.0]

        def run(self, on_step):
            if self._choose_samples == 1:  # a round alone, whose times do not count
                self.results = {index: Result({}) for index in self.seats[0].jobs}
                return
            now[0], self.samples = now[0] + 1, 3
            for index, job in (each for seat in self.seats for each in seat.jobs.items()):
                count = next(counts.setdefault(index, itertools.count()))
                samples = [seconds(job, count) * (1 + 1e-4 * ((count + index) % 2))] * 3
                readings = {"samples_s": samples, "host_peak_bytes": 1 << 20, "verified": "full"}
                self.results[index] = Result(readings)

        monkeypatch.setattr(Round, "run", run)
        monkeypatch.setattr(measurement, "time", type("", (), {"monotonic": lambda: now[0]}))

    return use


def noisy_f16(job, count):
    return 1.1 ** (-1) ** count if job.settings.dtype == "f16" else 1


def rounds(result):
    return [len(case["samples_s"]) for case in result.json["cases"]]


def test_time_goes_only_to_what_is_undecided(cli, timed):
    timed(noisy_f16)
    result = cli(f"{ADD} --size 1K --dtype f32,bf16,f16 --max-time 20s --json")
    assert (rounds(result), result.json["settings"]["rounds"]) == ([20, 5, 20], 20)
    assert [c["verdict"] for c in result.json["comparisons"]] == ["same", "inconclusive"]


def test_when_time_runs_out_it_says_what_is_known_and_what_it_would_take(cli, timed):
    timed(noisy_f16)
    text = cli(f"{ADD} --size 1K --dtype f32,f16 --max-time 0.5m").text
    assert "It is no more than 5." in text
    assert "Time ran out. Deciding would take about" in text
    advised = text.partition("try --max-time ")[2].partition(",")[0]
    assert "is the same as" in cli(f"{ADD} --size 1K --dtype f32,f16 --max-time {advised}").text


def test_a_lone_case_and_a_number_of_rounds_are_fixed(cli, timed):
    timed(noisy_f16)
    assert rounds(cli(f"{ADD} --size 1K --dtype f16 --json")) == [5]
    assert rounds(cli(f"{ADD} --size 1K --dtype f32,f16 --rounds 7 --json")) == [7, 7]


def test_a_second_look_clears_a_disturbed_pair(cli, timed):
    def seconds(job, count):
        return (
            1.1 if count < 5 and (job.settings.dtype, job.case.work.elements) == ("f16", 8) else 1
        )

    timed(seconds)
    line = f"{ADD} --size 8,16,32 --dtype f32,f16 --fail-if-slower 5%"
    result = cli(line)
    assert (result.code, "in every case, f16 is about as fast" in result.text) == (0, True)
    assert rounds(cli("show --json")) == [10, 10, 5, 5, 5, 5]
    timed(seconds)
    cut = cli(f"{line} --max-time 15s")
    assert (cut.code, "unconfirmed" in cut.text, "Gate undecided" in cut.text) == (3, True, True)


def test_our_own_limit_leaves_no_difference_unconfirmed(cli, timed, monkeypatch):
    timed(lambda job, _: 1.1 if job.settings.dtype == "f16" else 1)
    monkeypatch.setattr(measurement.Measurement, "_share_of_time", lambda _: 1)
    result = cli(f"{ADD} --size 8,16,32 --dtype f32,f16 --json")
    assert rounds(result) == [10] * 6
    assert [c["verdict"] for c in result.json["comparisons"]] == ["slower"] * 3


def test_a_gate_judges_the_kernel_and_not_the_dtype(cli, timed):
    line = f"{ADD} --size 1K,2K --dtype f32,f16 --threads 1 --fail-if-slower 3% --kernel-file"
    kernel = f"mine={ROOT / 'examples/kernel_cpu.py'}"
    timed(lambda job, _: 3 if job.settings.dtype == "f16" else 1)
    assert cli(line, kernel).code == 0
    timed(lambda job, _: 2 if job.entry.build and job.case.work.elements == 2048 else 1)
    result = cli(f"{line} {kernel} -o out.md")
    assert result.code == 1
    assert "Gate failed: numpy:mine against numpy (2K f32) is 100.0% slower" in result.message
    assert "2K" in Path("out.md").read_text().partition("verdict")[2].splitlines()[2]


def test_a_gate_that_could_see_little_says_so(cli, timed):
    timed(noisy_f16)
    result = cli(f"{ADD} --size 1K --dtype f32,f16 --max-time 6s --fail-if-slower 3%")
    assert (result.code, "is not ruled out" in result.text) == (0, True)


def test_an_interval_without_meaning_is_put_in_words(cli, timed):
    timed(lambda job, count: noisy_f16(job, count) ** 10)
    text = cli(f"{ADD} --size 1K --dtype f32,f16 --rounds 2").text
    assert ("too wide to be of use" in text, "95%" in text) == (True, False)


def test_a_suite_has_names_bandwidth_and_a_conclusion(cli, timed):
    cases = {"residual": "add", "gate": "mul", "flip": "neg", "root": "sqrt"}
    tables = (f'[[case]]\nname = "{name}"\nop = "{op}"\n' for name, op in cases.items())
    Path("s.toml").write_text('size = "1K"\ndtype = "f32,f16"\n' + "".join(tables))
    timed(lambda job, _: 1 / 8 if (job.case.name, job.settings.dtype) == ("gate", "f16") else 1)
    result = cli("suite s.toml --backend numpy --op add,mul,neg")
    assert result.out.count("verdict") == 1
    assert [name for name in cases if name in result.out] == ["residual", "gate", "flip"]
    assert "bandwidth" in result.out
    assert "for gate, f16 is faster (8.00x as fast)" in result.text
    assert "for residual and flip, f16 is about as fast as f32" in result.text
    assert cli("suite s.toml --op div").code == 2


@pytest.mark.parametrize(
    "options", ["--max-time 0", "--max-time soon", "--max-time 5s --rounds 3", "--rounds often"]
)
def test_bad_limits_are_refused(cli, options):
    result = cli(f"{ADD} --dtype f32,f16 {options}")
    assert (result.code, options.split()[0] in result.err) == (2, True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")
def test_every_round_is_a_fresh_process_with_addresses_of_its_own(cli):
    Path("k.py").write_text(
        "import os\n"
        "def kernel(out, x):\n"
        "    print(os.getpid(), os.getppid(), out.ctypes.data, file=open('seen', 'a'))\n"
        "    out[...] = -x\n"
    )
    assert (
        cli("neg --size 1M --backend numpy --kernel-file k=k.py --rounds 6 --samples 1").code == 0
    )
    seen = map(str.split, Path("seen").read_text().splitlines())
    workers, parents, addresses = map(set, zip(*seen, strict=True))
    assert (len(workers), len(parents), str(os.getpid()) in parents) == (6, 1, False)
    assert len(addresses) > 1


def test_a_kernel_that_goes_wrong_in_a_later_round_is_caught(cli):
    Path("k.py").write_text(
        "from pathlib import Path\n"
        "is_later = Path('ran').exists()\n"
        "def kernel(out, x):\n"
        "    Path('ran').touch()\n"
        "    out[...] = -x\n"
        "    out.flat[-1] += is_later\n"
    )
    line = "neg --size 64K --backend numpy --kernel-file k=k.py --rounds 2 --samples 2 --json"
    assert [case["status"] for case in cli(line).json["cases"]] == ["ok", "wrong"]
