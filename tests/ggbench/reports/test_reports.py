import csv
import html
import io
import json
import os
import re
import shutil
import statistics
import subprocess
from functools import partial
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from ggbench.records.pairing import compare_in_run
from ggbench.records.store import Store
from ggbench.reports import plots
from tests.helpers import ROOT
from tests.runs import FIXTURES, case, save, sized

HOSTILE = "=1+1 [bold]a[/x] |*b*| <img src=x onerror=alert(1)> $\\frac$ `c` größe"


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.mark.parametrize("extension", ["txt", "md", "csv"])
def test_formats_match_their_snapshots(cli, extension):
    cli(f"show -o shown.{extension}", FIXTURES / "schema-1.json")
    assert Path(f"shown.{extension}").read_text() == (FIXTURES / f"shown.{extension}").read_text()


def test_a_wide_table_fits_80_columns(cli):
    shape = {"shape": [16384, 32000, 1, 1], "dtype": "bf16:f32", "ceiling_share": 1.05}
    save(
        case(**shape),
        case(backend="numpy", threads=1, fits_in_cache=True),
        case(status="unsupported"),
    )
    out = cli("show").out
    assert max(map(len, out.splitlines())) <= 80
    assert ("105%" in out, "* The tensors fit in the last-level cache" in out) == (True, True)


def test_csv_has_the_same_columns_whatever_the_ops(cli):
    save(case(0.1 + 1e-12))
    save(case(op="pool2d", params={"mode": "max", "kernel": [2, 2]}, status="failed"))
    cli("export --all -o all.csv")
    text = Path("all.csv").read_text()
    assert len({len(row) for row in csv.reader(io.StringIO(text))}) == 1
    add, pool = rows(text)
    assert (float(add["median_s"]), add["vram_peak_bytes"]) == (0.1 + 1e-12, "")
    assert (pool["params"], pool["median_s"]) == ("mode=max kernel=2x2", "")


def test_samples_are_one_row_each(cli):
    run = save(case(rounds=2))
    found = [
        (row["round"], row["sample"], float(row["time_s"]))
        for row in rows(cli("export --samples").out)
    ]
    samples = run.cases[0].samples_s
    assert found == [(str(r), str(s), samples[r][s]) for r in range(2) for s in range(3)]
    assert len(cli("export --samples --json").json["samples"]) == 6


def test_labels_stay_text(cli):
    save(label=HOSTILE)
    assert HOSTILE in cli("show").text
    cli("export -o out.csv")
    assert rows(Path("out.csv").read_text(encoding="utf-8-sig"))[0]["label"] == f"'{HOSTILE}"
    rendered = MarkdownIt().enable("table").render(cli("export --format md").out)
    assert not re.search("<(img|em)", rendered)
    assert HOSTILE in html.unescape(rendered)
    assert cli("show --plot out.svg").code == 0


def test_control_characters_in_a_foreign_file_never_reach_the_terminal(cli):
    save(label="a\x1b[2Jb")
    for line in ("list", "show", "export"):
        out = cli(line).out
        assert ("[2Jb" in out, "\x1b" in out) == (True, False)


@pytest.mark.parametrize("name", ["out.csv", "out.json", "out.md", "out.html"])
def test_home_folders_are_abbreviated_in_what_is_shared(cli, name):
    path = "/home/ada/ggml/libggml.so"
    save(case(library_path=path), command=f"ggbench add --ggml-lib a={path} -o {Path.home()}/x")
    cli(f"{'report' if name == 'out.html' else 'export'} -o {name}")
    text = Path(name).read_text()
    assert ("~/ggml/libggml.so" in text, "/home/ada" in text, f"{Path.home()}/x" in text) == (
        True,
        False,
        False,
    )


