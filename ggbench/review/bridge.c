// Loaded into ggml's test-backend-ops, this gives it three abilities.
//
// Through GGML_BACKEND_PATH, it offers a second build's device under the name "change".
// Through LD_PRELOAD with GGBENCH_LIST set, it prints each node's shape, and refuses every case.
// Through LD_PRELOAD otherwise, it times the first case, on both builds if there is a second.
//
// GGBENCH_CHANGE is the second build's libggml, whose libraries have been renamed. No header of
// ggml is needed, because a finished build has none.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <glob.h>
#include <inttypes.h>
#include <libgen.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { FEWEST_TURNS = 3, MOST_TURNS = 100, ROUNDS_IF_SLOW_TO_START = 5, CALLS_IN_ALL = 80 };
static const double SAMPLE_S = 250e-6, ROUND_S = 0.15, SLOW_START_S = 1;

// Both are only the first members of ggml's structs.
struct device { const char *(*get_name)(void *); };
struct tensor { int type; void *buffer; int64_t shape[4]; };

struct side { void *library; void *backend; };

static void stop(const char *cause) {
    fprintf(stderr, "error: %s\n", cause);
    _exit(2);
}

static void *function(void *library, const char *name) {
    void *found = dlsym(library, name);
    if (!found) stop(dlerror());
    return found;
}

#define GGML(library, name, result, ...) ((result (*)(__VA_ARGS__))function(library, "ggml_" #name))

// Its libraries must find each other's functions before those of the first build.
static void *load_change(void) {
    const int flags = RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND;
    void *library = dlopen(getenv("GGBENCH_CHANGE"), flags);
    if (!library) stop(dlerror());
    if (GGML(library, backend_dev_count, size_t, void)() == 0) { // its backends are modules
        char *folder = dirname(strdup(getenv("GGBENCH_CHANGE")));
        char *pattern;
        glob_t modules = {0};
        if (asprintf(&pattern, "%s/*.so", folder) > 0) glob(pattern, 0, NULL, &modules);
        for (size_t i = 0; i < modules.gl_pathc; i++) dlopen(modules.gl_pathv[i], flags);
        unsetenv("GGML_BACKEND_PATH");
        GGML(library, backend_load_all_from_path, void, const char *)(folder);
    }
    return library;
}

static struct device *device_in(void *library) {
    void *device = GGML(library, backend_dev_by_name, void *, char *)(getenv("GGBENCH_DEVICE"));
    if (!device) stop("a build lacks the device");
    return device;
}

static const char *name_of_change(void *device) {
    return "change";
}

void *ggml_backend_init(void) {
    void *library = load_change();
    struct device *device = device_in(library);
    device->get_name = name_of_change;
    return GGML(library, backend_dev_backend_reg, void *, void *)(device);
}

bool ggml_backend_supports_op(void *backend, struct tensor *node) {
    if (!getenv("GGBENCH_LIST")) {
        return GGML(RTLD_NEXT, backend_supports_op, bool, void *, void *)(backend, node);
    }
    if (strcmp(GGML(RTLD_NEXT, op_desc, char *, void *)(node), "NONE") != 0) {
        const int64_t *shape = node->shape;
        printf("shape %" PRId64 "x%" PRId64 "x%" PRId64 "x%" PRId64 "\n", shape[0], shape[1],
               shape[2], shape[3]);
    }
    return false;
}

