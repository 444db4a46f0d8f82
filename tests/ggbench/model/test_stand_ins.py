import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from ggbench.model.header import KeyValue, StoredType
from ggbench.model.known import KNOWN_MODELS
from ggbench.model.shortening import Ladder, Layers
from ggbench.model.stand_in import Scratch
from ggbench.ops.errors import InputError
from tests.ggbench.model.files import TINY

MIB = 1 << 20


@pytest.mark.parametrize("kind", ["f16", "bf16", "q8_0", "q4_K", "iq4_xs", "iq2_xxs", "mxfp4"])
def test_made_up_weights_are_finite_small_and_unlike_from_layer_to_layer(kind):
    header = TINY.header()
    matrices = [name for name, tensor in header.tensors.items() if len(tensor.shape) > 1]
    header = header.with_types(dict.fromkeys(matrices, StoredType.named(kind)))
    made = Scratch(Path("scratch")).filled(header, lambda _: None)
    values = {
        tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type)
        for tensor in gguf.GGUFReader(made.path).tensors
    }
    first, second = (values[f"blk.{n}.ffn_up.weight"] for n in (0, 1))
    assert 1e-3 < first.std() < 0.1
    assert not np.array_equal(first, second)
    assert (values["output_norm.weight"] == 1).all()
    assert list(Path("scratch").iterdir()) == []


def test_a_stand_in_for_sizes_takes_no_disk_and_one_for_timing_is_checked_first(monkeypatch):
    scratch, header = Scratch(Path("scratch")), KNOWN_MODELS["llama-3-70b"].header()
    sparse = scratch.sparse(header)
    status = Path(sparse.path).stat()
    assert (status.st_size, status.st_blocks * 512 < MIB) == (header.file_bytes, True)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=3 << 30))
    with pytest.raises(InputError, match=r"can spare 2 GiB"):
        scratch.filled(header, lambda _: None)


def test_the_added_layers_have_the_models_own_mix_of_types():
    header = KNOWN_MODELS["llama-3-8b"].header()
    finer = [f"blk.{n}.ffn_down.weight" for n in (0, 1, 2, 3, 28, 29, 30, 31)]
    header = header.with_types(dict.fromkeys(finer, StoredType.named("q8_0")))
    short = Layers(header).shortened(9, first=1)
    kinds = Counter(t.kind.name for name, t in short.tensors.items() if "ffn_down" in name)
    assert (kinds, short.number(".block_count")) == ({"q8_0": 2, "f16": 1 + 6}, 9)


def test_a_pattern_that_only_the_cache_shows_is_kept_whole():
    layers = Layers(KNOWN_MODELS["gemma-3-4b"].header())
    ladder = layers.find_ladder(lambda count: (count // 6 * 512 + count * 6) * MIB)
    assert ladder == Ladder(first=1, period=6)
    assert layers.find_ladder(lambda count: None if count < 34 else MIB) is None


def test_layers_of_two_kinds_are_added_in_their_own_proportion():
    header = replace(TINY, layers=16).header()
    tensors = {
        name: tensor
        for name, tensor in header.tensors.items()
        if "attn_k" not in name or int(name.split(".")[1]) % 4 == 3
    }
    entries = {**header.entries, "llama.block_count": KeyValue.of(16)}
    layers = Layers(replace(header, tensors=tensors, entries=entries))
    assert layers.find_ladder(lambda count: 0) == Ladder(first=4, period=4)
