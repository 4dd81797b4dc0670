// Symmetric eigenproblems in f64, one to a block: Householder reduction, then the implicit QL iteration.

#include "block_context.cuh"

static_assert(2 * SHARED_ORDER * SHARED_ORDER * sizeof(double) == EIGEN_SHARED);

// The rotations of one QL sweep, which act on the indices from `last` down to `first`.
struct Rotations {
    // Element i is for the plane of i and i + 1.
    Vec<double, 2> cosine_and_sine[MAX_EIGEN_ORDER];
    int first, last;
    bool is_final;
};

struct EigenVectors {
    // Element i of `subdiagonal` joins rows i and i + 1.
    double diagonal[MAX_EIGEN_ORDER], subdiagonal[MAX_EIGEN_ORDER];
    // Reflection k is I − factors[k] · v vᵀ, where v is stored in row k of the matrix, right of the diagonal.
    double factors[MAX_EIGEN_ORDER], products[MAX_EIGEN_ORDER];
    Rotations rotations[2];
};

inline EigenVectors &get_eigen_vectors() {
    __shared__ EigenVectors vectors;
    return vectors;
}

// Beside elements of order 1, a number with a smaller square counts as zero.
constexpr double NEGLIGIBLE_SQUARE = 1e-200;
// Loads that are issued together, before the stores that could alias them.
constexpr int EIGEN_BATCH = 8;

struct EigenSolver {
    // Both are order × order and row-major. Row i of `basis` becomes an eigenvector.
    double *matrix, *basis;
    int order;

    // Copies the upper triangle of `source` to both of the matrix's, and returns the factor that was divided out.
    double load_matrix(const MatrixView &source) const {
        double largest = 0;
        for (int index = threadIdx.x; index < order * order; index += THREADS) {
            const int row = index / order, column = index % order;
            matrix[index] = source.load<double>(get_min(row, column), get_max(row, column));
            basis[index] = row == column;
            largest = fmax(largest, fabs(matrix[index]));
        }
        largest = fmax(block_reduce(largest, [](double x, double y) { return fmax(x, y); }), 0x1p-1000);
        const double inverse = 1 / largest;
        for (int index = threadIdx.x; index < order * order; index += THREADS) matrix[index] *= inverse;
        __syncthreads();
        return largest;
    }

    // Every warp computes the sum for itself, which needs no barrier.
    double compute_dot(const double *x, const double *y, int first) const {
        double sum = 0;
        for (int index = first + get_lane(); index < order; index += WARP) sum = fma(x[index], y[index], sum);
        return sum_lanes(sum);
    }

    // The dot product of `vector` and a column of `source`, from row `first` on.
    double multiply_column(const double *source, int column, const double *vector, int first) const {
        double sums[2] = {};
        for (int row = first; row < order; row += EIGEN_BATCH)
            UNROLLED(offset, EIGEN_BATCH) {
                if (row + offset < order)
                    sums[offset % 2] =
                        fma(source[(row + offset) * order + column], vector[row + offset], sums[offset % 2]);
            }
        return sums[0] + sums[1];
    }

    // Subtracts `get_term(row)` from a column of `target`, in every `step`-th row from `first` on.
    template <typename GetTerm> void subtract(double *target, int column, int first, int step, GetTerm get_term) const {
        for (int top = first; top < order; top += EIGEN_BATCH * step) {
            double results[EIGEN_BATCH];
            UNROLLED(offset, EIGEN_BATCH) {
                const int row = top + offset * step;
                results[offset] = row < order ? target[row * order + column] - get_term(row) : 0;
            }
            UNROLLED(offset, EIGEN_BATCH) {
                if (top + offset * step < order) target[(top + offset * step) * order + column] = results[offset];
            }
        }
    }

    void tridiagonalize() const {
        EigenVectors &shared = get_eigen_vectors();
        for (int k = 0; k < order; k++) {
            double *v = matrix + k * order;
            const double head = k + 1 < order ? v[k + 1] : 0, tail_square = compute_dot(v, v, k + 2);
            const bool reflects = tail_square > NEGLIGIBLE_SQUARE;
            const double norm = sqrt(fma(head, head, tail_square)), reflected = head < 0 ? norm : -norm;
            const double factor = reflects ? 1 / (norm * (norm + fabs(head))) : 0;
            if (threadIdx.x == 0)
                shared.diagonal[k] = v[k], shared.subdiagonal[k] = reflects ? reflected : head,
                shared.factors[k] = factor;
            if (!reflects) continue;
            __syncthreads();
            if (threadIdx.x == 0) v[k + 1] = head - reflected;
            __syncthreads();

            // With p = factor · A v and w = p − ½ factor (pᵀv) v, the reflection is A ← A − v wᵀ − w vᵀ.
            double *p = shared.products;
            for (int column = k + 1 + threadIdx.x; column < order; column += THREADS)
                p[column] = factor * multiply_column(matrix, column, v, k + 1);
            __syncthreads();
            const double correction = factor * compute_dot(p, v, k + 1);
            for (int column = k + 1 + get_lane(); column < order; column += WARP) {
                const double own_v = v[column], own_p = fma(-correction, own_v, p[column]);
                subtract(matrix, column, k + 1 + get_warp(), WARPS,
                         [&](int row) { return fma(v[row], own_p, p[row] * own_v); });
            }
            __syncthreads();
        }
        __syncthreads();
    }

    void apply_reflections(int column) const {
        for (int k = 0; k + 2 < order; k++) {
            const double *v = matrix + k * order;
            const double weight = get_eigen_vectors().factors[k] * multiply_column(basis, column, v, k + 1);
            subtract(basis, column, k + 1, 1, [&](int row) { return weight * v[row]; });
        }
    }

