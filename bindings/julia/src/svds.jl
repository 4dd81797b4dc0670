"""
The result of [`svds`](@ref). It unpacks as `U, S, V`, largest first, so that `U * Diagonal(S) * V'` approximates the
matrix. `residuals` are the larger norms of `A * v - s * u` and `A' * u - s * v`. The counts are as in `Eigenpairs`.
"""
struct SingularTriplets{T}
    U::Matrix{T}
    S::Vector{Float64}
    V::Matrix{T}
    residuals::Vector{Float64}
    passes::Int
    products::Int
    converged::Int
end

Base.iterate(triplets::SingularTriplets, index=1) = iterate((triplets.U, triplets.S, triplets.V), index)

"""
    NyStep.svds(A, k=6; progress=nothing, options...) -> SingularTriplets

The `k` largest singular values of a matrix of any size, and their vectors.

`A` is a dense or sparse matrix, or an operator with `size`, `eltype`, `mul!(Y, A, X)` and `mul!(Y, A', X)`. The
`options` are `tol`, `max_passes`, `block_size`, `threads` and `seed`. `progress` and [`Unfinished`](@ref) are as for
[`eigs`](@ref).
"""
function svds(A, k::Integer=6; progress=nothing, options...)
    has_stored_entries(A) && return run_svds(describe_matrix(A), k, Callbacks(progress), format_options(options))
    T = get_compute_type(eltype(A))
    shape = size(A)
    length(shape) == 2 || throw(DimensionMismatch("A must have 2 dimensions, but has size $shape"))
    callbacks = Callbacks(
        progress, Product((Y, X) -> mul!(Y, A, X), T, shape), Product((Y, X) -> mul!(Y, A', X), T, reverse(shape)))
    return run_svds(describe_operator(callbacks, T, shape), k, callbacks, format_options(options))
end

function run_svds(descriptor::MatrixDescriptor, k::Integer, callbacks::Callbacks, options::String)
    T = eltype(descriptor)
    (; rows, columns) = descriptor.matrix
    # The library rejects a k that is out of range, before it writes anything.
    capacity = 0 < k <= min(rows, columns) ? k : 1
    U, V = Matrix{T}(undef, rows, capacity), Matrix{T}(undef, columns, capacity)
    S, residuals = zeros(capacity), zeros(capacity)
    fields = Ref(C.nys_singular_triplets(;
        values=pointer(S), left_vectors=pointer(U), right_vectors=pointer(V), residuals=pointer(residuals),
        column_major=1))
    args = Ref(create_solver_args(callbacks))
    error = ErrorBuffer()
    status = GC.@preserve U S V residuals with_callbacks(callbacks) do
        C.nys_svds(descriptor, k, options, args, fields, error)
    end
    (; passes, products, converged) = fields[]
    return check_result(status, error, SingularTriplets{T}(U, S, V, residuals, passes, products, converged))
end
