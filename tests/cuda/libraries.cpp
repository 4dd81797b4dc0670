// The calls to cuBLAS and cuSOLVER, handed to the BLAS and LAPACK routines that they mirror.

#include "emulator.h"

#include <cublas_v2.h>
#include <cusolverDn.h>

#include <algorithm>
#include <vector>

struct cublasContext {
    CUstream stream;
    bool has_workspace;
};
struct cusolverDnContext {
    CUstream stream;
};

#define DECLARE(T, p)                                                                                            \
    extern "C" {                                                                                                 \
    void p##gemm_(const char *, const char *, const int *, const int *, const int *, const T *, const void *,    \
                  const int *, const void *, const int *, const T *, void *, const int *);                       \
    void p##syevd_(const char *, const char *, const int *, T *, const int *, T *, T *, const int *, int *,      \
                   const int *, int *);                                                                          \
    void p##geqrf_(const int *, const int *, T *, const int *, T *, T *, const int *, int *);                    \
    void p##orgqr_(const int *, const int *, const int *, T *, const int *, const T *, T *, const int *, int *); \
    }
DECLARE(float, s)
DECLARE(double, d)

#define BLAS_CALL                      \
    std::lock_guard lock(driver_lock); \
    if (!has_context()) return CUBLAS_STATUS_NOT_INITIALIZED

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
    BLAS_CALL;
    return *handle = new cublasContext{}, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    return *handle = {stream, false}, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace, size_t bytes) {
    BLAS_CALL;
    handle->has_workspace = is_device_range(workspace, bytes) && reinterpret_cast<size_t>(workspace) % 256 == 0;
    return handle->has_workspace ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

// A product of f16 factors, with sums in f32.
template <typename Result>
static void multiply_f16(const char *op_a, const char *op_b, const int *m, const int *n, const int *k,
                         const float *alpha, const void *a, const int *lda, const void *b, const int *ldb,
                         const float *beta, void *c, const int *ldc) {
    const auto widen = [](const void *matrix, int rows, int columns, int pitch) {
        const auto *first = static_cast<const _Float16 *>(matrix);
        return std::vector<float>(first, first + size_t(columns - 1) * pitch + rows);
    };
    const auto f32_a = *op_a == 'N' ? widen(a, *m, *k, *lda) : widen(a, *k, *m, *lda);
    const auto f32_b = *op_b == 'N' ? widen(b, *k, *n, *ldb) : widen(b, *n, *k, *ldb);
    auto *result = static_cast<Result *>(c);
    std::vector<float> f32_c(result, result + size_t(*n - 1) * *ldc + *m);
    sgemm_(op_a, op_b, m, n, k, alpha, f32_a.data(), lda, f32_b.data(), ldb, beta, f32_c.data(), ldc);
    for (int column = 0; column < *n; column++)
        std::copy_n(&f32_c[size_t(column) * *ldc], *m, result + size_t(column) * *ldc);
}

// It computes an f32 product in full precision, whatever is allowed.
cublasStatus_t cublasGemmBatchedEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n,
                                   int k, const void *alpha, const void *const a[], cudaDataType a_type, int lda,
                                   const void *const b[], cudaDataType b_type, int ldb, const void *beta,
                                   void *const c[], cudaDataType type, int ldc, int count, cublasComputeType_t compute,
                                   cublasGemmAlgo_t) {
    BLAS_CALL;
    const bool is_f64 = type == CUDA_R_64F, is_a_untransposed = op_a == CUBLAS_OP_N, is_b_untransposed = op_b == CUBLAS_OP_N;
    const bool has_valid_types = a_type == b_type && (a_type == type || (a_type == CUDA_R_16F && type == CUDA_R_32F));
    if (!handle->has_workspace || !has_valid_types || is_f64 != (compute == CUBLAS_COMPUTE_64F) ||
        lda < std::max(1, is_a_untransposed ? m : k) || ldb < std::max(1, is_b_untransposed ? k : n) || ldc < std::max(1, m) ||
        !is_device_range(a, 8 * count) || !is_device_range(b, 8 * count) || !is_device_range(c, 8 * count))
        return CUBLAS_STATUS_INVALID_VALUE;
    const auto run = [&](auto gemm, auto alpha, auto beta) {
        enqueue(handle->stream, [=] {
            for (int index = 0; index < count; index++)
                gemm(is_a_untransposed ? "N" : "T", is_b_untransposed ? "N" : "T", &m, &n, &k, &alpha, a[index], &lda, b[index], &ldb, &beta,
                     c[index], &ldc);
        });
    };
    if (is_f64) run(dgemm_, *static_cast<const double *>(alpha), *static_cast<const double *>(beta));
    else if (a_type == CUDA_R_16F)
        run(type == a_type ? multiply_f16<_Float16> : multiply_f16<float>, *static_cast<const float *>(alpha), *static_cast<const float *>(beta));
    else run(sgemm_, *static_cast<const float *>(alpha), *static_cast<const float *>(beta));
    return CUBLAS_STATUS_SUCCESS;
}

