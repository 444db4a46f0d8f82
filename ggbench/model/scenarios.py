"""Multiplies the options out into scenarios, and asks llama.cpp for the sizes of each."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache

from ggbench.backends import limits
from ggbench.cases.expand import named_paths
from ggbench.cases.works import product
from ggbench.model import options
from ggbench.model.header import F16, Header, KeyValue, StoredType, layer_of, read_header
from ggbench.model.known import KnownModel
from ggbench.model.llama_cpp import LlamaCpp, Placement
from ggbench.model.record import DeviceMemory
from ggbench.model.sources import Model
from ggbench.model.stand_in import Scratch
from ggbench.ops.dtypes import FLOATS, any_of
from ggbench.ops.errors import InputError, unknown
from ggbench.ops.options import SAVED_DTYPES, Given
from ggbench.records.settings import AXES

MAX_CONTEXT = 1 << 24
_QUANTISATION_VERSION, _CACHE_PAGE = 2, 256


@dataclass(frozen=True, eq=False)
class Scenario:
    """One row of the answer."""

    dtype: str  # as it was typed
    mix: str  # the same for all its spellings
    header: Header  # with that mix's types
    llama: LlamaCpp
    placement: Placement
    batch: int
    context: int
    memory: list[DeviceMemory]  # the host comes last

    @property
    def cache_bytes_read(self) -> int:
        """The bytes of cache that the context fills. llama.cpp allocates whole pages of tokens."""
        allocated = -(-self.context // _CACHE_PAGE) * _CACHE_PAGE
        return sum(each.kv_bytes for each in self.memory) * self.context // allocated

    @property
    def fits(self) -> bool:
        return all(each.total_bytes <= (each.free_bytes or 0) for each in self.memory)


def find_builds(given: Given) -> list[LlamaCpp]:
    timeout_s = options.TIMEOUT.value(given)
    builds = [LlamaCpp.find(*each, timeout_s) for each in named_paths(options.BUILDS, given)]
    return builds or [LlamaCpp.find(None, None, timeout_s)]


def read_mixes(model: Model, given: Given) -> list[str]:
    usual = options.OWN_TYPES if model.has_own_types else options.USUAL_MIX
    mixes = options.MIXES.values(given) or [usual]
    mixes = [mix.lower() if mix.lower() == options.OWN_TYPES else mix for mix in mixes]
    if options.OWN_TYPES in mixes and not model.has_own_types:
        raise InputError(
            f"{model.name} is built in, so it has no file's types. Try --dtype {usual}."
        )
    return [*dict.fromkeys(mixes)]


def read_lengths(model: Model, given: Given, has_card: bool) -> list[tuple[int, int]]:
    """Pair each batch with each context that holds it."""
    trained = model.header.number(".context_length") or options.USUAL_CONTEXT
    batches = options.BATCH.values(given)
    usual_context = max([min(options.USUAL_CONTEXT, trained), *batches])
    prompt = options.PROMPT_ON_A_CARD if has_card else options.PROMPT_ON_A_PROCESSOR
    lengths: list[tuple[int, int]] = []
    for context in options.CONTEXT.values(given) or [usual_context]:
        if not 1 <= context <= MAX_CONTEXT:
            raise InputError(f"--context must be from 1 to {MAX_CONTEXT:,}, not {context:,}.")
        for batch in batches or (1, min(prompt, context)):
            if batch < 1:
                raise InputError(f"--batch must be 1 or more, not {batch}.")
            if batch <= context:
                lengths.append((batch, context))
    for batch in set(batches) - {batch for batch, _ in lengths}:
        raise InputError(f"the context holds the batch too. Raise --context to {batch}.")
    return sorted(set(lengths))


def read_scenarios(
    model: Model, builds: Sequence[LlamaCpp], given: Given, scratch: Scratch
) -> list[Scenario]:
    kv_dtypes = [*dict.fromkeys(options.KV_DTYPE.values(given))]
    for dtype in (each for each in kv_dtypes if each not in options.CACHE_DTYPES):
        raise InputError(
            f"--kv-dtype takes {any_of(options.CACHE_DTYPES)}, not {dtype}. Change it."
        )
    devices, threads = (AXES[name].option.values(given) for name in ("device", "threads"))
    # One build's types serve all, so that builds are raced on the same file.
    spellings: dict[str, str] = {}
    for typed in read_mixes(model, given):
        own = typed if typed == options.OWN_TYPES else mix_named(typed, builds[0])[0]
        spellings.setdefault(SAVED_DTYPES.parse("", own)[0], typed)
    headers = {
        mix: _under_mix(model.header, typed, builds[0], scratch) for mix, typed in spellings.items()
    }
    lengths = read_lengths(model, given, any(llama.cards for llama in builds))
    rows = product(lengths, builds, devices, threads, kv_dtypes, [*spellings])
    host_free_bytes = limits.host_memory().available_bytes

    @cache
    def place(
        mix: str, llama: LlamaCpp, asked: Placement, context: int
    ) -> tuple[Placement, list[DeviceMemory]]:
        with closing(scratch.sparse(headers[mix])) as file:
            if llama.cards and asked.device != "none":
                asked = replace(asked, split=llama.split(file, asked, context))
            memory = llama.memory(file, asked, context)
        free = {card.name: card.free_bytes for card in llama.cards}
        for each in memory:
            each.free_bytes = free.get(each.device, host_free_bytes)
        return asked, memory

    scenarios = []
    for (batch, context), llama, device, count, kv_dtype, mix in rows:
        asked = Placement(_device(llama, device), count or limits.default_threads(), kv_dtype.value)
        placement, memory = place(mix, llama, asked, context)
        scenarios.append(
            Scenario(spellings[mix], mix, headers[mix], llama, placement, batch, context, memory)
        )
    return scenarios


def mix_named(text: str, llama: LlamaCpp) -> tuple[str, int]:
    """Look up a mix, and give the quantiser's own name and number for it."""
    spelled = {name: dtype for dtype in FLOATS for name in dtype.other_names.split()}
    name = spelled.get(text.lower(), text).upper()
    if name not in llama.mixes or name == "COPY":
        choices = [options.OWN_TYPES, *(each for each in llama.mixes if each != "COPY")]
        error = unknown("type", text.lower(), [each.lower() for each in choices])
        whose = f" The types are those of the first build, {llama.name}." if llama.name else ""
        raise InputError(f"{error}{whose}", options.MIXES.name)
    return llama.mixes[name]