    void apply_rotations(const Rotations &rotations, int column) const {
        if (rotations.first >= rotations.last) return;
        double carry = basis[rotations.last * order + column];
        for (int end = rotations.last; end > rotations.first; end -= EIGEN_BATCH) {
            double loaded[EIGEN_BATCH];
            UNROLLED(offset, EIGEN_BATCH) {
                loaded[offset] = end - offset > rotations.first ? basis[(end - offset - 1) * order + column] : 0;
            }
            UNROLLED(offset, EIGEN_BATCH) {
                if (end - offset <= rotations.first) continue;
                const auto [cosine, sine] = rotations.cosine_and_sine[end - offset - 1].data;
                basis[(end - offset) * order + column] = fma(sine, loaded[offset], cosine * carry);
                carry = fma(cosine, loaded[offset], -sine * carry);
            }
        }
        basis[rotations.first * order + column] = carry;
    }

    // The first index from `first` on whose subdiagonal element is negligible or, with `is_negligible` false, is not.
    // A whole warp searches.
    int find_subdiagonal(int first, bool is_negligible) const {
        int found = order;
        for (int index = first + get_lane(); index < order && found == order; index += WARP)
            if (!(fabs(get_eigen_vectors().subdiagonal[index]) > 0x1p-53) == is_negligible) found = index;
        for (int distance = WARP / 2; distance > 0; distance /= 2)
            found = get_min(found, __shfl_xor_sync(~0u, found, distance));
        return found;
    }

    // One thread's QL sweep with Wilkinson's shift, over an unreduced block.
    static void compute_rotations(Rotations &rotations, int first, int last) {
        double *d = get_eigen_vectors().diagonal, *e = get_eigen_vectors().subdiagonal;
        const double gap = 0.5 * (d[first + 1] - d[first]), root = sqrt(fma(gap, gap, e[first] * e[first]));
        double g = d[last] - d[first] + e[first] * e[first] / (gap < 0 ? gap - root : gap + root);
        double sine = 1, cosine = 1, correction = 0, lower = d[last], upper = d[last - 1], coupling = e[last - 1];
        rotations.first = first, rotations.last = last;
        for (int index = last - 1; index >= first; index--) {
            const double next_upper = d[get_max(index - 1, 0)], next_coupling = e[get_max(index - 1, 0)];
            const double f = sine * coupling, b = cosine * coupling, square = fma(g, g, f * f),
                         below = lower - correction;
            if (square < NEGLIGIBLE_SQUARE) {
                d[index + 1] = below, e[index + 1] = e[last] = 0, rotations.first = index + 1;
                return;
            }
            const double inverse = rsqrt(square), unscaled = fma(upper - below, f, 2 * b * g);
            sine = f * inverse, cosine = g * inverse;
            const double r = unscaled * inverse;
            correction = sine * r, g = fma(cosine, r, -b);
            d[index + 1] = below + correction, e[index + 1] = square * inverse;
            rotations.cosine_and_sine[index] = {cosine, sine};
            lower = upper, upper = next_upper, coupling = next_coupling;
        }
        d[first] = lower - correction, e[first] = g, e[last] = 0;
    }

    // The first warp computes a sweep while the others apply the sweep before it. Returns whether it converged.
    bool diagonalize() const {
        Rotations *rotations = get_eigen_vectors().rotations;
        // An eigenvalue takes fewer than two sweeps on average.
        for (int sweep = 0, first = 0; sweep <= 40 * order; sweep++) {
            Rotations &current = rotations[sweep % 2];
            if (get_warp() == 0) {
                first = find_subdiagonal(first, false);
                const int last = find_subdiagonal(first + 1, true);
                __syncwarp();
                if (get_lane() == 0) current.is_final = first == order;
                if (get_lane() == 0 && first < order) compute_rotations(current, first, last);
            } else {
                for (int column = threadIdx.x - WARP; column < order; column += THREADS - WARP) {
                    if (sweep == 0) apply_reflections(column);
                    else apply_rotations(rotations[1 - sweep % 2], column);
                }
            }
            __syncthreads();
            if (current.is_final) return true;
        }
        return false;
    }

    // Returns whether the iteration converged to finite eigenvalues.
    bool solve(const BlockContext &block_context) const {
        const double scale = load_matrix(block_context.get_view(0));
        tridiagonalize();
        bool is_valid = diagonalize();
        const double *eigenvalues = get_eigen_vectors().diagonal;
        const MatrixView values = block_context.get_view(1), vectors = block_context.get_view(2);
        double *ranks = get_eigen_vectors().products;
        for (int index = threadIdx.x; index < order; index += THREADS) {
            ranks[index] = double(compute_rank(eigenvalues, order, index));
            values.store(int64_t(ranks[index]), 0, eigenvalues[index] * scale);
            is_valid &= isfinite(eigenvalues[index] * scale);
        }
        is_valid = !__syncthreads_or(!is_valid);
        for (int index = threadIdx.x; index < order * order; index += THREADS)
            vectors.store(index % order, int64_t(ranks[index / order]), basis[index]);
        return is_valid;
    }
};

KERNEL(eigen, Launch, launch, 2) {
    BlockContext block_context;
    if (!block_context.locate_job(launch)) return;
    const int order = int(block_context.descriptor->instructions->rows);
    // Two calls, so that the compiler knows the address space of each.
    const auto solve = [&](double *work) {
        return EigenSolver{work, work + order * order, order}.solve(block_context);
    };
    const bool is_valid = order <= int(SHARED_ORDER) ? solve(reinterpret_cast<double *>(dynamic_shared))
                                                     : solve(in_global(block_context.get_elements<double>(3)));
    if (!is_valid && threadIdx.x == 0) launch.decision->eigensolver_failed = 1;
}
