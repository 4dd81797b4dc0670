// Completes a symmetric f16 matrix of which cuBLAS has computed the blocks on and above the diagonal.
//
// A thread transposes 8×8 elements in its registers, and a block takes MIRROR_TILE × MIRROR_TILE.

#include "block_context.cuh"

static_assert(MIRROR_TILE * MIRROR_TILE == 64 * THREADS);

KERNEL(mirror, Launch, launch, 4) {
    BlockContext block_context;
    if (!block_context.locate_job(launch)) return;
    const Instruction &instruction = *block_context.descriptor->instructions;
    const uint32_t block_size = instruction.tile[0], tiles_per_side = block_size / MIRROR_TILE;
    const uint32_t tile = block_context.task % (tiles_per_side * tiles_per_side);
    // The blocks above the diagonal are numbered column by column.
    uint32_t block_row = block_context.task / (tiles_per_side * tiles_per_side), block_column = 1;
    while (block_row >= block_column) block_row -= block_column++;
    const int row =
        block_row * block_size + tile / tiles_per_side * MIRROR_TILE + get_warp() / 2 * 32 + get_lane() / 8 * 8;
    const int column =
        block_column * block_size + tile % tiles_per_side * MIRROR_TILE + get_warp() % 2 * 64 + get_lane() % 8 * 8;

    const Strided<uint16_t> matrix = block_context.get_view(0).as<uint16_t>();
    Vec4<uint32_t> pairs[8];
    UNROLLED(line, 8) pairs[line] = *reinterpret_cast<const Vec4<uint32_t> *>(&matrix(row + line, column));
    UNROLLED(line, 8) {
        Vec4<uint32_t> transposed;
        UNROLLED(word, 4) {
            const uint32_t low = pairs[2 * word].data[line / 2], high = pairs[2 * word + 1].data[line / 2];
            transposed.data[word] = line % 2 ? low >> 16 | (high & 0xffff0000) : (low & 0xffff) | high << 16;
        }
        *reinterpret_cast<Vec4<uint32_t> *>(&matrix(column + line, row)) = transposed;
    }
}
