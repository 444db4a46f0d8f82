"""Each sentence of a conclusion follows from the figures."""

import csv
import html
import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from ggbench.records.case import derive_figures
from ggbench.reports import colours
from tests.runs import case, save_compared, yardstick

M = 1 << 20
ERRORS = {"f32": 3e-8, "f16": 3e-4, "bf16": 2e-3}


def op(name, size_m, dtype, gbs, **fields):
    """A case that moves its bytes at `gbs`. Up to 16 MiB fit in the cache."""
    elements = size_m * M
    size_bytes = 3 * elements * (4 if dtype == "f32" else 2)
    own = {"op": name, "dtype": dtype, "shape": [4096, elements // 4096, 1, 1]}
    own |= dict.fromkeys(("bytes_moved", "planned_bytes", "host_peak_bytes"), size_bytes)
    own |= {"elements": elements, "flops": elements, "error": ERRORS[dtype]}
    own["fits_in_cache"] = size_bytes <= 16 * M
    made = case(size_bytes / gbs / 1e9, **own | fields)
    derive_figures(made)
    return made


def pair(name, size_m, f32_gbs, f16_gbs, **fields):
    return [op(name, size_m, "f32", f32_gbs, **fields), op(name, size_m, "f16", f16_gbs, **fields)]


def three_ops(slowdown=1, **fields):
    rates = {"add": (30, 27), "silu": (24, 12), "gelu": (22, 11.5)}
    return [
        each
        for name, (wide, narrow) in rates.items()
        for size_m in (1, 64)
        for each in pair(name, size_m, wide / slowdown, narrow / slowdown, **fields)
    ]


def text_of(page):
    body = Path(page).read_text(encoding="utf-8").partition("</style>")[2].partition("<details")[0]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())


FINDINGS = [
    "Time: for add at 64M, f16 is faster (1.80x as fast). "
    "Both sides are bound by memory, and f16 moves fewer bytes.",
    "Time: for add at 1M, f16 is faster (1.80x as fast). "
    "The tensors fit in the cache, so memory is not the limit.",
    "Time: for silu and gelu, f16 is about as fast as f32 (1.00x to 1.05x). "
    "f16 is bound by arithmetic, not by memory.",
    "Memory: in every case, f16 takes half the memory of f32.",
    "Error: in every case, f16 has an error of up to 3.0e-04, against 3.0e-08 for f32. "
    "That is about 3 right digits instead of 7.",
]


def test_the_terminal_markdown_and_the_page_share_the_findings(cli):
    save_compared(*three_ops(), label="nightly")
    cli("report")
    for text in (cli("show").text, cli("show --format md").text, text_of("report.html")):
        assert [finding for finding in FINDINGS if finding not in text] == []
        assert text.count("Time:") == 3
    assert text_of("report.html").startswith("f16 against f32 nightly")


@pytest.mark.parametrize(
    ("cases", "cause"),
    [
        (pair("add", 64, 30, 30), "Both sides are bound by memory, and f16 moves fewer bytes."),
        (pair("add", 64, 30, 15), "f16 is bound by arithmetic, not by memory."),
        (pair("add", 64, 30, 15)[::-1], "f16 is bound by arithmetic, not by memory."),
        (pair("add", 1, 30, 15), "The tensors fit in the cache, so memory is not the limit."),
        (pair("add", 1, 30, 3), "f16 is bound by arithmetic, not by memory."),
        (pair("add", 1, 30, 30, rounds=1), None),
        (pair("add", 2, 30, 60), "Only f16 fits in the cache."),
        (pair("add", 64, 30, 22), None),  # neither one nor the other
        (pair("add", 64, 30, 15, flops=0), None),  # there is no arithmetic
        (pair("add", 64, 5, 5, ceiling_gbs=30), None),  # far from what memory can do
        (pair("add", 64, 30, 30, fits_in_cache=None), None),
        ([op("add", 64, "f32", 30), op("add", 64, "f32", 15, backend="numpy")], None),
    ],
)
def test_a_cause_is_given_only_where_the_figures_show_it(cli, cases, cause):
    save_compared(*cases)
    said = re.findall(r"[^.]* (?:bound by|fits? in the cache)[^.]*\.", cli("show").text)
    assert [sentence.strip() for sentence in said] == ([cause] if cause else [])


def test_what_behaves_differently_is_named(cli):
    cases = three_ops()
    cases[3] = replace(cases[3], host_peak_bytes=cases[2].host_peak_bytes * 2, error=0.02)
    save_compared(*cases)
    text = cli("show").text
    assert "Memory: for add at 64M, f16 takes twice the memory of f32." in text
    assert "Memory: for add at 1M, and for silu and gelu, f16 takes half" in text
    assert "Error: for add at 64M, f16 has an error of 2.0e-02" in text


def test_a_setting_that_makes_the_difference_is_named(cli):
    ours = [*pair("add", 64, 30, 30), *pair("mul", 64, 30, 30)]
    theirs = [*pair("add", 64, 20, 1, backend="numpy"), *pair("mul", 64, 20, 1, backend="numpy")]
    save_compared(*ours, *theirs)
    text = cli("show").text
    assert "every op with cpu, f16 is faster (2.00x" in text
    assert "with numpy, f16 is slower (0.100x" in text
    assert "with f16, numpy is slower (0.0333x" in text


def test_noise_is_not_called_about_as_fast(cli):
    cases = three_ops()
    uneven = [[time_s * factor] * 3 for time_s in [cases[6].median_s] for factor in (0.7, 1, 1.4)]
    cases[7] = replace(cases[7], samples_s=uneven, heats=[0, 1, 2])
    derive_figures(cases[7])
    save_compared(*cases)
    assert re.search(
        r"silu at 64M, nothing is proven, but f16 seems \S+ as fast. Memory:", cli("show").text
    )


@pytest.mark.parametrize("options", ["", "--baseline dtype=f32"])
def test_a_report_of_repeated_runs_pools_their_contrast(cli, options):
    save_compared(*three_ops(), label="monday")
    save_compared(*three_ops(slowdown=1.4), label="tuesday")
    assert cli(f"report --all {options} --title 'f16 <for> inference'").code == 0
    text = text_of("report.html")
    assert text.startswith("f16 <for> inference")
    assert [finding for finding in FINDINGS if finding not in text] == []
    assert ("are pooled" in text, "tuesday against" in text) == (True, False)
    assert "12 cases changed in time between the runs, by up to 1.40x" in text


def test_a_pooled_page_shows_the_times_of_an_idle_run_and_survives_an_odd_one(cli):
    save_compared(*pair("add", 64, 30, 30), yardstick=yardstick())
    save_compared(*pair("add", 64, 10, 10), yardstick=yardstick(3, waiting=0.5))
    save_compared(op("add", 64, "bf16", 30))
    cli("report --all")
    assert text_of("report.html").startswith("f16 against f32")
    assert "f32 26.8 ms" in text_of("report.html")


def test_a_wrong_case_is_not_one_of_every_case(cli):
    cases = three_ops()
    cases[7] = case(status="wrong", op="silu", dtype="f16", shape=cases[7].shape, elements=64 * M)
    save_compared(*cases)
    text = cli("show").text
    assert ("not counted: silu" in text, "in every case" in text) == (True, False)


def test_pooling_weighs_every_run(cli):
    for f16_gbs in (30, 30, 15):
        save_compared(*pair("add", 64, 30, f16_gbs))
    cli("report --all")
    assert f"{2 ** (2 / 3):.2f}x as fast" in text_of("report.html")


def test_runs_of_different_code_are_compared_and_not_pooled(cli):
    save_compared(*three_ops(versions={"ggml": "1"}), label="old")
    save_compared(*three_ops(slowdown=2, versions={"ggml": "2"}), label="new")
    cli("report old new")
    assert text_of("report.html").startswith("new against old")
    assert "in every case, new is slower (0.500x as fast)" in text_of("report.html")


def test_the_page_has_a_panel_for_each_op_in_the_dtypes_colours(cli):
    save_compared(*three_ops())
    cli("report --op add,gelu")
    page = Path("report.html").read_text(encoding="utf-8")
    assert re.findall("<h2>(.*?)</h2>", page) == ["add", "gelu"]
    bars = re.findall(r"width: ([\d.]+)%; background: (#\w+)", page)[:6]
    f32, f16 = map(colours.of_dtype, ("f32", "f16"))
    assert [(float(width), colour) for width, colour in bars] == [
        *((100, f32), (100, f32), (16.4, f32)),
        *((55.6, f16), (50, f16), (60.9, f16)),
    ]


@pytest.mark.parametrize("order", [["f32", "f16"], ["bf16", "f16"]])
@pytest.mark.parametrize("sizes", [[64], [1, 8, 64]])
def test_a_plot_gives_a_dtype_its_own_colour(cli, order, sizes):
    save_compared(*(op("add", size, dtype, 30) for size in sizes for dtype in order))
    cli("show --plot run.svg")
    drawn = [name for name in ERRORS if colours.of_dtype(name) in Path("run.svg").read_text()]
    assert sorted(drawn) == sorted(order)


def test_the_summary_has_units_the_baseline_by_name_and_the_printed_speed(cli):
    save_compared(*pair("add", 64, 30, 27), label="=nightly")
    baseline, row = csv.DictReader(cli("export --summary").out.splitlines())
    assert baseline["baseline"] == ""
    assert row | {"date (UTC)": ""} == {
        "run": "'=nightly",
        "date (UTC)": "",
        "op": "add",
        "size": "64M (4096x16384)",
        "dtype": "f16",
        "backend": "cpu",
        "time (ms)": "14.9",
        "bandwidth (GB/s)": "27.0",
        "peak memory (MiB)": "384",
        "error": "0.0003",
        "baseline": "f32",
        "speed (x baseline)": "1.8",
        "verdict": "faster",
    }
    assert cli("export --summary --samples").code == 2
