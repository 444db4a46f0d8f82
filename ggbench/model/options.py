"""The options of `ggbench model`. This loads nothing heavy, because the help reads it."""

from dataclasses import replace

from ggbench.cases.options import GGML_LIB, METHOD
from ggbench.ops.definitions.attention import FlashAttn
from ggbench.ops.dtypes import DType
from ggbench.ops.options import COUNTS, Option, listed
from ggbench.records.settings import AXES

OWN_TYPES, USUAL_MIX = "file", "Q4_K_M"
USUAL_CONTEXT, USUAL_TIME_S = 4096, 210
# A card needs many tokens at once to reach its speed. A processor does not.
PROMPT_ON_A_CARD, PROMPT_ON_A_PROCESSOR = 512, 128
CACHE_DTYPES = FlashAttn.main_dtypes()

MIXES = Option(
    "dtype",
    listed(lambda _, name: name),
    f"As llama-quantize names them; file is the file's own. [default: file, or else {USUAL_MIX}]",
)
KV_DTYPE = Option(
    "kv_dtype",
    listed(lambda _, name: DType.parse(name, CACHE_DTYPES)),
    "Of the cache of keys and values.",
    "f16",
)
BATCH = Option(
    "batch",
    COUNTS,
    "Tokens at once: 1 generates, and more are a prompt. "
    f"[default: 1,{PROMPT_ON_A_PROCESSOR}, or with a card 1,{PROMPT_ON_A_CARD}]",
)
CONTEXT = Option(
    "context",
    COUNTS,
    f"Tokens in the cache, with the batch. [default: {USUAL_CONTEXT}, or the model's if less]",
)
BUILDS = replace(GGML_LIB, help="A llama.cpp build. Repeat to race several. [default: the PATH's]")
DEVICE = replace(AXES["device"].option, help="cpu, or a name from llama-bench --list-devices.")
PEERS = replace(AXES["backend"].option, help="What --ops races beside ggml. [default: our kernels]")
MAX_TIME = replace(
    METHOD["max_time_s"],
    help=f"Layers are left out to end in about this time. [default: {USUAL_TIME_S}s]",
)
ROUNDS = replace(METHOD["rounds"], help="Runs of llama-bench for each figure. auto is 5 or more.")
SAMPLES = replace(METHOD["samples"], help="Repetitions in each. [default: 1 to 5]")
TIMEOUT = replace(METHOD["timeout_s"], help="Stop a program of llama.cpp's that takes this long.")
