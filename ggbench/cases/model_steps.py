"""From a model's header to the ops of one batch, as llama.cpp would run them."""

import math
import re
from dataclasses import dataclass

from ggbench import ops
from ggbench.cases.gguf_header import ModelHeader
from ggbench.cases.model_windows import layer_window
from ggbench.ops.dtypes import DType
from ggbench.ops.errors import InputError
from ggbench.ops.tensors import Tensor

PROJECTIONS, ATTENTION, FEED_FORWARD, OUTPUT, OTHER = KINDS = (
    "attention weights",
    "attention",
    "feed-forward",
    "output",
    "other",
)
_PROJECTIONS = {"q": "queries", "k": "keys", "v": "values", "qkv": "queries, keys and values"}
_MOST_EMBEDDINGS = 4096  # a few rows are read, so the rest of the table would only take memory
_BY_TOKEN = 0, 2, 1, 3
_PIECE, _CACHE_STEP = 512, 256  # in tokens: how llama.cpp reads a prompt, and pads a window's cache


@dataclass(frozen=True)
class Scenario:
    dtype: DType | None  # of the matrices; None leaves each its own
    kv_dtype: DType
    batch: int
    context: int  # the batch included


@dataclass(frozen=True)
class ModelStep:
    name: str
    kind: str
    output: Tensor
    count: int = 1


