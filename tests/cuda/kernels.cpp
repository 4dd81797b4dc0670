// The kernels' source, on a machine whose threads are fibers.

#include "emulator.h"

#include <ucontext.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <vector>

namespace {

enum class SyncPoint { Exit, Barrier, Shuffle, Product, ProductF64 };

struct Fiber {
    void *resume[5];
    SyncPoint sync_point;
    int line;
    // The arguments and results of its synchronization point.
    int number;
    uint64_t value;
    const void *a, *b;
    void *c;
};

constexpr unsigned BLOCK = 256, LANES = 32, MAX_SHARED_BYTES = 99 << 10;
Fiber fibers[BLOCK];
void *scheduler[5];
std::function<void()> body;

// swapcontext would make a system call at each switch.
[[noreturn, gnu::noipa]] void jump(void **to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void swap(void **from, void **to) {
    if (!__builtin_setjmp(from)) jump(to);
}

[[gnu::noipa]] void enter(const ucontext_t *fiber) {
    if (!__builtin_setjmp(scheduler)) setcontext(fiber);
}

std::vector<CUfunc_st> &get_registry() {
    static std::vector<CUfunc_st> all;
    return all;
}

template <typename To, typename From> To bit_cast(From from) { return __builtin_bit_cast(To, from); }

// What follows replaces kernels/intrinsics.cuh and of the language's own additions.
#define NYSTEP_INTRINSICS
#define __device__
#define __shared__ static
#define __noinline__ __attribute__((noinline))
#define KERNEL(name, Argument, argument, blocks)                                                                       \
    void name(const Argument &);                                                                                       \
    const bool name##_is_known =                                                                                       \
        (get_registry().push_back(                                                                                     \
             {#name, sizeof(Argument),                                                                                 \
              [](const void *input_values) { name(*static_cast<const Argument *>(input_values)); }, 48 << 10}),        \
         true);                                                                                                        \
    void name(const Argument &argument)

using std::fabs, std::fma, std::fmax, std::fmin, std::isfinite, std::pow, std::sqrt;

struct {
    unsigned x;
} threadIdx, blockIdx;
alignas(32) uint8_t dynamic_shared[MAX_SHARED_BYTES];

Fiber &suspend(SyncPoint sync_point, int line) {
    Fiber &fiber = fibers[threadIdx.x];
    fiber.sync_point = sync_point, fiber.line = line;
    swap(fiber.resume, scheduler);
    return fiber;
}

int __syncthreads_or(int flag, int line = __builtin_LINE()) {
    fibers[threadIdx.x].number = flag;
    return suspend(SyncPoint::Barrier, line).number;
}

void __syncthreads(int line = __builtin_LINE()) { __syncthreads_or(0, line); }

template <typename T> T __shfl_xor_sync(unsigned, T x, int distance, int line = __builtin_LINE()) {
    memcpy(&fibers[threadIdx.x].value, &x, sizeof(T));
    fibers[threadIdx.x].number = distance;
    memcpy(&x, &suspend(SyncPoint::Shuffle, line).value, sizeof(T));
    return x;
}

void __syncwarp(int line = __builtin_LINE()) { __shfl_xor_sync(~0u, 0, 0, line); }

template <typename T> void multiply_accumulate(T (&c)[4], const T (&a)[4], const T (&b)[2]) {
    Fiber &fiber = fibers[threadIdx.x];
    fiber.a = a, fiber.b = b, fiber.c = c;
    suspend(sizeof(T) == 4 ? SyncPoint::Product : SyncPoint::ProductF64, 0);
}

template <int COUNT> void store_words(void *address, const uint32_t (&words)[COUNT]) {
    if (reinterpret_cast<uintptr_t>(address) % sizeof(words)) abort_with_fault("a vector store is not aligned");
    for (int index = 0; index < COUNT; index++) static_cast<uint32_t *>(address)[index] = words[index];
}

void prefetch_to_l2(const void *) {}
double rsqrt(double x) { return 1 / sqrt(x); }
template <typename T> T *in_global(T *pointer) { return pointer; }
uint32_t __float_as_uint(float x) { return bit_cast<uint32_t>(x); }
float __uint_as_float(uint32_t bits) { return bit_cast<float>(bits); }
double __hiloint2double(uint32_t high, uint32_t low) { return bit_cast<double>(uint64_t(high) << 32 | low); }
float from_f16(uint16_t bits) { return bit_cast<_Float16>(bits); }
uint16_t round_to_f16(float x) { return bit_cast<uint16_t>(_Float16(x)); }
uint32_t round_to_f16_pair(float low, float high) { return round_to_f16(low) | uint32_t(round_to_f16(high)) << 16; }
// What tensor cores read of an operand.
float truncate_operand(float x) { return __uint_as_float(__float_as_uint(x) & ~0x1fffu); }
double truncate_operand(double x) { return x; }

#include "kernels.cu"

// The fragments as CUTLASS lays them out (cute/atom/mma_traits_sm80.hpp, SM80_16x8x8_F32TF32TF32F32_TN): lane
// and value give an index into A (16×8), Bᵀ (8×8) and C (16×8), each column-major.
template <typename T> void multiply_fragments(Fiber *warp) {
    T a[128], b[64], c[128] = {};
    for (unsigned lane = 0; lane < LANES; lane++) {
        const T *own_a = static_cast<const T *>(warp[lane].a), *own_b = static_cast<const T *>(warp[lane].b);
        for (int v = 0; v < 4; v++) a[lane % 4 * 16 + lane / 4 + v % 2 * 8 + v / 2 * 64] = truncate_operand(own_a[v]);
        for (int v = 0; v < 2; v++) b[lane % 4 * 8 + lane / 4 + v * 32] = truncate_operand(own_b[v]);
    }
    for (int column = 0; column < 8; column++)
        for (int k = 0; k < 8; k++)
            for (int row = 0; row < 16; row++) c[row + 16 * column] += a[row + 16 * k] * b[column + 8 * k];
    for (unsigned lane = 0; lane < LANES; lane++)
        for (int v = 0; v < 4; v++)
            static_cast<T *>(warp[lane].c)[v] += c[lane % 4 * 32 + lane / 4 + v % 2 * 16 + v / 2 * 8];
}

bool is_converged(const Fiber *first, unsigned count) {
    for (unsigned position = 1; position < count; position++)
        if (first[position].sync_point != first->sync_point || first[position].line != first->line) return false;
    return true;
}

// Runs a warp to its next barrier, or to its end.
void run_warp(unsigned first, unsigned reversal) {
    for (Fiber *warp = fibers + first;;) {
        for (unsigned lane = 0; lane < LANES; lane++) {
            threadIdx.x = first + (lane ^ reversal % LANES);
            swap(scheduler, fibers[threadIdx.x].resume);
        }
        if (!is_converged(warp, LANES)) abort_with_fault("the lanes of a warp are at different synchronization points");
        if (warp->sync_point == SyncPoint::Product) {
            multiply_fragments<float>(warp);
        } else if (warp->sync_point == SyncPoint::ProductF64) {
            multiply_fragments<double>(warp);
        } else if (warp->sync_point == SyncPoint::Shuffle) {
            uint64_t input_values[LANES];
            for (unsigned lane = 0; lane < LANES; lane++) input_values[lane] = warp[lane].value;
            for (unsigned lane = 0; lane < LANES; lane++) warp[lane].value = input_values[lane ^ warp[lane].number];
        } else {
            return;
        }
    }
}

void start_fibers() {
    static std::array<char, 65536 + 320> stacks[BLOCK];
    for (threadIdx.x = 0; threadIdx.x < BLOCK; threadIdx.x++) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {stacks[threadIdx.x].data(), 0, stacks[threadIdx.x].size()};
        makecontext(
            &context,
            [] {
                for (;;) suspend(SyncPoint::Exit, 0), body();
            },
            0);
        enter(&context);
    }
}

void run_block(unsigned block, size_t shared, unsigned reversal) {
    blockIdx.x = block;
    memset(dynamic_shared, 0xff, shared);
    do {
        for (unsigned first = 0; first < BLOCK; first += LANES) run_warp(first ^ reversal / LANES * LANES, reversal);
        if (!is_converged(fibers, BLOCK)) abort_with_fault("the threads of a block are at different barriers");
        int any = 0;
        for (const Fiber &fiber : fibers) any |= fiber.number;
        for (Fiber &fiber : fibers) fiber.number = any;
    } while (fibers->sync_point == SyncPoint::Barrier);
}

} // namespace

