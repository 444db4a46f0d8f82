"""A checkout like llama.cpp's, which builds in a second into a real ggml and a program of tests.

Its one source file stands in front of the real kernels of ssm_conv and cumsum, and can edit what
they give. Each build has its own copy of the real libraries, so two can be loaded together.
"""

import shutil
from pathlib import Path

from ggbench.backends.ggml.locate import default_library
from tests.standin.small_ggml import git

KERNELS = """#define _GNU_SOURCE
#include <dlfcn.h>
#include <unistd.h>
#include "ggml.h"

typedef void Kernel(void *, struct ggml_tensor *);

void ggml_compute_forward_ssm_conv(void *params, struct ggml_tensor *dst) {
    ((Kernel *)dlsym(RTLD_NEXT, __func__))(params, dst);
    // SSM_CONV
}

void ggml_compute_forward_cumsum(void *params, struct ggml_tensor *dst) {
    GGML_ASSERT(dst->data);
    ((Kernel *)dlsym(RTLD_NEXT, __func__))(params, dst);
    // CUMSUM
}

void choose_kernel(void *params, struct ggml_tensor *dst) {
    switch (dst->op) {
        case GGML_OP_SSM_CONV:
            ggml_compute_forward_ssm_conv(params, dst);
            break;
        case GGML_OP_CUMSUM:
            ggml_compute_forward_cumsum(params, dst);
            break;
        default:
            break;
    }
}
"""
_CMAKE = """
set(bin ${{CMAKE_BINARY_DIR}}/bin)
configure_file("{real}/libggml.so" ${{bin}}/libggml-list.so COPYONLY)
configure_file("{real}/libggml-cpu.so" ${{bin}}/libggml-cpu.so COPYONLY)
configure_file("{real}/libggml-base.so" ${{bin}}/libggml-base.so COPYONLY)
add_library(ggml src/ggml-cpu/ops.c)
target_include_directories(ggml PUBLIC include)
target_link_directories(ggml PUBLIC ${{bin}})
target_link_options(ggml PUBLIC -Wl,--no-as-needed)
target_link_libraries(ggml PUBLIC ggml-list ggml-cpu ggml-base dl)
"""
_OTHER_FILES = (
    "ggml/src/ggml-cuda/ssm-conv.cu",
    "ggml/src/ggml-cpu/arch/other/quants.c",
    "src/llama-graph.cpp",
    "tools/server/server.cpp",
)


def make_checkout(top):
    top, real = Path(top), default_library().parent
    files = dict.fromkeys(_OTHER_FILES, "int unused;\n")
    files["ggml/src/ggml-cpu/ops.c"] = KERNELS
    files["ggml/CMakeLists.txt"] = _CMAKE.format(real=real)
    files["tests/test-backend-ops.cpp"] = Path(__file__).with_name("backend_ops.cpp").read_text()
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)
    (top / "ggml/include").mkdir()
    for header in ("ggml.h", "ggml-alloc.h", "ggml-backend.h"):
        shutil.copy(real.parents[1] / "include" / header, top / "ggml/include")
    git(top, "init", "--initial-branch=master")
    git(top, "add", ".")
    git(top, "commit", "-m", "first")


def replace_in(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new, 1))