cusolverStatus_t cusolverDnCreate(cusolverDnHandle_t *handle) {
    return *handle = new cusolverDnContext{}, CUSOLVER_STATUS_SUCCESS;
}
cusolverStatus_t cusolverDnSetStream(cusolverDnHandle_t handle, cudaStream_t stream) {
    return handle->stream = stream, CUSOLVER_STATUS_SUCCESS;
}

// The `info` that every factorisation reports.
extern "C" {
int emulator_solver_info;
}

template <typename T>
static cusolverStatus_t factorise(cusolverDnHandle_t handle, int n, T *a, const T *vector, T *work, int len, int *info,
                                  std::function<void()> lapack_call) {
    std::lock_guard lock(driver_lock);
    if (!has_context() || is_capturing(handle->stream)) return CUSOLVER_STATUS_NOT_SUPPORTED;
    if (!is_device_range(a, sizeof(T) * n * n) || !is_device_range(vector, sizeof(T) * n) ||
        !is_device_range(work, sizeof(T) * len) || !is_device_range(info, sizeof(int)))
        return CUSOLVER_STATUS_INVALID_VALUE;
    enqueue(handle->stream, [=] {
        lapack_call();
        if (*info) abort_with_fault("a factorisation failed");
        *info = emulator_solver_info;
    });
    return CUSOLVER_STATUS_SUCCESS;
}

#define SOLVERS(T, P, p)                                                                                               \
    cusolverStatus_t cusolverDn##P##syevd_bufferSize(cusolverDnHandle_t, cusolverEigMode_t, cublasFillMode_t, int n,   \
                                                     const T *, int, const T *, int *len) {                            \
        return *len = 1 + 6 * n + 2 * n * n, CUSOLVER_STATUS_SUCCESS;                                                  \
    }                                                                                                                  \
    cusolverStatus_t cusolverDn##P##geqrf_bufferSize(cusolverDnHandle_t, int, int n, T *, int, int *len) {             \
        return *len = 32 * n, CUSOLVER_STATUS_SUCCESS;                                                                 \
    }                                                                                                                  \
    cusolverStatus_t cusolverDn##P##orgqr_bufferSize(cusolverDnHandle_t, int, int n, int, const T *, int, const T *,   \
                                                     int *len) {                                                       \
        return *len = 64 * n, CUSOLVER_STATUS_SUCCESS;                                                                 \
    }                                                                                                                  \
    cusolverStatus_t cusolverDn##P##syevd(cusolverDnHandle_t handle, cusolverEigMode_t mode, cublasFillMode_t fill,    \
                                          int n, T *a, int lda, T *values, T *work, int len, int *info) {              \
        return factorise(handle, n, a, values, work, len, info, [=] {                                                  \
            const int integers = 3 + 5 * n;                                                                            \
            p##syevd_(mode == CUSOLVER_EIG_MODE_VECTOR ? "V" : "N", fill == CUBLAS_FILL_MODE_LOWER ? "L" : "U", &n, a, \
                      &lda, values, work, &len, std::vector<int>(integers).data(), &integers, info);                   \
        });                                                                                                            \
    }                                                                                                                  \
    cusolverStatus_t cusolverDn##P##geqrf(cusolverDnHandle_t handle, int m, int n, T *a, int lda, T *tau, T *work,     \
                                          int len, int *info) {                                                        \
        return factorise(handle, n, a, tau, work, len, info,                                                           \
                         [=] { p##geqrf_(&m, &n, a, &lda, tau, work, &len, info); });                                  \
    }                                                                                                                  \
    cusolverStatus_t cusolverDn##P##orgqr(cusolverDnHandle_t handle, int m, int n, int k, T *a, int lda, const T *tau, \
                                          T *work, int len, int *info) {                                               \
        return factorise(handle, n, a, tau, work, len, info,                                                           \
                         [=] { p##orgqr_(&m, &n, &k, a, &lda, tau, work, &len, info); });                              \
    }
SOLVERS(float, S, s)
SOLVERS(double, D, d)