#ifdef COUNT_TRAFFIC
// While it is 0, kernels that run jobs are skipped.
extern "C" {
int emulator_counts_traffic;
}

// Runs the first matrix of each job, since the others move as many bytes, and prints the kernel, blocks and bytes.
static void count_traffic(CUfunction kernel, unsigned blocks, size_t shared, const void *argument) {
    uint64_t bytes = 0;
    take_byte_count();
    if (kernel->argument_size != sizeof(Launch)) {
        run_block(0, shared, 0);
        bytes = take_byte_count();
    } else if (emulator_counts_traffic) {
        const Launch &launch = *static_cast<const Launch *>(argument);
        for (const LaunchJob *job = launch.jobs, *end = job + launch.job_count; job < end; job++) {
            const uint64_t job_blocks = (job + 1 < end ? job[1].first_block : blocks) - job->first_block;
            for (uint32_t task = 0; task < job->descriptor->task_count; task++)
                run_block(job->first_block + task, shared, 0);
            bytes += take_byte_count() * (job_blocks / job->descriptor->task_count);
        }
    }
    if (emulator_counts_traffic) printf("%s %u %lu\n", kernel->name, blocks, bytes), fflush(stdout);
}
#endif

CUfunction find_kernel(const char *name) {
    for (CUfunc_st &kernel : get_registry())
        if (!strcmp(kernel.name, name)) return &kernel;
    return nullptr;
}

void run_grid(CUfunction kernel, unsigned blocks, unsigned threads, size_t shared, const void *argument) {
    static unsigned random = (start_fibers(), 1);
    if (threads != BLOCK || threads != THREADS) abort_with_fault("a block has the wrong size");
    body = [=] { kernel->run(argument); };
#ifdef COUNT_TRAFFIC
    return count_traffic(kernel, blocks, shared, argument);
#endif
    // A missing barrier, or a block that depends on another, then gives different bits from one run to the next.
    random = random * 1664525 + 1013904223;
    const unsigned reversal = random >> 31 ? BLOCK - 1 : 0;
    for (unsigned block = 0; block < blocks; block++)
        run_block(reversal ? blocks - 1 - block : block, shared, reversal);
}
