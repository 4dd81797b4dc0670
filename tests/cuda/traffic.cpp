// Counts the memory traffic of the kernels. With COUNT_TRAFFIC, kernels.cpp is compiled so that each of its loads and
// stores calls one of the functions at the end.
//
// It models a cache that is unbounded within a launch and empty at its start. A sector of 32 bytes counts once if it is
// written, and once if it is read before that.

#include "emulator.h"

#include <array>
#include <cstdint>
#include <unordered_map>
#include <utility>

// The bounds of this library, which holds the fibers' stacks and the blocks' shared memory.
extern "C" char __ehdr_start[], _end[] __attribute__((visibility("hidden")));

namespace {

constexpr uintptr_t SECTOR = 32, REGION = 1 << 20;
enum class Access : uint8_t { None, Read, Write };

// The constructors of kernels.cpp already call the hooks.
[[gnu::init_priority(101)]] std::unordered_map<uintptr_t, std::array<Access, REGION / SECTOR>> regions;
uint64_t byte_count;

inline void record_access(uintptr_t address, size_t size, Access access) {
    if (address >= uintptr_t(__ehdr_start) && address < uintptr_t(_end)) return;
    for (uintptr_t sector = address / SECTOR; sector <= (address + size - 1) / SECTOR; sector++) {
        Access &max_access = regions[sector * SECTOR / REGION][sector % (REGION / SECTOR)];
        if (max_access < access) max_access = access, byte_count += SECTOR;
    }
}

} // namespace

uint64_t take_byte_count() {
    regions.clear();
    return std::exchange(byte_count, 0);
}

#define DEFINE_HOOKS(size)                                                                              \
    void __asan_load##size##_noabort(uintptr_t address) { record_access(address, size, Access::Read); } \
    void __asan_store##size##_noabort(uintptr_t address) { record_access(address, size, Access::Write); }

extern "C" {
DEFINE_HOOKS(1)
DEFINE_HOOKS(2)
DEFINE_HOOKS(4)
DEFINE_HOOKS(8)
DEFINE_HOOKS(16)
void __asan_loadN_noabort(uintptr_t address, size_t size) { record_access(address, size, Access::Read); }
void __asan_storeN_noabort(uintptr_t address, size_t size) { record_access(address, size, Access::Write); }
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char *) {}
void __asan_after_dynamic_init() {}
}
