"""GGUF headers, as the `gguf` package writes them and as they should not be, and their ops."""

import math
import struct
from collections import Counter
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ggbench.cases.gguf_header import read_header
from ggbench.cases.known_models import KNOWN_MODELS, KnownModel
from ggbench.cases.model_steps import ModelWalk, Scenario
from ggbench.cases.model_windows import layer_window
from ggbench.ops.dtypes import DType
from ggbench.ops.errors import InputError

TINY = KnownModel("llama", 2, 256, 4, 2, 512, 96, head_size=64)
ONE_TOKEN = Scenario(None, DType.F16, 1, 64)


def write(path, shapes=TINY.shapes, dtype="q8_0", name="tiny", keys=TINY.keys, **splitting):
    writer = gguf.GGUFWriter(path, "llama", **splitting)
    writer.add_name(name)
    writer.add_token_list([f"word {n}" for n in range(96)])
    writer.add_token_types([1] * 2000)
    writer.add_array("nested", [[1, 2], [3]])
    for key, value in keys.items():
        writer.add_uint32(f"llama.{key}", value)
    for key, shape in shapes.items():
        kind = DType(dtype if len(shape) > 1 and shape[0] % 32 == 0 else "f32")
        data = np.zeros((*shape[:0:-1], kind.size_bytes(shape[0])), "u1")
        writer.add_tensor(key, data, raw_dtype=kind.in_gguf)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def calls(walk):
    return sum((Counter({step.name: step.count}) for step in walk.steps), Counter())


def test_the_header_agrees_with_ggufs_reader_and_needs_no_weight():
    reader = gguf.GGUFReader(path := write("whole.gguf"))
    Path("begun.part").write_bytes(path.read_bytes()[: reader.data_offset])
    header = read_header(Path("begun.part"))
    ours = {name: (t.kind, t.size_bytes) for name, t in header.tensors.items()}
    assert ours == {t.name: (t.tensor_type, t.n_bytes) for t in reader.tensors}
    assert (header.name, header.number("attention.key_length")) == ("tiny", 64)


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_file_of_a_split_model_gives_all_of_it(small_first_shard):
    write("part.gguf", split_max_tensors=9, small_first_shard=small_first_shard)
    first, *_, last = sorted(Path().glob("part-*"))
    assert read_header(first) == read_header(last)
    assert read_header(first).tensors == read_header(write("whole.gguf")).tensors
    last.unlink()
    with pytest.raises(InputError, match=f"{last.name} is not beside it"):
        read_header(first)
    with pytest.raises(InputError, match="does not lead to the others"):
        read_header(first.rename("renamed.gguf"))


def with_key(value):
    return b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + value


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is no GGUF file"),
        (b"<!DOCTYPE html>", "is no GGUF file"),
        (b"GGUF\3\0\0\0", "cut short within its header"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "has no tensors"),
        (b"GGUF" + struct.pack("<IQQ", 4, 0, 0), "has version 4"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "is big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**63, 0), "tensors, and the limit is 65,536"),
        (with_key(struct.pack("<IQ", 8, 2**62)), "bytes in a text"),
        (with_key(struct.pack("<IQ", 8, 5000)), "cut short"),
        (with_key(struct.pack("<IIQ", 9, 8, 2**25)), "arrays hold over"),
        (with_key(struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 9), "nest over 4 deep"),
    ],
)
def test_what_is_wrong_with_a_file_is_said(cli, content, message):
    Path("bad.gguf").write_bytes(content)
    result = cli("model bad.gguf")
    assert (result.code, message in result.message) == (2, True), result.err


def test_a_mutated_header_is_understood_or_refused():
    path = write("model.gguf")
    original = path.read_bytes()[: gguf.GGUFReader(path).data_offset]
    places = st.integers(0, 400) | st.integers(len(original) - 1500, len(original) - 1)
    outcomes = Counter()

    @settings(max_examples=400)
    @given(st.lists(st.tuples(places, st.integers(0, 255)), max_size=3), st.none() | places)
    def attempt(changes, end):
        data = bytearray(original)
        for place, byte in changes:
            data[place] = byte
        path.write_bytes(data[:end])
        try:
            outcomes["understood"] += bool(ModelWalk(read_header(path), ONE_TOKEN).steps)
        except InputError:
            outcomes["refused"] += 1

    attempt()
    assert min(outcomes["understood"], outcomes["refused"]) > 20


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("llama-2-7b", 6_738_415_616),
        ("llama-3-8b", 8_030_261_248),
        ("llama-3-70b", 70_553_706_496),
        ("llama-3.2-1b", 1_235_814_400),
        ("qwen2.5-7b", 7_615_616_512),
        ("qwen3-30b-a3b", 30_532_122_624),
        ("gemma-3-4b", 3_880_263_168),
    ],
)
def test_a_known_model_has_its_published_weights_and_an_op_for_each(name, published):
    header = KNOWN_MODELS[name].header(name)
    assert sum(math.prod(each.shape) for each in header.tensors.values()) == published
    assert ModelWalk(header, ONE_TOKEN).left == {}


