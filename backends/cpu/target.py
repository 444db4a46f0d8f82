"""A processor to compile for, and the compiler."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from llvmlite import binding, ir

from ggbench.backends.cpu.preferences import BY_PROCESSOR, Preferences
from ggbench.backends.kept import remember

CACHE_LINE_BYTES = 64


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str = ""  # as LLVM spells them: "+avx2,-avx512f"

    @staticmethod
    @functools.cache
    def host() -> Target:
        features = binding.get_host_cpu_features().flatten()
        return Target(binding.get_process_triple(), binding.get_host_cpu_name(), features)

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def lanes(self) -> int:
        """How many f32 fill a vector register."""
        return 16 if self.has("avx512f") else 8 if self.has("avx") else 4

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 32 if self.is_arm or self.has("avx512f") else 16

    @property
    def prefers(self) -> Preferences:
        return BY_PROCESSOR.get(self.cpu, Preferences())

    @property
    def has_quick_bf16_dots(self) -> bool:
        return self.has("avx512bf16") and self.prefers.has_quick_bf16_dots

    @property
    def converts_f16(self) -> bool:
        return self.is_arm or self.has("f16c")

    def assembly(self, module: ir.Module) -> str:
        machine = self._machine()
        return str(machine.emit_assembly(self._optimise(module, machine)))

    def compile(self, module: ir.Module) -> MachineCode:
        machine = self._machine()
        code = remember(
            f"{self}{module}", lambda: machine.emit_object(self._optimise(module, machine))
        )
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return MachineCode(engine)

    def _machine(self) -> Any:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        target = binding.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=3, jit=True)

    def _optimise(self, module: ir.Module, machine: Any) -> Any:
        module.triple, module.data_layout = self.triple, str(machine.target_data)
        parsed = binding.parse_assembly(str(module))
        parsed.verify()
        # The IR is already vectorised and unrolled; more of either only lengthens edge loops.
        options = binding.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
        passes = binding.create_pass_builder(machine, options)
        passes.getModulePassManager().run(parsed, passes)
        return parsed


@dataclass(frozen=True)
class MachineCode:
    """Machine code, valid for as long as this object lives."""

    engine: Any

    def address(self, name: str) -> int:
        return int(self.engine.get_function_address(name))
