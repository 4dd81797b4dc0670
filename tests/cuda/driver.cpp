// The driver's functions that the library and the tests call, compiled against NVIDIA's own declarations.

#include "emulator.h"

#include <elf.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

using Work = std::function<void()>;

struct CUctx_st {
    int capability, retain_count;
};
struct CUgraph_st {
    std::vector<Work> nodes;
    bool invalidated = false;
};
struct CUstream_st {
    CUcontext context;
    std::deque<Work> queue;
    // The work that has ever left the queue.
    size_t completed_count;
    CUgraph capture;
    CUgreenCtx green = nullptr;
};
// It stands for itself as a CUcontext too, and shares all else with its device's primary context.
struct CUgreenCtx_st : CUctx_st {
    CUcontext primary;
};
struct CUevent_st {
    std::shared_ptr<CUstream_st> stream;
    size_t position;
};
struct CUmod_st {
    std::string image;
};

// For the tests of the contract.
extern "C" {
struct {
    uint64_t launches, waits, allocations, copies, live;
} emulator_counts;
uint64_t emulator_allocated_bytes;
// If set, any address outside the emulator's heap is managed memory, so that a framework's CPU tensors can be stepped.
int emulator_host_is_managed;
}

std::recursive_mutex driver_lock;

void abort_with_fault(const char *what) {
    fprintf(stderr, "CUDA emulator: %s\n", what);
    abort();
}

