import csv
from dataclasses import replace
from pathlib import Path

import pytest

from ggbench import load
from ggbench.backends import registry
from ggbench.backends.ggml.locate import default_library
from tests.ggbench.cases.test_models import TINY, write
from tests.ggbench.measuring.test_stopping import timed  # noqa: F401
from tests.helpers import needs


def test_a_real_run_with_no_peer_installed(cli, monkeypatch):
    monkeypatch.setattr(registry, "AUTO_ORDER", ("cpu",))
    write("tiny.gguf")
    run = cli("model tiny.gguf --context 64 --rounds 1 --samples 2 --json").json
    (estimate,), cases = run["estimates"], run["cases"]
    assert {(case["status"], case["backend"]) for case in cases} == {("ok", "cpu")}
    seconds = sum(case["count"] * case["median_s"] for case in cases)
    assert estimate["tokens_per_s"] == pytest.approx(1 / seconds)
    named = {case["name"]: case["count"] for case in cases}
    assert (named["attention queries, attention output"], named["attention softmax"]) == (4, 2)


@needs("ggml")
def test_the_answer_comes_first_in_every_format(cli, timed):  # noqa: F811
    timed(lambda job, n: job.graph.bytes_moved / 1e10 * (1 + n / 100))
    write("tiny.gguf", name="<b>[red]=1")
    result = cli("model tiny.gguf --dtype file,f16 --batch 1,16 --context 64 --plot shares.svg")
    run = load()
    own, wide, *_ = run.estimates
    assert own.interval[0] < own.tokens_per_s < own.interval[1]
    assert wide.tokens_per_s < own.tokens_per_s
    assert [(e.dtype, e.batch) for e in run.estimates] == [
        (d, n) for n in (1, 16) for d in ("file", "f16")
    ]
    assert result.out.index("tokens/s") < result.out.index("where the time goes")
    for words in ("<b>[red]=1 (llama,", "on ggml", "ops timed alone", "accuracy", "█"):
        assert words in result.text
    assert cli("show").out.startswith(result.out)
    assert ("█" in cli("show --format md").out, "<b>" in cli("show --format md").out) == (
        True,
        False,
    )
    page = cli("show --format html").out
    assert ('class="stack"' in page, "<b>" in page) == (True, False)
    rows = [*csv.DictReader(cli("show --format csv").out.splitlines())]
    assert sum(float(row["share"]) for row in rows) == pytest.approx(4)
    assert "feed-forward" in Path("shares.svg").read_text()


@needs("ggml")
def test_a_patch_is_worth_tokens_per_second(cli, timed):  # noqa: F811
    timed(lambda job, n: 1e-3 if job.entry.build == "new" else 2e-3)
    builds = " ".join(f"--ggml-lib {name}={default_library()}" for name in ("old", "new"))
    assert "2.00x (2.00 to 2.00)" in cli(f"model {write('tiny.gguf')} {builds} --context 8").text


@pytest.mark.parametrize(("rows", "has_total"), [(8, True), (4096, False)])
def test_what_no_op_uses_is_listed_and_much_of_it_gives_no_total(cli, timed, rows, has_total):  # noqa: F811
    timed(lambda job, n: 1e-3)
    write("odd.gguf", TINY.shapes | {"blk.1.ssm_in.weight": (256, rows)})
    text = cli("model odd.gguf --context 64 --rounds 1").text
    (estimate,) = load().estimates
    assert (estimate.unaccounted, "ssm_in.weight" in text) == ({"ssm_in.weight": 272 * rows}, True)
    assert (bool(estimate.tokens_per_s), "too much for a total" not in text) == (has_total,) * 2


def test_attention_that_we_do_not_know_is_not_lost_among_unused_experts(cli, timed):  # noqa: F811
    timed(lambda job, n: 1e-3)
    experts = replace(TINY, experts=256, experts_used=1, feed_forward=64)
    shapes = {name.replace("attn_k.", "attn_kv_b."): s for name, s in experts.shapes.items()}
    shapes = {name: (256, 32) if "attn_" in name and s[1:] else s for name, s in shapes.items()}
    cli(f"model {write('mla.gguf', shapes, keys=experts.keys)} --context 64 --rounds 1")
    (estimate,) = load().estimates
    assert sum(estimate.unaccounted.values()) < 0.01 * estimate.weight_bytes
    assert (estimate.tokens_per_s, estimate.fits) == (None, None)
    assert "model tiny" in cli("list").out


def test_another_dtype_replaces_only_the_matrices_whose_rows_allow_it(cli):
    shapes = {k: tuple(480 if n == 512 else n for n in v) for k, v in TINY.shapes.items()}
    run = cli(f"model {write('m.gguf', shapes)} --dtype q4_K --context 64 --dry-run --json").json
    dtypes = {case["name"]: case["dtype"] for case in run["cases"]}
    assert (dtypes["feed-forward down"], dtypes["output logits"]) == ("q8_0", "q4_K")
    assert "2 of 16 matrices keep their own type" in run["model"]["notes"][0]


def test_a_model_need_not_fit(cli):
    result = cli("model llama-3-70b --dtype f32 --context 1K --dry-run")
    assert (result.code, "262.8 GiB 320 MiB no" in result.text) == (0, True), result.out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("llama-3-7b", "Did you mean"),
        ("absent.gguf", "is no file"),
        ("llama-3-8b --dtype file", "is built in"),
        ("llama-3-8b --dtype Q4_K_M", "mostly q4_K"),
        ("llama-3-8b --batch 512 --context 64", "Raise --context to 512"),
        ("llama-3-8b --kv-dtype q4_K", "--kv-dtype takes"),
    ],
)
def test_bad_options_are_named(cli, line, message):
    result = cli(f"model {line}")
    assert (result.code, message in result.message) == (2, True), result.err