def test_a_failed_export_leaves_the_file_as_it_was(cli, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    save()
    Path("out.csv").write_text("before")
    monkeypatch.setattr(os, "fsync", full)
    assert (cli("export -o out.csv").code, cli("export nothing -o out.csv").code) == (2, 2)
    assert (Path("out.csv").read_text(), sorted(p.name for p in Path().iterdir())) == (
        "before",
        ["out.csv", "results"],
    )


def test_plots_are_bars_or_a_sweep_with_the_caches_marked(cli):
    save(case(), case(dtype="f16", status="wrong"))
    save(*(sized(4**power) for power in range(5, 14)), case())
    cli("compare --plot bars.PNG")
    cli("show --plot sweep.svg")
    assert Path("bars.PNG").read_bytes().startswith(b"\x89PNG")
    assert all(text in Path("sweep.svg").read_text() for text in ("working set", "L3 32 MiB"))
    assert cli("show --plot out.jpg").code == 2


def test_any_measuring_command_writes_the_page(cli):
    cli("add --size 1K --dtype f32,f16 --backend numpy --rounds 2 --samples 2 -o x.html")
    page = Path("x.html").read_text(encoding="utf-8")
    assert "<h1>f16 against f32</h1>" in page
    assert page.index("as fast") < page.index("<figure>") < page.index("<details>")


@pytest.mark.parametrize("name", ["out.txt", "out.md", "out.csv", "out.html"])
def test_warnings_stay_visible_when_runs_are_compared(cli, name):
    save(warnings=["the fan fell off"])
    save()
    cli(f"compare -o {name}")
    assert "the fan fell off" in Path(name).read_text(encoding="utf-8")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_fits_a_phone_and_shows_its_pictures_in_a_browser(cli, tmp_path):
    save(case(), sized(64), sized(128), label=HOSTILE)
    save(
        *(
            make(dtype="f16", time_s=0.05)
            for make in (case, partial(sized, 64), partial(sized, 128))
        )
    )
    cli("compare -o report.html")
    page = Path("report.html").read_text(encoding="utf-8")
    assert not re.search(r"""(src|href)=["'](?!data:|#)|<script""", page)
    probe = """<iframe width="360" srcdoc="PAGE" onload="
        const page = this.contentDocument, root = page.documentElement;
        const folded = page.querySelectorAll('details:not([open])');
        folded.forEach(details => details.open = true);
        const drawn = [...page.images].filter(image => image.naturalWidth > 0);
        const dots = page.querySelectorAll('.track .dot');
        document.title = [folded.length, drawn.length, dots.length,
            root.scrollWidth <= root.clientWidth, page.body.innerText]"></iframe>"""
    Path("probed.html").write_text(
        f"<meta charset=utf-8>{probe}".replace("PAGE", html.escape(page)), encoding="utf-8"
    )
    quiet = ["background-networking", "component-update", "sync", "gpu", "quic"]
    command = ["chromium", "--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet)]
    command += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command += ["--dump-dom", (tmp_path / "probed.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120).stdout
    seen = html.unescape(re.search("<title>(.*?)</title>", dom, re.S)[1])
    assert seen.startswith("3,4,3,true,")
    assert (HOSTILE in seen, "is faster (2.00x as fast)" in seen) == (True, True)


def with_escape_codes(data, key=None):
    if isinstance(data, dict):
        return {name: with_escape_codes(value, name) for name, value in data.items()}
    if isinstance(data, list):
        return [with_escape_codes(item, key) for item in data]
    is_a_choice = key in ("status", "verdict", "verified", "verify", "created", "kind")
    return f"{data}\x1b[2J\x9b" if isinstance(data, str) and not is_a_choice else data


@pytest.mark.parametrize("name", ["demo", "model", "studies/review-wrong"])
def test_escape_codes_in_any_field_come_out_as_text(cli, name):
    run = json.loads((ROOT / f"results/reference/{name}.json").read_text())
    Path("run.json").write_text(json.dumps(with_escape_codes(run)))
    compare = ["compare run.json run.json"] if run["cases"] else []
    for command in ("show run.json", "list --results-dir .", *compare):
        for format_name in ("table", "json", "csv", "md"):
            result = cli(f"{command} --format {format_name}")
            assert (result.code, re.findall("[\x1b\x9b]", result.out + result.err)) == (0, [])


def save_rounds(baseline_s, case_s, ops=("add",)):
    """A run in which f16 took turns with f32, with one time for each round."""
    cases = []
    for op in ops:
        for dtype, times in (("f32", baseline_s), ("f16", case_s)):
            steady = case(statistics.median(times), len(times), op=op, dtype=dtype)
            median_s = statistics.median(times)
            rate = steady.bytes_moved / median_s / 1e9
            samples = [[time] for time in times]
            cases.append(replace(steady, samples_s=samples, median_s=median_s, bandwidth_gbs=rate))
    comparisons = [compare_in_run(cases, (n, n + 1), True) for n in range(0, len(cases), 2)]
    Store(Path("results")).save(replace(save(*cases), comparisons=comparisons))


@pytest.mark.parametrize("ops", [["add"], ["add", "sub", "mul"]])
@pytest.mark.parametrize(("case_s", "is_marked"), [([0.2, 0.9, 0.2], True), ([0.4] * 3, False)])
def test_times_that_contradict_their_speed_are_marked(cli, ops, case_s, is_marked):
    save_rounds([0.2] * 3, case_s, ops)
    for format_name in ("table", "md"):
        text = cli(f"show --format {format_name}").text
        assert ("200?" in text, "These times cannot be trusted" in text) == (is_marked, is_marked)


@pytest.mark.parametrize("ops", [["add"], ["add", "sub"]])
def test_a_wide_interval_is_drawn_as_a_bar_that_runs_off_the_edge(cli, monkeypatch, ops):
    figures = []
    monkeypatch.setattr(plots.Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    save_rounds([0.2, 0.2], [0.1, 0.5], ops)
    cli("compare latest --plot out.png")
    axes = figures[0].axes[0]
    (_, _), (end, _) = axes.collections[-1].get_segments()[0]
    assert end == pytest.approx(axes.get_xlim()[1])
    assert ">" in [line.get_marker() for line in axes.lines]


def test_on_the_page_a_wide_interval_runs_off_only_the_edge_that_it_passes(cli, monkeypatch):
    monkeypatch.setattr(plots.Figure, "savefig", lambda *_, **__: None)
    save_rounds([0.2] * 3, [0.01, 0.02, 0.04])
    assert '<i class="range off-right"' in cli("show --format html").out