namespace {

constexpr size_t PAGE = 4096, MARGIN = 256, MEMORY = size_t(8) << 30;
// A device that gets machine code, one that gets PTX under this driver, and one that is too old.
CUctx_st contexts[] = {{9, 0}, {12, 0}, {7, 0}};
thread_local std::vector<CUcontext> context_stack;
std::map<CUstream, std::shared_ptr<CUstream_st>> streams;

CUgreenCtx find_green(CUcontext context) {
    const bool is_primary = context >= std::begin(contexts) && context < std::end(contexts);
    return is_primary ? nullptr : static_cast<CUgreenCtx>(context);
}

CUcontext get_primary_context() {
    const CUgreenCtx green = find_green(context_stack.back());
    return green ? green->primary : context_stack.back();
}

struct Allocation {
    size_t bytes, pages;
    CUcontext context;
};
char *const heap =
    static_cast<char *>(mmap(nullptr, MEMORY, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
std::map<char *, Allocation> allocations;
size_t heap_end = 0;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

// Device memory can be touched only while one of these lives.
struct Access {
    static inline int depth = 0;
    Access() {
        if (!depth++) mprotect(heap, heap_end, PROT_READ | PROT_WRITE);
    }
    ~Access() {
        if (!--depth) mprotect(heap, heap_end, PROT_NONE);
    }
};

const Allocation *find_allocation(const void *start, size_t bytes) {
    char *first = static_cast<char *>(const_cast<void *>(start));
    auto found = allocations.upper_bound(first);
    if (found == allocations.begin()) return nullptr;
    --found;
    return first + bytes <= found->first + found->second.bytes ? &found->second : nullptr;
}

// No stream waits for the default one.
std::shared_ptr<CUstream_st> &resolve_stream(CUstream stream) {
    if (stream) return streams.at(stream);
    auto &own = streams[reinterpret_cast<CUstream>(context_stack.back())];
    if (!own) own.reset(new CUstream_st{get_primary_context(), {}, 0, nullptr, find_green(context_stack.back())});
    return own;
}

void run_queued_work(CUstream_st &stream, size_t position = SIZE_MAX) {
    if (stream.queue.empty()) return;
    Access access;
    while (!stream.queue.empty() && stream.completed_count < position) {
        const Work work = std::move(stream.queue.front());
        stream.queue.pop_front(), stream.completed_count++;
        work();
    }
}

// Returns whether there was a capture.
bool invalidate_captures() {
    bool found = false;
    for (const auto &[handle, stream] : streams)
        if (stream->capture) found = stream->capture->invalidated = true;
    return found;
}

bool is_managed(const void *start) { return emulator_host_is_managed && (start < heap || start >= heap + MEMORY); }

} // namespace

bool has_context() { return !context_stack.empty() && context_stack.back()->retain_count; }
bool is_device_range(const void *start, size_t bytes) { return !bytes || find_allocation(start, bytes) || is_managed(start); }
bool is_capturing(CUstream stream) { return resolve_stream(stream)->capture; }

void enqueue(CUstream handle, Work work) {
    CUstream_st &stream = *resolve_stream(handle);
    if (stream.context != get_primary_context()) abort_with_fault("a stream of another context");
    if (stream.capture) stream.capture->nodes.push_back(std::move(work));
    else stream.queue.push_back(std::move(work));
}

#define CALL std::lock_guard lock(driver_lock)
#define IN_CONTEXT \
    CALL;          \
    if (!has_context()) return CUDA_ERROR_INVALID_CONTEXT
// For a call that synchronizes the context.
#define NOT_IN_CAPTURE \
    IN_CONTEXT;        \
    if (invalidate_captures()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
// For a call that NVIDIA's manual names potentially unsafe.
#define RELAXED_IN_CAPTURE                                                       \
    IN_CONTEXT;                                                                  \
    if (capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED && invalidate_captures()) \
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
#define REQUIRE(condition) \
    if (!(condition)) return CUDA_ERROR_INVALID_VALUE

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = 12020, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char **text) { return *text = "rejected by the emulator", CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { return *count = std::size(contexts), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return *value = 132, CUDA_SUCCESS;
    if (attribute == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) return *value = 0, CUDA_SUCCESS;
    REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    return *value = contexts[device].capability, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    CALL;
    return (*context = contexts + device)->retain_count++, emulator_counts.live++, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    CALL;
    return contexts[device].retain_count--, emulator_counts.live--, CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) { return context_stack.push_back(context), CUDA_SUCCESS; }

CUresult cuCtxPopCurrent(CUcontext *context) {
    IN_CONTEXT;
    return *context = context_stack.back(), context_stack.pop_back(), CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    return *context = has_context() ? context_stack.back() : nullptr, CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    if (!context_stack.empty()) context_stack.pop_back();
    return cuCtxPushCurrent(context);
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id) { return *id = size_t(context), CUDA_SUCCESS; }

CUresult cuCtxGetDevice(CUdevice *device) {
    IN_CONTEXT;
    return *device = get_primary_context() - contexts, CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
    NOT_IN_CAPTURE;
    // The newest first, so that work which should have waited for an older stream does not.
    for (auto stream = streams.rbegin(); stream != streams.rend(); ++stream)
        if (stream->second->context == context_stack.back()) run_queued_work(*stream->second);
    return emulator_counts.waits++, CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    NOT_IN_CAPTURE;
    const auto *bytes = static_cast<const char *>(image);
    const auto *elf = static_cast<const Elf64_Ehdr *>(image);
    const size_t size = memcmp(bytes, ELFMAG, SELFMAG) ? strlen(bytes) : elf->e_shoff;
    return *module = new CUmod_st{std::string(bytes, size)}, emulator_counts.live++, CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    NOT_IN_CAPTURE;
    return delete module, emulator_counts.live--, CUDA_SUCCESS;
}

// The image must have the kernel too. PTX also shows the size of its argument, which must be the one that it has here.
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    IN_CONTEXT;
    if (!(*function = find_kernel(name))) return CUDA_ERROR_NOT_FOUND;
    const std::string argument = name + ("_param_0[" + std::to_string((*function)->argument_size) + "]");
    const bool is_elf = module->image.compare(0, SELFMAG, ELFMAG) == 0;
    return module->image.find(is_elf ? std::string(".text.") + name : argument) == std::string::npos
               ? CUDA_ERROR_NOT_FOUND
               : CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    IN_CONTEXT;
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= 99 << 10);
    return function->max_shared_bytes = value, CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void **arguments,
                        void **extra) {
    IN_CONTEXT;
    REQUIRE(blocks && grid_y * grid_z * block_y * block_z == 1 && int(shared) <= function->max_shared_bytes && !extra);
    std::vector<uint64_t> argument((function->argument_size + 7) / 8);
    memcpy(argument.data(), arguments[0], function->argument_size);
    enqueue(stream, [=] { run_grid(function, blocks, threads, shared, argument.data()); });
    return emulator_counts.launches++, CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *pointer, size_t bytes) {
    NOT_IN_CAPTURE;
    REQUIRE(bytes);
    if (bytes > MEMORY) return CUDA_ERROR_OUT_OF_MEMORY;
    const size_t pages = (bytes + 2 * MARGIN + PAGE - 1) / PAGE;
    char *first = heap;
    for (const auto &[start, other] : allocations) {
        if (first + pages * PAGE <= start - MARGIN) break;
        first = start - MARGIN + other.pages * PAGE;
    }
    if (first + pages * PAGE > heap + MEMORY) return CUDA_ERROR_OUT_OF_MEMORY;
    heap_end = std::max<size_t>(heap_end, first + pages * PAGE - heap);
    Access access;
    memset(first, 0xff, bytes + 2 * MARGIN);
    emulator_allocated_bytes += bytes;
    allocations[first + MARGIN] = {bytes, pages, get_primary_context()};
    return *pointer = CUdeviceptr(first + MARGIN), emulator_counts.allocations++, emulator_counts.live++, CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr pointer) {
    RELAXED_IN_CAPTURE;
    char *start = reinterpret_cast<char *>(pointer);
    REQUIRE(allocations.count(start));
    const Allocation freed = allocations[start];
    {
        Access access;
        for (const char *margin : {start - MARGIN, start + freed.bytes})
            if (std::count(margin, margin + MARGIN, char(0xff)) != MARGIN) abort_with_fault("a write outside an allocation");
    }
    if (freed.pages > 256) madvise(start - MARGIN, freed.pages * PAGE, MADV_DONTNEED);
    allocations.erase(start);
    heap_end = allocations.empty()
                   ? 0
                   : allocations.rbegin()->first - MARGIN - heap + allocations.rbegin()->second.pages * PAGE;
    return emulator_counts.live--, CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **pointer, size_t bytes, unsigned) {
    NOT_IN_CAPTURE;
    return *pointer = memset(malloc(bytes), 0xff, bytes), emulator_counts.allocations++, emulator_counts.live++,
           CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *device, void *host, unsigned) {
    return *device = CUdeviceptr(host), CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *pointer) {
    RELAXED_IN_CAPTURE;
    return free(pointer), emulator_counts.live--, CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values, CUdeviceptr pointer) {
    CALL;
    const Allocation *found = find_allocation(reinterpret_cast<void *>(pointer), 1);
    for (unsigned index = 0; index < count; index++) {
        int &value = *static_cast<int *>(values[index]);
        switch (attributes[index]) {
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: value = found ? CU_MEMORYTYPE_DEVICE : 0; break;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: value = found ? found->context - contexts : -2; break;
        case CU_POINTER_ATTRIBUTE_IS_MANAGED: value = is_managed(reinterpret_cast<void *>(pointer)); break;
        default: return CUDA_ERROR_INVALID_VALUE;
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t bytes, CUstream stream) {
    IN_CONTEXT;
    REQUIRE(is_device_range(reinterpret_cast<void *>(target), bytes));
    return enqueue(stream, [=] { memset(reinterpret_cast<void *>(target), value, bytes); }), CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void *source, size_t bytes, CUstream stream) {
    IN_CONTEXT;
    REQUIRE(is_device_range(reinterpret_cast<void *>(target), bytes));
    enqueue(stream, [=] { memcpy(reinterpret_cast<void *>(target), source, bytes); });
    return emulator_counts.copies++, CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
    IN_CONTEXT;
    REQUIRE(is_device_range(reinterpret_cast<void *>(target), bytes));
    REQUIRE(is_device_range(reinterpret_cast<void *>(source), bytes));
    enqueue(stream, [=] { memcpy(reinterpret_cast<void *>(target), reinterpret_cast<void *>(source), bytes); });
    return emulator_counts.copies++, CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void *target, CUdeviceptr source, size_t bytes, CUstream stream) {
    IN_CONTEXT;
    REQUIRE(is_device_range(reinterpret_cast<void *>(source), bytes));
    enqueue(stream, [=] { memcpy(target, reinterpret_cast<void *>(source), bytes); });
    return emulator_counts.copies++, CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned) {
    IN_CONTEXT;
    const auto created = std::make_shared<CUstream_st>(CUstream_st{context_stack.back(), {}, 0, nullptr});
    return streams[*stream = created.get()] = created, CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
    IN_CONTEXT;
    return run_queued_work(*stream), streams.erase(stream), CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    IN_CONTEXT;
    if (is_capturing(stream)) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    return run_queued_work(*resolve_stream(stream)), emulator_counts.waits++, CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
    IN_CONTEXT;
    const CUstream_st &found = *resolve_stream(stream);
    return *context = found.green ? found.green : found.context, CUDA_SUCCESS;
}

CUresult cuStreamGetGreenCtx(CUstream stream, CUgreenCtx *green) {
    IN_CONTEXT;
    return *green = resolve_stream(stream)->green, CUDA_SUCCESS;
}

// It takes no resources.
CUresult cuGreenCtxCreate(CUgreenCtx *green, CUdevResourceDesc, CUdevice device, unsigned) {
    return *green = new CUgreenCtx_st{contexts[device], contexts + device}, CUDA_SUCCESS;
}

CUresult cuCtxFromGreenCtx(CUcontext *context, CUgreenCtx green) { return *context = green, CUDA_SUCCESS; }

CUresult cuGreenCtxStreamCreate(CUstream *stream, CUgreenCtx green, unsigned, int) {
    CALL;
    const auto created = std::make_shared<CUstream_st>(CUstream_st{green->primary, {}, 0, nullptr, green});
    return streams[*stream = created.get()] = created, CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned) {
    IN_CONTEXT;
    return *event = new CUevent_st{}, emulator_counts.live++, CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    IN_CONTEXT;
    return delete event, emulator_counts.live--, CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    IN_CONTEXT;
    if (is_capturing(stream)) return CUDA_ERROR_CAPTURED_EVENT;
    return *event = {resolve_stream(stream), resolve_stream(stream)->completed_count + resolve_stream(stream)->queue.size()}, CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    RELAXED_IN_CAPTURE;
    return !event->stream || event->stream->completed_count >= event->position ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
    RELAXED_IN_CAPTURE;
    if (event->stream) run_queued_work(*event->stream, event->position);
    return emulator_counts.waits++, CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    return std::swap(*mode, capture_mode), CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    IN_CONTEXT;
    if (is_capturing(stream)) return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
    if (event->stream) enqueue(stream, [recorded = *event] { run_queued_work(*recorded.stream, recorded.position); });
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    IN_CONTEXT;
    return *status = is_capturing(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE,
           CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
    IN_CONTEXT;
    return stream->capture = new CUgraph_st, CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    IN_CONTEXT;
    *graph = std::exchange(stream->capture, nullptr);
    return (*graph)->invalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long) {
    return *executable = reinterpret_cast<CUgraphExec>(graph), CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    IN_CONTEXT;
    for (const Work &node : reinterpret_cast<CUgraph>(executable)->nodes) enqueue(stream, node);
    return CUDA_SUCCESS;
}
