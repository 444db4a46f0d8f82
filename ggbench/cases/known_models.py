"""The shapes of well-known models, as the headers that their files would have."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ggbench.cases.gguf_header import ModelHeader


@dataclass(frozen=True)
class KnownModel:
    architecture: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    feed_forward: int
    vocabulary: int
    head_size: int = 128
    is_tied: bool = False
    experts: int = 0
    experts_used: int = 0
    window: int = 0

    @property
    def keys(self) -> dict[str, int]:
        """The architecture's."""
        return {
            "attention.key_length": self.head_size,
            "attention.sliding_window": self.window,
            "expert_used_count": self.experts_used,
        }

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        width, hidden = self.width, self.feed_forward
        counts = {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads}
        layer: dict[str, tuple[int, ...]] = {
            "attn_norm.weight": (width,),
            "ffn_norm.weight": (width,),
        }
        if self.architecture == "gemma3":
            layer |= {"post_attention_norm.weight": (width,), "post_ffw_norm.weight": (width,)}
        for name, heads in counts.items():
            layer[f"attn_{name}.weight"] = width, heads * self.head_size
            if self.architecture == "qwen2":
                layer[f"attn_{name}.bias"] = (heads * self.head_size,)
            if self.architecture.startswith(("qwen3", "gemma3")) and name != "v":
                layer[f"attn_{name}_norm.weight"] = (self.head_size,)
        layer["attn_output.weight"] = self.heads * self.head_size, width
        suffix, experts = ("_exps", (self.experts,)) if self.experts else ("", ())
        for name, shape in (
            ("gate", (width, hidden)),
            ("up", (width, hidden)),
            ("down", (hidden, width)),
        ):
            layer[f"ffn_{name}{suffix}.weight"] = (*shape, *experts)
        if self.experts:
            layer["ffn_gate_inp.weight"] = width, self.experts
        ends = ("token_embd",) if self.is_tied else ("token_embd", "output")
        return {
            **{f"{name}.weight": (width, self.vocabulary) for name in ends},
            "output_norm.weight": (width,),
            **{f"blk.{n}.{name}": layer[name] for n in range(self.layers) for name in layer},
        }

    def header(self, name: str) -> "ModelHeader":
        """With its matrices in f16."""
        from ggbench.cases.gguf_header import ModelHeader, StoredTensor
        from ggbench.ops.dtypes import DType

        tensors = {}
        for key, shape in self.shapes.items():
            dtype = DType.F32 if len(shape) == 1 or "_inp" in key else DType.F16
            tensors[key] = StoredTensor(dtype.in_gguf, (*shape, 1, 1, 1)[:4])
        own = {f"{self.architecture}.{key}": value for key, value in self.keys.items()}
        return ModelHeader(name, {"general.architecture": self.architecture, **own}, tensors)


KNOWN_MODELS = {
    "gemma-3-4b": KnownModel(
        "gemma3", 34, 2560, 8, 4, 10240, 262208, head_size=256, is_tied=True, window=1024
    ),
    "llama-2-7b": KnownModel("llama", 32, 4096, 32, 32, 11008, 32000),
    "llama-3-8b": KnownModel("llama", 32, 4096, 32, 8, 14336, 128256),
    "llama-3-70b": KnownModel("llama", 80, 8192, 64, 8, 28672, 128256),
    "llama-3.2-1b": KnownModel("llama", 16, 2048, 32, 8, 8192, 128256, head_size=64, is_tied=True),
    "qwen2.5-7b": KnownModel("qwen2", 28, 3584, 28, 4, 18944, 152064),
    "qwen3-30b-a3b": KnownModel(
        "qwen3moe", 48, 2048, 32, 4, 768, 151936, experts=128, experts_used=8
    ),
}