def read_bytes(header: Header) -> int:
    """The bytes of weights that one token reads.

    It is 0 if layers run several times, because the header hides how often.
    """
    if any("loop" in key for key in header.entries if key.startswith(header.architecture)):
        return 0
    return sum(count * size for count, size in matrix_reads(header).values())


def matrix_reads(header: Header) -> dict[str, tuple[int, int]]:
    """For each tensor that a token reads whole, give the matrices read and the bytes of one."""
    experts, used = header.number(".expert_count"), header.number(".expert_used_count")
    drafting = {layer_of(name)[0] for name in header.tensors if ".nextn." in name} - {None}
    is_tied = "output.weight" not in header.tensors
    reads = {}
    for name, tensor in header.tensors.items():
        is_looked_up = name.endswith("embd.weight") and not (
            is_tied and name == "token_embd.weight"
        )
        if is_looked_up or layer_of(name)[0] in drafting:
            continue
        has_experts = used and tensor.shape[2:] == (experts,)
        reads[name] = (
            (used, tensor.size_bytes // experts) if has_experts else (1, tensor.size_bytes)
        )
    return reads


def _device(llama: LlamaCpp, asked: str | None) -> str | None:
    """Translate the device that was asked for into llama.cpp's name for it."""
    if asked is None:
        return None
    if asked.lower() == "cpu":
        return "none"
    names = {card.name.lower(): card.name for card in llama.cards}
    names |= {f"cuda:{number}": card.name for number, card in enumerate(llama.cards)}
    wanted = "cuda0" if asked.lower() == "cuda" else asked.lower()
    if wanted not in names:
        raise unknown("device", asked, ["cpu", *(card.name for card in llama.cards)])
    return names[wanted]


def _under_mix(header: Header, mix: str, llama: LlamaCpp, scratch: Scratch) -> Header:
    """The header that llama-quantize would write."""
    if mix == options.OWN_TYPES:
        return header
    own_name, number = mix_named(mix, llama)
    quantised = (name for name, tensor in header.tensors.items() if tensor.kind.elements > 1)
    original = header.with_types(dict.fromkeys(quantised, F16))  # it quantises only floats
    with closing(scratch.sparse(original)) as file:
        names = llama.types_under(own_name, file)
    kinds = {n: StoredType.named(n) or _new_type(n, llama, scratch) for n in set(names.values())}
    mixed = original.with_types({tensor: kinds[name] for tensor, name in names.items()})
    marks = {"general.quantization_version": _QUANTISATION_VERSION, "general.file_type": number}
    return replace(
        mixed, entries={**mixed.entries, **{k: KeyValue.of(v) for k, v in marks.items()}}
    )


def _new_type(name: str, llama: LlamaCpp, scratch: Scratch) -> StoredType:
    """Learn the number and size of a type that `gguf` lacks, by quantising a tiny model."""
    tiny = KnownModel("llama", 1, 256, 2, 2, 256, 256).header()
    with closing(scratch.sparse(tiny)) as source, closing(scratch.empty()) as target:
        llama.quantise_embedding(name, source, target)
        written, _ = read_header(target.file, f"the sample of {name}")
    return written.tensors["token_embd.weight"].kind._replace(name=name)