def test_a_token_reads_each_matrix_once_and_a_prompt_needs_one_row_of_logits():
    header = KNOWN_MODELS["llama-3.2-1b"].header("tied")
    token, prompt = (ModelWalk(header, Scenario(None, DType.F16, n, 1000)) for n in (1, 50))
    products = [step for step in token.steps if step.output.op.name == "mul-mat"]
    matrices = sum(math.prod(t.shape) for t in header.tensors.values() if t.shape[1] > 1)
    assert sum(step.count * step.output.sources[0].elements for step in products) == matrices
    assert token.kv_bytes == 16 * 2 * 8 * 64 * 1000 * 2
    assert (calls(token)["norm"], calls(token)["rope"], calls(token)["residual"]) == (33, 32, 32)
    columns = Counter((s.name, s.output.shape[1]) for s in prompt.steps)
    assert (columns["feed-forward up", 50], columns["output logits", 1]) == (15, 1)


def test_experts_count_as_often_as_they_are_used_and_only_for_one_token():
    header = KNOWN_MODELS["qwen3-30b-a3b"].header("experts")
    assert calls(ModelWalk(header, ONE_TOKEN))["expert down"] == 48 * 8
    assert "blk.0.ffn_down_exps.weight" in ModelWalk(header, Scenario(None, DType.F16, 2, 64)).left


def test_a_sliding_layer_reads_and_keeps_only_its_window():
    header = KNOWN_MODELS["gemma-3-4b"].header("sliding")
    walk = ModelWalk(header, Scenario(None, DType.F16, 1, 8192))
    seen = Counter(s.output.sources[1].shape[1] for s in walk.steps if s.kind == "attention")
    assert (seen, walk.kv_bytes) == ({1024: 29, 8192: 5}, (29 * 1536 + 5 * 8192) * 4096)
    assert ModelWalk(header, ONE_TOKEN).kv_bytes == 34 * 64 * 4096


@pytest.mark.parametrize(
    ("architecture", "tokens", "pattern", "windows"),
    [
        ("llama", None, None, [0, 0, 0, 0]),
        ("llama", 9, (False, True), [0, 9, 0, 0]),
        ("llama", 9, None, [None] * 4),
        ("laguna", 9, 4, [None] * 4),
        ("gemma3", 9, 3, [9, 9, 0, 9]),
        ("gemma3", 9, 0, [9, 9, 9, 9]),
        ("gemma2", None, None, [4096, 0, 4096, 0]),
        ("llama4", None, None, [8192, 8192, 8192, 0]),
        ("llama4", 0, None, [0, 0, 0, 0]),
        ("phi3", 2047, None, [0, 0, 0, 0]),
    ],
)
def test_a_file_or_its_architecture_says_which_layers_slide(architecture, tokens, pattern, windows):
    header = replace(TINY, architecture=architecture).header("own")
    header.keys[f"{architecture}.attention.sliding_window"] = tokens
    header.keys[f"{architecture}.attention.sliding_window_pattern"] = pattern
    assert [layer_window(header, layer) for layer in range(4)] == windows


@pytest.mark.parametrize(
    ("blocks", "drafting", "windows"), [(30, 0, [0, 0]), (64, 0, [4096, 0]), (65, 1, [4096, 0])]
)
def test_exaone4_slides_only_with_64_layers_whatever_its_file_lists(blocks, drafting, windows):
    header = replace(TINY, architecture="exaone4").header("own")
    header.keys["exaone4.block_count"] = blocks
    header.keys["exaone4.nextn_predict_layers"] = drafting
    header.keys["exaone4.attention.sliding_window"] = 4096
    header.keys["exaone4.attention.sliding_window_pattern"] = True, False
    assert [layer_window(header, layer) for layer in range(2)] == windows


def test_a_layer_that_shares_a_cache_neither_adds_to_it_nor_makes_keys():
    header = TINY.header("own")
    own = ModelWalk(header, ONE_TOKEN)
    header.keys["llama.attention.shared_kv_layers"] = 1
    shared = ModelWalk(header, ONE_TOKEN)
    assert (shared.kv_bytes, shared.left) == (own.kv_bytes // 2, {})
    fewer = Counter(s.name for s in own.steps) - Counter(s.name for s in shared.steps)
    assert set(fewer) == {"attention keys", "attention values", "rope", "into the cache"}


def test_keys_and_values_of_different_lengths_give_no_size_for_the_cache():
    header = TINY.header("own")
    header.keys["llama.attention.value_length"] = 32
    assert not ModelWalk(header, ONE_TOKEN).knows_its_cache


def test_fused_projections_and_biases():
    shapes = {
        k: v
        for k, v in TINY.shapes.items()
        if not k.endswith(("_q.weight", "_k.weight", "_v.weight", "_gate.weight"))
    }
    for layer in ("blk.0", "blk.1"):
        shapes |= {f"{layer}.attn_qkv.weight": (256, 512), f"{layer}.attn_qkv.bias": (512,)}
        shapes[f"{layer}.ffn_up.weight"] = 256, 1024
    walk = ModelWalk(read_header(write("fused.gguf", shapes)), ONE_TOKEN)
    assert (walk.left, walk.kv_bytes) == ({}, 2 * 2 * 128 * 64 * 2)
    assert [calls(walk)[name] for name in ("bias", "feed-forward gate and up")] == [2, 2]
    assert {s.output.op.name for s in walk.steps if s.name == "activation"} == {"swiglu"}
