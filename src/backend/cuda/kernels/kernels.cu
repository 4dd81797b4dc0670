// The one translation unit. scripts/build-ptx compiles it to the files that the library embeds.
// Every function is a device function.

#include "intrinsics.cuh"

#include "abi.h"

#include "copy.cu"
#include "eigen.cu"
#include "fused.cu"
#include "generated_loops.cu"
#include "norms.cu"
#include "mirror.cu"
#include "project.cu"
#include "state_scan.cu"
#include "sweep.cu"
#include "update.cu"
#include "decision.cu"

// A step's argument buffers are passed as arguments of this kernel. A copy from the host would need a pinned buffer,
// which could not be reused without a wait, and which a graph would read again when it is replayed.
KERNEL(upload, UploadChunk, chunk, 1) {
    for (uint64_t position = threadIdx.x; position < chunk.len; position += THREADS)
        chunk.target[position] = chunk.words[position];
}
