// Lets a C++ compiler build our CUDA source for the host. Threads run one after another; where a
// kernel has barriers or shuffles, each thread is a coroutine that yields at them.
#include <ucontext.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static

static struct { unsigned x, y, z; } threadIdx, blockIdx;
static std::vector<float> shared_words;
inline float* dynamic_shared() { return shared_words.data(); }

template <class To, class From> To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}
inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
// In place of the inline PTX instructions.
inline float widen_f16(unsigned short bits) { return same_bits<_Float16>(bits); }
inline unsigned short narrow_f16(float value) { return same_bits<unsigned short>((_Float16)value); }
inline float rough_reciprocal(float value) {  // as far off as the instruction may be
    return value > 0x1p126f ? 0 : nextafterf(1 / value, 0);
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return ((unsigned long long)high << 32 | low) >> shift % 32;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
    const unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned chosen = 0;
    for (int n = 0; n < 4; ++n) chosen |= (bytes >> 8 * (choices >> 4 * n & 7) & 255) << 8 * n;
    return chosen;
}
inline int dot4(unsigned a, unsigned b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
    return sum;
}

// The calling convention lets a kernel ignore the arguments that it does not take.
typedef void (*Kernel)(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*);

struct Offer { unsigned words[6]; };
struct Coroutine {
    ucontext_t context;
    enum { running, shuffling, at_barrier, done } state;
    Offer offered;
    char stack[1 << 15];
};
static Kernel current_kernel;
static void** current_arguments;
static ucontext_t scheduler;
static std::vector<Coroutine> coroutines;

static Offer shuffled[32];  // what the present warp offered

static void yield(decltype(Coroutine::state) state) {
    coroutines[threadIdx.x].state = state;
    swapcontext(&coroutines[threadIdx.x].context, &scheduler);
}
inline void __syncthreads() { yield(Coroutine::at_barrier); }
static void exchange(Offer offer) {
    coroutines[threadIdx.x].offered = offer;
    yield(Coroutine::shuffling);
}
inline float __shfl_sync(unsigned mask, float value, int lane) {
    if (mask != ~0u) abort();
    exchange({__float_as_uint(value)});
    return __uint_as_float(shuffled[lane % 32].words[0]);
}
inline float __shfl_xor_sync(unsigned mask, float value, int distance) {
    return __shfl_sync(mask, value, threadIdx.x ^ distance);
}
// mma.m16n8k16, with the layout of its fragments that the PTX manual gives.
static void add_product(float* sums, Offer offer, float (*widen)(unsigned short)) {
    exchange(offer);
    for (int n = 0; n < 4; ++n) {
        const int row = threadIdx.x % 32 / 4 + n / 2 * 8, column = threadIdx.x % 4 * 2 + n % 2;
        double sum = sums[n];
        for (int k = 0; k < 16; ++k) {
            const unsigned a = shuffled[row % 8 * 4 + k % 8 / 2].words[row / 8 + k / 8 * 2];
            const unsigned b = shuffled[column * 4 + k % 8 / 2].words[4 + k / 8];
            sum += (double)widen(a >> k % 2 * 16) * widen(b >> k % 2 * 16);
        }
        sums[n] = sum;
    }
}
template <class... Words> void add_product_f16(float* sums, Words... words) {
    add_product(sums, {unsigned(words)...}, widen_f16);
}
template <class... Words> void add_product_bf16(float* sums, Words... words) {
    add_product(sums, {unsigned(words)...}, [](unsigned short bits) { return __uint_as_float((unsigned)bits << 16); });
}

// Up to its next barrier or its end, so a warp is as far ahead of the next as it can be.
static bool run_warp(unsigned first) {
    for (;;) {
        unsigned shuffling = 0, done = 0;
        for (threadIdx.x = first; threadIdx.x < first + 32; ++threadIdx.x) {
            Coroutine& thread = coroutines[threadIdx.x];
            if (thread.state != Coroutine::done) swapcontext(&scheduler, &thread.context);
            shuffling += thread.state == Coroutine::shuffling, done += thread.state == Coroutine::done;
        }
        if (!shuffling) return done < 32;
        if (shuffling < 32) fputs("part of a warp missed a shuffle", stderr), abort();
        for (unsigned lane = 0; lane < 32; ++lane) shuffled[lane] = coroutines[first + lane].offered;
    }
}

static void call_kernel() {
    void** a = current_arguments;
    current_kernel(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9]);
}

static void run_block_with_barriers(unsigned threads) {
    coroutines.resize(threads);
    for (Coroutine& thread : coroutines) {
        getcontext(&thread.context);
        thread.context.uc_stack = {thread.stack, 0, sizeof thread.stack};
        thread.context.uc_link = &scheduler;
        thread.state = Coroutine::running;
        makecontext(&thread.context, [] { call_kernel(), coroutines[threadIdx.x].state = Coroutine::done; }, 0);
    }
    for (bool waiting = true; waiting;) {
        waiting = false;
        for (unsigned first = 0; first < threads; first += 32) waiting |= run_warp(first);
    }
}

extern "C" void launch(Kernel kernel, unsigned first_block, unsigned across, unsigned down,
                       unsigned deep, unsigned threads, unsigned shared_bytes, bool has_barriers,
                       void** arguments) {
    if (shared_bytes > 48 << 10) fputs("too much shared memory", stderr), abort();
    current_kernel = kernel, current_arguments = arguments;
    for (blockIdx.z = 0; blockIdx.z < deep; ++blockIdx.z)
        for (blockIdx.y = 0; blockIdx.y < down; ++blockIdx.y)
            for (blockIdx.x = first_block; blockIdx.x < across; ++blockIdx.x) {
                shared_words = std::vector<float>(shared_bytes / 4, NAN);
                if (has_barriers) run_block_with_barriers(threads);
                else for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) call_kernel();
            }
}
