"""Whether this machine can build CUDA source for the host, as the stand-ins do."""

import functools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

# g++ has this type from release 12 on x86-64, and from 13 on Arm.
_PROBE = b"int main() { volatile _Float16 half = 0; return half != 0; }"


@functools.cache
def compiler_works(*flags):
    if sys.platform != "linux" or not shutil.which("g++"):
        return False
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "probe")
        command = ["g++", *flags, "-xc++", "-", "-o", program]
        if subprocess.run(command, input=_PROBE, capture_output=True).returncode:
            return False
        environment = {"ASAN_OPTIONS": "detect_leaks=0"}
        return subprocess.run(program, capture_output=True, env=environment).returncode == 0


NO_COMPILER = "needs Linux and g++ 12 or later (13 on Arm)"
needs_compiler = pytest.mark.skipif(not compiler_works(), reason=NO_COMPILER)
needs_sanitizers = pytest.mark.skipif(
    not compiler_works("-fsanitize=address,undefined"), reason=f"{NO_COMPILER}, with its sanitizers"
)
