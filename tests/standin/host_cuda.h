// Lets a C++ compiler build our CUDA source for the host. Threads run one after another; where a
// kernel has barriers, each thread is a coroutine that yields at them.
#include <ucontext.h>

#include <cmath>
#include <cstring>
#include <vector>

#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __shared__ static

static struct { unsigned x; } threadIdx, blockIdx;

template <class To, class From> To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}
inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
// In place of the two inline PTX instructions.
inline float widen_f16(unsigned short bits) { return same_bits<_Float16>(bits); }
inline unsigned short narrow_f16(float value) { return same_bits<unsigned short>((_Float16)value); }

// The calling convention lets a kernel ignore the arguments that it does not take.
typedef void (*Kernel)(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*);

struct Coroutine {
    ucontext_t context;
    bool done;
    char stack[1 << 15];
};
static Kernel current_kernel;
static void** current_arguments;
static ucontext_t scheduler;
static std::vector<Coroutine> coroutines;

inline void __syncthreads() { swapcontext(&coroutines[threadIdx.x].context, &scheduler); }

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
        thread.done = false;
        makecontext(&thread.context, [] { call_kernel(), coroutines[threadIdx.x].done = true; }, 0);
    }
    for (bool waiting = true; waiting;) {
        waiting = false;
        for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
            if (!coroutines[threadIdx.x].done) swapcontext(&scheduler, &coroutines[threadIdx.x].context);
            waiting |= !coroutines[threadIdx.x].done;
        }
    }
}

extern "C" void launch(Kernel kernel, unsigned first_block, unsigned blocks, unsigned threads,
                       void** arguments, bool has_barriers) {
    current_kernel = kernel, current_arguments = arguments;
    for (blockIdx.x = first_block; blockIdx.x < blocks; ++blockIdx.x) {
        if (has_barriers) run_block_with_barriers(threads);
        else for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) call_kernel();
    }
}
