"""
    NyStep.Stream(n, k; options...)

The `k` leading eigenpairs of an n×n matrix that is never stored in full, in O(nk) memory. Give it either samples with
[`push_samples!`](@ref) or tiles with [`push_tile!`](@ref), and read it at any time with `NyStep.eigs(stream)`.

The options are `threads` and `seed`, for samples `center`, and for tiles `which`.
"""
struct Stream <: HandleOwner
    handle::Handle{C.nys_stream}
    n::Int
    k::Int
    options::String
    lock::ReentrantLock
end

Stream(n::Integer, k::Integer; options...) = Stream(n, k, format_options(options))
Stream(n::Integer, k::Integer, options::String) =
    Stream(Handle{C.nys_stream}(C.nys_stream_create, n, k, options), n, k, options, ReentrantLock())

destroy(pointer::Ptr{C.nys_stream}) = C.nys_stream_destroy(pointer)

get_checkpoint_functions(::Stream) = (
    save=C.nys_stream_save, load=C.nys_stream_load, save_buffer=C.nys_stream_save_buffer,
    load_buffer=C.nys_stream_load_buffer)

Base.deepcopy_internal(stream::Stream, copies::IdDict) =
    get!(() -> load_checkpoint!(Stream(stream.n, stream.k, stream.options), save_checkpoint(stream)), copies, stream)

"""
    NyStep.push_samples!(stream, X) -> stream

Adds one sample, or the columns of a dense or sparse matrix. The stream's matrix is the mean of `x * x'` over all
samples, or with `center=true` their covariance.
"""
function push_samples!(stream::Stream, X::AbstractVecOrMat)
    size(X, 1) == stream.n ||
        throw(DimensionMismatch("samples are columns of length $(stream.n), but the batch has size $(size(X))"))
    @lock stream.lock call(C.nys_stream_push_samples, stream.handle, describe_matrix(X; transposed=true))
    return stream
end

"""
    NyStep.push_tile!(stream, tile, row, column; share=nothing) -> stream

Takes a step on the dense or sparse tile whose first entry is `A[row, column]`. Tiles must cover both triangles evenly,
many times over, preferably in shuffled order.

`share` is the fraction of one pass over `A` that the tile represents, and only scales the eigenvalues. The default
is its area over n². If a pass omits the tiles that are zero and has K others, pass 1/K.
"""
function push_tile!(stream::Stream, tile::AbstractMatrix, row::Integer, column::Integer; share=nothing)
    all(1 .<= (row, column) .<= stream.n + 1 .- size(tile)) || throw(DimensionMismatch(
        "a $(format_size(size(tile))) tile at ($row, $column) is out of bounds for a matrix of order $(stream.n)"))
    # The library would read 0 as its default.
    share == 0 && throw(ArgumentError("share must not be 0"))
    offsets = (row - 1, column - 1)
    @lock stream.lock call(
        C.nys_stream_push_tile, stream.handle, describe_matrix(tile), offsets..., something(share, 0))
    return stream
end

"""
    NyStep.eigs(stream) -> (; values, vectors)

The stream's current eigenpairs. Reading changes nothing. If tiles have covered the matrix unevenly, or too few times,
it throws [`Unfinished`](@ref), whose `result` holds them.
"""
function eigs(stream::Stream)
    error = ErrorBuffer()
    status, result = with_eigenpairs(Float64, stream.n, stream.k) do pairs
        @lock stream.lock C.nys_stream_read(stream.handle, pairs, error)
    end
    if status == C.NYS_NOT_CONVERGED
        fill!(result.residuals, NaN)
        throw(Unfinished(status, Error(status, error).message, result))
    end
    check_status(status, error)
    return (; result.values, result.vectors)
end

"The number of samples or tiles that have been pushed to `stream`."
function pushed(stream::Stream)
    count = Ref{UInt64}()
    @lock stream.lock call(C.nys_stream_count, stream.handle, count)
    return Int(count[])
end

function Base.show(io::IO, stream::Stream)
    isopen(stream) || return print(io, "NyStep.Stream(closed)")
    print(io, "NyStep.Stream(n=$(stream.n), k=$(stream.k), $(pushed(stream)) pushed)")
end
