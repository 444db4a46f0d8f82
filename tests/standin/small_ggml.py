"""A git checkout that builds, in a second, into a real ggml with an add of its own.

Its one source file stands in front of the `ggml` extra's libraries, so an edit to it gives a
build that really computes something else.
"""

import os
import shutil
import subprocess
from pathlib import Path

from ggbench.backends.ggml.locate import default_library

SOURCE = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include "ggml.h"

typedef __typeof__(ggml_add)* Binary;

struct ggml_tensor* ggml_add(struct ggml_context* c, struct ggml_tensor* a, struct ggml_tensor* b) {
    const char* name = "ggml_add";
    // EDIT
    return ((Binary)dlsym(RTLD_NEXT, name))(c, a, b);
}
"""
_CMAKE = """
option(GGML_SUBTRACTS "" OFF)
add_library(ggml src/ggml.c)
target_include_directories(ggml PRIVATE include)
target_link_options(ggml PRIVATE -Wl,--no-as-needed)
target_link_libraries(ggml PRIVATE {libraries} dl)
if(GGML_SUBTRACTS)
    target_compile_definitions(ggml PRIVATE SUBTRACTS)
endif()
"""


def git(folder, *words):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    done = subprocess.run(["git", *identity, "-C", folder, *words], check=True, capture_output=True)
    return done.stdout.decode()


def make_checkout(top, within=""):
    """Gives ggml's folder, which is `within` the top."""
    real, installed, ggml = (
        Path(f"{top}-real").resolve(),
        default_library().parent,
        Path(top, within),
    )
    real.mkdir()
    for library in installed.glob("libggml*"):
        # Under other names, or ggbench would refuse them as another build's.
        copy = real / (library.name.partition(".")[0].replace("ggml", "real") + ".so")
        shutil.copy(library, copy)
        (real / library.name).symlink_to(copy)
    (ggml / "src").mkdir(parents=True)
    (ggml / "include").mkdir()
    shutil.copy(installed.parents[1] / "include/ggml.h", ggml / "include")
    (ggml / "src/ggml.c").write_text(SOURCE)
    libraries = " ".join(f'"{path}"' for path in sorted(real.glob("libreal*")))
    (ggml / "CMakeLists.txt").write_text(_CMAKE.format(libraries=libraries))
    git(top, "init", "--initial-branch=master")
    git(top, "add", ".")
    git(top, "commit", "-m", "first")
    return ggml.resolve()


def edit(ggml, statement):
    (ggml / "src/ggml.c").write_text(SOURCE.replace("// EDIT", statement))


def snapshot(top):
    """Every file with its content and date, git's own too."""
    files = (Path(folder, name) for folder, _, names in os.walk(top) for name in names)
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files if path.exists()}
