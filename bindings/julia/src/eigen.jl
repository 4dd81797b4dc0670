"""
The result of [`eigs`](@ref). It unpacks as `values, vectors`, ordered from the requested end of the spectrum, with the
vectors as columns.

`residuals` are the norms of `A * x - value * x`. `passes` counts passes over the matrix, `products` the vectors that
were multiplied by it, and `converged` the pairs that meet the tolerance.
"""
struct Eigenpairs{T}
    values::Vector{Float64}
    vectors::Matrix{T}
    residuals::Vector{Float64}
    passes::Int
    products::Int
    converged::Int
end

Base.iterate(pairs::Eigenpairs, index=1) = iterate((pairs.values, pairs.vectors), index)

function Base.show(io::IO, pairs::Eigenpairs)
    print(io, "NyStep.Eigenpairs(values=")
    show(IOContext(io, :compact => true, :limit => true), pairs.values)
    print(io, ", order $(size(pairs.vectors, 1)), $(pairs.converged) converged, $(pairs.products) products)")
end

"A solver stopped early, with the `status` `NYS_NOT_CONVERGED` or `NYS_CANCELLED`. `result` is its partial result."
struct Unfinished <: Exception
    status::C.nys_status
    message::String
    result::Any
end

Base.showerror(io::IO, error::Unfinished) = print(io, "NyStep.Unfinished: ", error.message)

"Allocates `k` pairs and passes them to `solver`, which calls the library. Returns its result and the pairs."
function with_eigenpairs(solver, T::Type, order::Integer, k::Integer)
    # The library rejects a k that is out of range, before it writes anything.
    capacity = 0 < k <= order ? k : 1
    values, residuals, vectors = zeros(capacity), zeros(capacity), Matrix{T}(undef, order, capacity)
    pairs = Ref(C.nys_eigenpairs(;
        values=pointer(values), residuals=pointer(residuals), vectors=pointer(vectors),
        dtype=get_dtype(T), column_major=1))
    status = GC.@preserve values residuals vectors solver(pairs)
    return status, Eigenpairs{T}(values, vectors, residuals, pairs[].passes, pairs[].products, pairs[].converged)
end

"""
    NyStep.eigs(A, k=6; start=nothing, progress=nothing, options...) -> Eigenpairs
    NyStep.eigs(multiply!, n, k; eltype=Float64, ...)

`k` eigenpairs of a symmetric matrix, with each eigenvalue repeated according to its multiplicity.

`A` is a dense or sparse matrix, or an operator with `size`, `eltype` and `mul!(Y, A, X)` for matrices `X`. The second
form takes a function `multiply!(Y, X)` for a matrix of order `n`.

- `options` are `which` (`:largest`, `:smallest`, `:magnitude`, or SciPy's `:LA`, `:SA`, `:LM`, `:SM` and `:BE`), `sigma`,
  `tol`, `max_passes`, `block_size`, `factor_memory`, `method` (`:auto` or `:dsrg`), `threads` and `seed`, and for
  `:dsrg` `tiles` and `step`.
- `start` holds 1 to `k` initial estimates of eigenvectors, as columns.
- `progress` is given a named tuple of estimates as they improve, and cancels by returning `true`.

If it is cancelled or does not converge, it throws [`Unfinished`](@ref).

```julia
values, vectors = NyStep.eigs(A, 6; which=:smallest, tol=1e-8)
```
"""
function eigs(A, k::Integer=6; start=nothing, progress=nothing, options...)
    has_stored_entries(A) && return solve(describe_matrix(A), k, Callbacks(progress), start, format_options(options))
    matrix_size = size(A)
    length(matrix_size) == 2 && allequal(matrix_size) ||
        throw(DimensionMismatch("A must be square, but has size $matrix_size"))
    return eigs((Y, X) -> mul!(Y, A, X), matrix_size[1], k; eltype=eltype(A), start, progress, options...)
end

function eigs(multiply!, n::Integer, k::Integer; eltype::Type=Float64, start=nothing, progress=nothing, options...)
    T = get_compute_type(eltype)
    callbacks = Callbacks(progress, Product(multiply!, T, (n, n)))
    return solve(describe_operator(callbacks, T, (n, n)), k, callbacks, start, format_options(options))
end

function solve(descriptor::MatrixDescriptor, k::Integer, callbacks::Callbacks, @nospecialize(start), options::String)
    start_matrix = start === nothing ? C_NULL : describe_matrix(start)::MatrixDescriptor
    error = ErrorBuffer()
    args = create_solver_args(callbacks, start_matrix)
    status, result = GC.@preserve start_matrix with_eigenpairs(eltype(descriptor), descriptor.matrix.rows, k) do pairs
        with_callbacks(() -> C.nys_eigs(descriptor, k, options, Ref(args), pairs, error), callbacks)
    end
    return check_result(status, error, result)
end

"Returns `result` if `status` is `NYS_OK`, and otherwise throws."
function check_result(status, error, result)
    status in (C.NYS_NOT_CONVERGED, C.NYS_CANCELLED) && throw(Unfinished(status, Error(status, error).message, result))
    check_status(status, error)
    return result
end

"""
    NyStep.nystrom(G, rank=32; test=nothing, options...) -> (; vectors, values)

`U, values` such that `U * Diagonal(values) * U'` approximates `G * G'`, in two passes over a dense or sparse `G`.

`test` replaces the Gaussian test matrix, and has the size of `U`. The options are `threads` and `seed`.
"""
function nystrom(G::AbstractMatrix, rank::Integer=32; test::Union{Nothing,AbstractVecOrMat}=nothing, options...)
    descriptor = describe_matrix(G)
    test_matrix = test === nothing ? C_NULL : describe_matrix(test)
    error = ErrorBuffer()
    _, result = with_eigenpairs(eltype(descriptor), size(G, 1), rank) do pairs
        check_status(C.nys_nystrom(descriptor, rank, format_options(options), test_matrix, pairs, error), error)
    end
    return (; result.vectors, result.values)
end
