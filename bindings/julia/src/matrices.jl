# Conversion of Julia matrices to the eigensolvers' `nys_matrix`.

"A `nys_matrix`, with the object that owns its memory. `ccall` takes it in place of a pointer."
mutable struct MatrixDescriptor
    const matrix::C.nys_matrix
    const owner::Any
end

Base.cconvert(::Type{Ptr{C.nys_matrix}}, descriptor::MatrixDescriptor) = descriptor
Base.unsafe_convert(::Type{Ptr{C.nys_matrix}}, descriptor::MatrixDescriptor) =
    Ptr{C.nys_matrix}(pointer_from_objref(descriptor))

Base.eltype(descriptor::MatrixDescriptor) = descriptor.matrix.dtype == C.NYS_F32 ? Float32 : Float64

"The type in which the library computes for elements of type `T`."
get_compute_type(::Type{<:Union{Float16,Float32}}) = Float32
get_compute_type(::Type{<:Real}) = Float64
get_compute_type(T::Type) = throw(ArgumentError("matrices of $T are not supported: the element type must be real"))

"Describes a matrix by its entries, which are copied only if the library cannot read them in place."
function describe_matrix(A::AbstractMatrix; transposed::Bool=false)
    T = get_compute_type(eltype(A))
    issparse(get_storage(A)) && return describe_matrix(convert_to_csc(A); transposed)
    dense = eltype(A) === T && isstrided(A) ? A : copyto!(Matrix{T}(undef, size(A)), A)
    (rows, columns), (row_stride, column_stride) = (transposed ? reverse : identity).((size(dense), strides(dense)))
    matrix = C.nys_matrix(;
        format=C.NYS_DENSE, dtype=get_dtype(T), rows, columns, values=get_address(dense), row_stride, column_stride)
    return MatrixDescriptor(matrix, dense)
end

describe_matrix(A::Union{Adjoint{<:Real},Transpose{<:Real}}; transposed::Bool=false) =
    describe_matrix(parent(A); transposed=!transposed)
describe_matrix(column::AbstractVector; transposed::Bool=false) = describe_matrix(reshape(column, :, 1); transposed)

# The library reads both triangles, and the wrapper hides one.
function describe_matrix(A::Union{Symmetric{<:Real},Hermitian{<:Real}}; transposed::Bool=false)
    issymmetric(parent(A)) && return describe_matrix(parent(A))
    return describe_matrix(issparse(get_storage(A)) ? convert_to_csc(A) : Matrix(A))
end

"A wrapped sparse matrix as a `SparseMatrixCSC`. Defined once SparseArrays is loaded."
function convert_to_csc end

"Whether `A` should be passed by its entries. A `Diagonal`, for example, stores only a few of its entries."
has_stored_entries(A) = false
has_stored_entries(A::AbstractMatrix) =
    issparse(get_storage(A)) || get_storage(A) isa Union{HostStorage,BitArray} && length(get_storage(A)) >= length(A)
