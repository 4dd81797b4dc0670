/* bcryptprimitives.dll for Wine 8, which lacks it. Rust's standard library imports this one function from it. */
#include <windows.h>
#include <bcrypt.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *bytes, SIZE_T byte_count) {
    return BCRYPT_SUCCESS(BCryptGenRandom(NULL, bytes, (ULONG)byte_count, BCRYPT_USE_SYSTEM_PREFERRED_RNG));
}
