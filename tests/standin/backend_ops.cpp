// Stands in for ggml's test-backend-ops. It takes the same options and prints the same lines, and
// it runs a few cases of two ops on a real ggml.

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml.h"

struct Case { const char *op; int width; };
static const Case TESTS[] = {
    {"SSM_CONV", 8}, {"SSM_CONV", 16}, {"SSM_CONV", 32}, {"CUMSUM", 8}, {"CUMSUM", 16},
    // MORE CASES
    {nullptr, 0}};
static const Case PERFORMANCE[] = {{"SSM_CONV", 256}, {nullptr, 0}};

static bool agree(int, ggml_tensor *a, ggml_tensor *b, void *is_ok) {
    for (int i = 0; i < ggml_nelements(a) && *(bool *)is_ok; i++) {
        double error = fabs(((float *)a->data)[i] - ((float *)b->data)[i]);
        if (error > 1e-3) printf("[%s] ERR = %.9f > 0.001000000 ", ggml_op_desc(a), error);
        *(bool *)is_ok = error <= 1e-3;
    }
    return true;
}

static const char *run(Case each, ggml_backend_t backend, bool is_timed) {
    ggml_context *context = ggml_init({1 << 20, nullptr, true});
    ggml_tensor *x = ggml_new_tensor_2d(context, GGML_TYPE_F32, 8, each.width);
    ggml_tensor *taps = ggml_new_tensor_2d(context, GGML_TYPE_F32, 4, each.width);
    ggml_tensor *out = *each.op == 'S' ? ggml_ssm_conv(context, x, taps) : ggml_cumsum(context, x);
    if (!ggml_backend_supports_op(backend, out)) return "not supported [CPU]";
    ggml_backend_alloc_ctx_tensors(context, backend);
    for (int i = 0; i < 8 * each.width; i++) ((float *)x->data)[i] = i % 7;
    for (int i = 0; i < 4 * each.width; i++) ((float *)taps->data)[i] = i % 3;
    ggml_cgraph *graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, out);
    if (is_timed) return ggml_backend_graph_compute(backend, graph) ? "FAIL" : "1 runs";
    bool is_ok = true;
    ggml_backend_t reference = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr);
    ggml_backend_compare_graph_backend(backend, reference, graph, agree, &is_ok, nullptr, 0);
    return is_ok ? "\033[1;32mOK\033[0m" : "\033[1;31mFAIL\033[0m";
}

int main(int count, char **words) {
    if (!strcmp(words[1], "--list-ops")) return !printf("  CUMSUM\n  SSM_CONV\n");
    bool is_timed = !strcmp(words[1], "perf");
    ggml_backend_load_all();
    ggml_backend_t backend = ggml_backend_init_by_name(words[3], nullptr);
    if (!backend) return printf("error: no device named '%s'\n", words[3]);
    printf("Backend 2/2: %s\n", words[3]);
    for (const Case *each = is_timed ? PERFORMANCE : TESTS; each->op; each++) {
        char name[99];
        snprintf(name, sizeof name, "%s(type=f32,ne=[8,%d])", each->op, each->width);
        if (!strcmp(words[1], "support") || (count > 5 && !strstr(words[5], name))) continue;
        const char *result = run(*each, backend, is_timed);
        printf("  %s: %s\n", name, result);
        fflush(stdout);
    }
}