class ModelWalk:
    """Takes the header's tensors one by one. Those that no op claims are `left`."""

    def __init__(
        self, header: ModelHeader, scenario: Scenario, has_flash_attn: bool = True
    ) -> None:
        self._header, self._scenario, self._has_flash_attn = header, scenario, has_flash_attn
        self.left = dict.fromkeys(header.tensors)
        self.steps: list[ModelStep] = []
        self.kv_bytes = self.read_bytes = 0
        self._prefix, self._tokens = "", scenario.batch
        if header.value("attention.causal") is False:
            raise InputError(
                f"this {header.architecture} model is an encoder, and generates no tokens. Name "
                "a llama-like model, or measure its ops one by one."
            )
        self._embed()
        numbered = (re.match(r"blk\.([0-9]{1,6})\.", name) for name in header.tensors)
        self.layers = sorted({int(found[1]) for found in numbered if found})
        with_own_cache = len(self.layers) - header.number("attention.shared_kv_layers")
        for position, layer in enumerate(self.layers):
            self._prefix = f"blk.{layer}."
            self._attend(layer_window(header, layer) or 0, position < with_own_cache)
            if layer == self.layers[-1]:
                self._tokens = 1  # only a prompt's last token needs logits
            self._feed_forward()
        self._prefix, self._tokens = "", 1
        self._norm("output_norm")
        self._product("output" if self._shape("output") else "token_embd", "output logits", OUTPUT)
        if not any(step.kind in (PROJECTIONS, FEED_FORWARD) for step in self.steps):
            raise InputError(
                f"this {header.architecture} model has no layers that ggbench knows, such as "
                "blk.0.attn_q.weight. Name a llama-like model, or measure its ops one by one."
            )

    @property
    def knows_its_cache(self) -> bool:
        return not any(name.endswith(".attn_output.weight") for name in self.left)

    def dtype_of(self, name: str) -> DType | None:
        """None for a type that we cannot verify."""
        stored, wanted = self._header.tensors[name], self._scenario.dtype
        if wanted and self.is_matrix(name) and stored.shape[0] % wanted.block_elements == 0:
            return wanted
        found = DType.__members__.get(stored.kind.name)
        return None if found is DType.I32 else found

    def is_matrix(self, name: str) -> bool:
        """Of those that llama.cpp quantises."""
        is_kept = any(word in name for word in ("_inp", "norm")) or not name.endswith(".weight")
        return self._header.tensors[name].shape[1] > 1 and not is_kept

    def size_bytes(self, name: str) -> int:
        stored, dtype = self._header.tensors[name], self.dtype_of(name)
        return dtype.size_bytes(math.prod(stored.shape)) if dtype else stored.size_bytes

    def _embed(self) -> None:
        if (shape := self._shape("token_embd")) and (dtype := self._take("token_embd.weight")):
            table = ops.tensor(dtype, (shape[0], min(shape[1], _MOST_EMBEDDINGS)))
            self._add("token embeddings", ops.get_rows(table, ops.tensor("i32", [self._tokens])))

    def _attend(self, window: int, has_cache: bool) -> None:
        self._norm("attn_norm")
        if not (output := self._shape("attn_output")):
            return
        header, (width, model_width) = self._header, output[:2]
        size, value_size = (self._head_size(part, window) for part in ("key", "value"))
        size = size or model_width // max(1, header.number("attention.head_count"))
        keys, fused = self._shape("attn_k"), self._shape("attn_qkv")
        kv_width = keys[1] if keys else (fused[1] - width) // 2 if fused else 0
        is_usual = size > 1 and kv_width > 0 and value_size in (0, size)
        if not is_usual or width % size or kv_width % size or width % kv_width:
            return  # its tensors stay unaccounted for
        for key, name in _PROJECTIONS.items():
            if has_cache or "q" in key:
                self._product(f"attn_{key}", f"attention {name}", PROJECTIONS)
            else:
                self._take(f"attn_{key}.weight")  # in the file, but never read
        turned_heads = {"q": width // size} | ({"k": kv_width // size} if has_cache else {})
        for key, heads in turned_heads.items():
            self._norm(f"attn_{key}_norm", heads * size)
            turned = min(header.number("rope.dimension_count") or size, size) // 2 * 2
            mode = "normal" if header.architecture == "llama" else "neox"
            positions = ops.tensor("i32", [self._tokens])
            self._add("rope", ops.rope(self._values(size, heads), positions, turned or 2, mode))
        self.left.pop("rope_freqs.weight", None)
        self._read_cache(size, width // size, kv_width // size, window)
        if has_cache:
            self._write_cache(kv_width, window)
        self._product("attn_output", "attention output", PROJECTIONS)
        self._norm("post_attention_norm")
        self._add("residual", ops.add(self._values(model_width), self._values(model_width)))

    def _head_size(self, part: str, window: int) -> int:
        key = f"attention.{part}_length"
        return (window and self._header.number(f"{key}_swa")) or self._header.number(key)

    def _write_cache(self, width: int, window: int) -> None:
        dtype, kept = self._scenario.kv_dtype, self._scenario.context
        if window:
            room = window + max(self._tokens, _PIECE)
            kept = min(kept, room + -room % _CACHE_STEP)
        self.kv_bytes += 2 * dtype.size_bytes(width * kept)
        self._add("into the cache", ops.cast(self._values(width), dtype), count=2)

    def _read_cache(self, size: int, heads: int, kv_heads: int, window: int) -> None:
        dtype, context, tokens = self._scenario.kv_dtype, self._scenario.context, self._tokens
        if size % dtype.block_elements:
            raise InputError(f"heads of {size} are no whole blocks of {dtype}. Use --kv-dtype f16.")
        if window:
            context = min(context, window + tokens - 1)
        k, v = (ops.permute(ops.tensor(dtype, (size, kv_heads, context)), _BY_TOKEN) for _ in "kv")
        q, mask = (
            ops.permute(self._values(size, heads), _BY_TOKEN),
            ops.tensor("f16", (context, tokens)),
        )
        if self._has_flash_attn:
            self._add(
                "attention in a window" if window else "attention",
                ops.flash_attn(q, k, v, mask),
                ATTENTION,
            )
            return
        # As llama.cpp does without it, when it keeps the values transposed and in f16.
        scores, v = (
            ops.tensor("f32", (context, tokens, heads)),
            ops.tensor("f16", (context, size, kv_heads)),
        )
        self._add("attention scores", ops.mul_mat(k, q), ATTENTION)
        self._add("attention softmax", ops.soft_max(scores, mask, size**-0.5), ATTENTION)
        self._add("attention sum", ops.mul_mat(v, scores), ATTENTION)

    def _feed_forward(self) -> None:
        self._norm("ffn_norm")
        self._network("", "feed-forward")
        self._network("_shexp", "shared expert")
        self._product("ffn_gate_inp_shexp", "expert routing", OTHER)
        # With more tokens, the work depends on which experts they choose.
        if (used := self._header.number("expert_used_count")) and self._scenario.batch == 1:
            if router := self._shape("ffn_gate_inp"):
                self._product("ffn_gate_inp", "expert routing", OTHER)
                self._add("expert routing", ops.soft_max(self._values(router[1])))
            self._network("_exps", "expert", used)
        self._norm("post_ffw_norm")

    def _network(self, suffix: str, name: str, uses: int = 1) -> None:
        if not (down := self._shape(f"ffn_down{suffix}")):
            return
        up, (hidden, width) = self._shape(f"ffn_up{suffix}"), down[:2]
        is_fused = bool(up and up[1] == 2 * hidden)
        parts = {
            "gate": "gate",
            "up": "gate and up" if is_fused else "up",
            "gate_up": "gate and up",
        }
        for key, part in (parts | {"down": "down"}).items():
            self._product(f"ffn_{key}{suffix}", f"{name} {part}", FEED_FORWARD, uses)
        a, b = (ops.tensor("f32", (hidden, uses * self._tokens)) for _ in "ab")
        gate = ops.geglu if self._header.architecture.startswith("gemma") else ops.swiglu
        is_gated = is_fused or any(self._shape(f"ffn_{key}{suffix}") for key in ("gate", "gate_up"))
        self._add("activation", gate(a, b) if is_gated else ops.gelu(a))
        self._add("residual", ops.add(self._values(width), self._values(width)), count=uses)

    def _product(self, key: str, name: str, kind: str, uses: int = 1) -> None:
        shape = self._shape(key)
        if not shape or math.prod(shape[2:]) < uses or (shape[2:] != (1, 1) and "_exps" not in key):
            return
        if dtype := self._take(f"{key}.weight"):
            product = ops.mul_mat(ops.tensor(dtype, shape[:2]), self._values(shape[0]))
            self._add(name, product, kind, uses)
            self.read_bytes += uses * product.sources[0].size_bytes
            if self._take(f"{key}.bias"):
                self._add(
                    "bias",
                    ops.add(self._values(shape[1]), ops.tensor("f32", shape[1:2])),
                    count=uses,
                )

    def _norm(self, key: str, width: int = 0) -> None:
        """Of `width` values for each token, if those are more than one row."""
        if not (shape := self._shape(key)) or not self._take(f"{key}.weight"):
            return
        x = ops.tensor("f32", (shape[0], max(1, width // shape[0]) * self._tokens))
        weights = ops.tensor("f32", shape[:1])
        if self._take(f"{key}.bias"):
            self._add("norm", ops.add(ops.mul(ops.norm(x), weights), ops.tensor("f32", shape[:1])))
        else:
            self._add("norm", ops.mul(ops.rms_norm(x), weights))

    def _values(self, *lengths: int) -> Tensor:
        """Of each token."""
        return ops.tensor("f32", (*lengths, self._tokens))

    def _shape(self, key: str) -> tuple[int, ...] | None:
        stored = self._header.tensors.get(f"{self._prefix}{key}.weight")
        return stored.shape if stored else None

    def _take(self, key: str) -> DType | None:
        if (name := self._prefix + key) in self._header.tensors and (dtype := self.dtype_of(name)):
            self.left.pop(name, None)
            return dtype
        return None

    def _add(self, name: str, output: Tensor, kind: str = OTHER, count: int = 1) -> None:
        self.steps.append(ModelStep(name, kind, output, count))
