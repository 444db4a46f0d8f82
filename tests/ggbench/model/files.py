"""Small models, written by the `gguf` package so that our own writer is not its own witness."""

from pathlib import Path

import gguf
import numpy as np

from ggbench.model.known import KnownModel

TINY = KnownModel("llama", 2, 256, 4, 2, 512, 320, head_size=64, context=256)


def write(path, model=TINY, name="tiny", **splitting):
    writer, chance = (
        gguf.GGUFWriter(path, model.architecture, **splitting),
        np.random.default_rng(0),
    )
    writer.add_name(name)
    writer.add_tokenizer_model("none")
    writer.add_array("general.tags", [f"word {n}" for n in range(96)])
    writer.add_array("general.numbers", [1] * 2000)
    for key, value in model.keys.items():
        add = writer.add_uint32 if isinstance(value, int) else writer.add_float32
        add(f"{model.architecture}.{key}", value)
    for key, shape in model.shapes.items():
        is_f32 = len(shape) == 1 or "_inp" in key
        writer.add_tensor(key, chance.normal(0, 0.02, shape[::-1]).astype("f4" if is_f32 else "f2"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def start_of(path):
    """As a download that has only just begun."""
    begun = path.with_suffix(".part")
    begun.write_bytes(path.read_bytes()[: gguf.GGUFReader(path).data_offset + 100])
    return begun
