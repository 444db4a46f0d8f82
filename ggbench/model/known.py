"""The shapes of well-known models, as the headers that their files would have."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ggbench.model.header import Header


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
    context: int = 1 << 17  # that it was trained for

    @property
    def keys(self) -> dict[str, int | float]:
        """The header keys that belong to the architecture, without its prefix."""
        keys: dict[str, int | float] = {
            "context_length": self.context,
            "embedding_length": self.width,
            "block_count": self.layers,
            "feed_forward_length": self.feed_forward,
            "vocab_size": self.vocabulary,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": 1e-5,
        }
        if self.window:
            keys["attention.sliding_window"] = self.window
        if self.experts:
            keys["expert_count"] = self.experts
            keys["expert_used_count"] = self.experts_used
            keys["expert_feed_forward_length"] = self.feed_forward
        return keys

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

    def header(self) -> "Header":
        """Build the model's header, with f16 matrices and an empty vocabulary."""
        from ggbench.model.header import F16, F32, Header, KeyValue, StoredTensor

        values = {"general.architecture": self.architecture, "tokenizer.ggml.model": "none"}
        own = {f"{self.architecture}.{key}": value for key, value in self.keys.items()}
        entries = {key: KeyValue.of(value) for each in (values, own) for key, value in each.items()}
        tensors = {
            name: StoredTensor(F32 if len(shape) == 1 or "_inp" in name else F16, shape)
            for name, shape in self.shapes.items()
        }
        return Header(entries, tensors)


KNOWN_MODELS = {
    "gemma-3-4b": KnownModel(
        "gemma3", 34, 2560, 8, 4, 10240, 262208, head_size=256, is_tied=True, window=1024
    ),
    "llama-2-7b": KnownModel("llama", 32, 4096, 32, 32, 11008, 32000, context=4096),
    "llama-3-8b": KnownModel("llama", 32, 4096, 32, 8, 14336, 128256, context=8192),
    "llama-3-70b": KnownModel("llama", 80, 8192, 64, 8, 28672, 128256, context=8192),
    "llama-3.2-1b": KnownModel("llama", 16, 2048, 32, 8, 8192, 128256, head_size=64, is_tied=True),
    "qwen2.5-7b": KnownModel("qwen2", 28, 3584, 28, 4, 18944, 152064),
    "qwen3-30b-a3b": KnownModel(
        "qwen3moe", 48, 2048, 32, 4, 768, 151936, experts=128, experts_used=8, context=40960
    ),
}