static double now_s(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

// Calls are queued behind one wait, as an engine queues them on a card.
static double time_call_s(struct side side, void *graph, int calls) {
    int (*compute)(void *, void *) = function(side.library, "ggml_backend_graph_compute_async");
    void (*synchronize)(void *) = function(side.library, "ggml_backend_synchronize");
    double start_s = now_s(CLOCK_MONOTONIC);
    for (int i = 0; i < calls; i++) {
        if (compute(side.backend, graph) != 0) stop("ggml could not compute the graph");
    }
    synchronize(side.backend);
    return (now_s(CLOCK_MONOTONIC) - start_s) / calls;
}

static void start_backend(struct side *side, void *graph) {
    void *library = side->library;
    void *device = device_in(library);
    side->backend = GGML(library, backend_dev_init, void *, void *, char *)(device, NULL);
    void *registry = GGML(library, backend_dev_backend_reg, void *, void *)(device);
    void (*set_threads)(void *, int) = GGML(library, backend_reg_get_proc_address, void *, void *,
                                            char *)(registry, "ggml_backend_set_n_threads");
    if (set_threads) set_threads(side->backend, atoi(getenv("GGBENCH_THREADS")));
    // The first call allocates scratch. Its address changes the time, so each round draws one.
    void *volatile padding = malloc(16 * (1 + rand() % 1024));
    (void)padding;
    time_call_s(*side, graph, 1);
}

// Prints one line: "round", the calls in a sample, and then each side's time, turn after turn.
static void time_round(struct side *sides, int count, void *graph) {
    for (int i = 0, first = rand(); i < count; i++) {
        start_backend(&sides[(first ^ i) % count], graph);
    }
    int calls = 1;
    while (time_call_s(sides[0], graph, calls) * calls < SAMPLE_S) calls *= 2;

    double times_s[MOST_TURNS][2];
    double end_s = now_s(CLOCK_MONOTONIC) + ROUND_S;
    int turns = 0;
    while (turns < FEWEST_TURNS || (turns < MOST_TURNS && now_s(CLOCK_MONOTONIC) < end_s)) {
        for (int i = 0, first = rand(); i < count; i++) {
            int side = (first ^ i) % count;
            times_s[turns][side] = time_call_s(sides[side], graph, calls);
        }
        turns++;
    }
    printf("round %d", calls);
    for (int i = 0; i < turns * count; i++) printf(" %.4e", times_s[i / count][i % count]);
    printf("\n");
    fflush(stdout);
}

// With GGBENCH_PATIENCE, SIGALRM ends a case whose inputs or whose rounds need more seconds.
__attribute__((constructor)) static void limit_the_start(void) {
    setvbuf(stdout, NULL, _IOLBF, 0); // so that a crash loses no line
    if (getenv("GGBENCH_PATIENCE")) alarm(atoi(getenv("GGBENCH_PATIENCE")));
}

static void limit_the_calls(void *backend, void *graph) {
    alarm(0);
    struct side own = {RTLD_DEFAULT, backend};
    time_call_s(own, graph, 1); // it is the first to touch the result's pages
    double needed_s = CALLS_IN_ALL * time_call_s(own, graph, 1);
    if (needed_s > atoi(getenv("GGBENCH_PATIENCE"))) raise(SIGALRM);
}

// The program's first call is a warm-up of the case's own graph, with its inputs in place.
int ggml_backend_graph_compute(void *backend, void *graph) {
    // Quantising a large case's inputs takes many seconds, which several rounds must share.
    bool was_slow = now_s(CLOCK_PROCESS_CPUTIME_ID) > SLOW_START_S;
    if (getenv("GGBENCH_PATIENCE")) limit_the_calls(backend, graph);
    struct side sides[2] = {{RTLD_DEFAULT}, {getenv("GGBENCH_CHANGE") ? load_change() : NULL}};
    int count = sides[1].library ? 2 : 1;
    srand(getpid() ^ (long)(1e6 * now_s(CLOCK_MONOTONIC)));

    struct tensor *result = GGML(RTLD_DEFAULT, graph_node, void *, void *, int)(graph, -1);
    size_t result_bytes = GGML(RTLD_DEFAULT, nbytes, size_t, void *)(result);
    size_t all_bytes = GGML(RTLD_DEFAULT, backend_buffer_get_size, size_t, void *)(result->buffer);
    printf("\nresult %zu %zu", result_bytes, all_bytes);
    for (int axis = 0; axis < 4; axis++) printf(" %lld", (long long)result->shape[axis]);
    printf("\n");

    int rounds = was_slow && count == 2 ? ROUNDS_IF_SLOW_TO_START : 1;
    for (int i = 0; i < rounds; i++) {
        time_round(sides, count, graph);
        for (int side = 0; side < count; side++) {
            GGML(sides[side].library, backend_free, void, void *)(sides[side].backend);
        }
    }
    _exit(0);
}
