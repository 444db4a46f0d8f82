"""ggml on cards: its real Vulkan backend on Mesa's CPU device, and what is known of CUDA's."""

import os
import subprocess

import numpy as np
import pytest

from ggbench import ops
from ggbench.backends.devices import Device
from ggbench.backends.ggml.lowerings import LOWERINGS
from ggbench.ops.definitions.products import MulMat
from ggbench.ops.graph import Graph
from ggbench.ops.reference import Reference
from ggbench.worker.inputs import input_blocks
from ggbench.worker.values import with_values
from tests.helpers import QUICK
from tests.standin import cards as standin

cards = standin.cards
T = ops.tensor
VULKAN = "--device Vulkan0"


@pytest.fixture
def build(monkeypatch):
    if not (folder := os.environ.get("GGBENCH_TEST_VULKAN_GGML")):
        pytest.skip("needs GGBENCH_TEST_VULKAN_GGML, a ggml built with Vulkan, and Mesa's driver")
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")  # else ggml hides a CPU's Vulkan device
    return folder


def test_devices_names_a_builds_devices(cli, build):
    result = cli(f"devices --ggml-lib vk={build}")
    assert "ggml:vk Vulkan0 llvmpipe" in result.text
    assert "torch" not in result.text


def test_check_finds_only_ggmls_own_two_faults(cli, build):
    # The others are like one of these, or take Mesa half a minute each.
    names = "add,div,sqrt,gelu,cast,pool2d,timestep-embedding,get-rows,sum-rows,swiglu"
    line = f"check --ggml-lib vk={build} {VULKAN} --op {names} --dtype f32,f16 --json"
    cases = cli(line).json["cases"]
    faults = {(c["op"], c["about"], c["status"]) for c in cases if c["command"]}
    faults.discard(("sum-rows", "a row of millions", "wrong"))  # Mesa ends a loop at 65,535 turns
    about = "padding past the kernel"
    assert faults == {("pool2d", f"{mode}, {about}", "wrong") for mode in ("avg", "max")}
    assert sum(case["status"] == "passed" for case in cases) > 150
    assert not [case for case in cases if "fast maths" in (case["reason"] or "")]


def test_a_measured_cases_vram_is_unknown(cli, build):
    line = f"add --shape 256x256 --dtype f32,f16 --ggml-lib vk={build} {VULKAN} {QUICK} --json"
    result = cli(line)
    for case in result.json["cases"]:
        assert (case["status"], case["vram_peak_bytes"]) == ("ok", None)
    assert result.json["comparisons"][0]["memory_ratio"] is None
    assert "VRAM is unknown" in cli("show").text


def test_short_calls_are_one_graph_and_keep_their_latency(cli, build):
    line = f"add --shape 64x4 --ggml-lib vk={build} {VULKAN} {QUICK} --json"
    (case,) = cli(line).json["cases"]
    assert (case["status"], len(case["latency_samples_s"][0])) == ("ok", 2)
    assert case["calls_per_sample"][0] > 1 or not case["replayed"]


def test_steep_attention_in_f16_is_right(cli, build):
    line = f"check --ggml-lib vk={build} {VULKAN} --op flash-attn --dtype q8_0 --case 12 --json"
    (case,) = cli(line).json["cases"]
    assert (case["about"], case["status"]) == ("logits in the hundreds", "passed")


def product_on_cuda(dtype, length, values="ordinary"):
    """Its weights and activations, and whether given results pass."""
    out = ops.mul_mat(T(dtype, (length, 64)), T("f32", (length, 64)))
    blocks = with_values(graph := Graph.of(out), input_blocks(graph, 0, None), values, 0)
    tolerance = LOWERINGS[MulMat].tolerance(out, Device("cuda:0", "a card", is_card=True))
    reference = Reference(blocks, {out: tolerance})
    weights, x = (reference.rows(each, np.arange(64))[0] for each in out.sources)
    expected = reference.at(out, np.arange(out.elements))
    return weights, x, lambda results: expected.accepts(results.astype("f4").ravel()).all()


@pytest.mark.parametrize("terms_at_once", [2, 16])
def test_f16_sums_of_a_long_row_are_right_on_a_card_and_a_lost_block_is_not(terms_at_once):
    weights, x, passes = product_on_cuda("f16", 14336)
    total = np.zeros((64, 64), "f2")
    for start in range(0, 14336, terms_at_once):
        part = np.s_[:, start : start + terms_at_once]
        total = (total + x[part] @ weights[part].T).astype("f2")
    assert passes(total)
    assert not passes(x[:, :-256] @ weights[:, :-256].T)


@pytest.mark.parametrize("values", ["ordinary", "uneven"])
@pytest.mark.parametrize("dtype", ["mxfp4", "nvfp4"])
def test_activations_rounded_to_four_bits_are_right_on_a_card(dtype, values):
    weights, x, passes = product_on_cuda(dtype, 1024, values)
    blocks, levels = x.reshape(-1, 32), np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    scale = 2 ** (np.round(np.log2(abs(blocks).max(axis=1, keepdims=True))) - 2)
    nearest = levels[abs(abs(blocks / scale)[..., None] - levels).argmin(axis=-1)]
    assert passes(np.copysign(nearest * scale, blocks).reshape(x.shape) @ weights.T)
    if values == "ordinary":  # which 4 bits hold exactly, so the bound stays tight
        assert not passes(x[:, :-64] @ weights[:, :-64].T)


def test_generated_nvfp4_scales_have_no_sign_bit():
    (blocks,) = input_blocks(Graph.of(ops.cast(T("nvfp4", [1 << 16]), "f32")), 0, None).values()
    assert blocks.view("u1").reshape(-1, 36)[:, :4].max() < 0x80


def test_a_vulkan_device_that_is_an_nvidia_card_is_that_card(cli, build, cards, monkeypatch):
    source = """#include "ggml-backend.h"
        void get_props(ggml_backend_dev_t device, struct ggml_backend_dev_props* props) {
            props->device_id = "0000:a1:00.0";
        }"""
    command = ["gcc", "-shared", "-fPIC", f"-I{build}/include", "-xc", "-", "-o", "props.so"]
    subprocess.run(command, input=source.encode(), check=True)
    cards.occupy(0)
    cases = cli(f"add --size 4K --backend cuda,vulkanonacard {QUICK} --json").json["cases"]
    assert [(c["device"], c["vram_source"]) for c in cases] == [
        ("cuda:1", "NVML"),
        ("Vulkan0", "NVML"),
    ]


@pytest.mark.parametrize(
    "node",
    [
        ops.pool_2d(T("f16", (8, 8)), "max", 2, 2),
        ops.pool_1d(T("f16", (8, 8)), "max", 2),
        ops.silu(T("bf16", (8,))),
        ops.sqrt(ops.permute(T("f32", (8, 2, 3)), (0, 2, 1, 3))),
        ops.add(T("f32", (8,)), T("f16", (8,))),
    ],
    ids=repr,
)
def test_what_ggml_cuda_aborts_on_is_marked_for_cuda_alone(node):
    on_cuda, on_vulkan = (
        list(LOWERINGS[type(node.op)].limits(node, Device(name, "a card", is_card=True)))
        for name in ("cuda:0", "Vulkan0")
    )
    assert (["CUDA" in reason for reason in on_cuda], on_vulkan) == ([True], [])
