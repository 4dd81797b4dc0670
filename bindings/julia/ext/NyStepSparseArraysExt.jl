"Lets the eigensolvers read a `SparseMatrixCSC` in place, and the optimizer reject one."
module NyStepSparseArraysExt

import NyStep
using NyStep: C, MatrixDescriptor, get_dtype, get_compute_type
using SparseArrays

NyStep.issparse(::AbstractSparseArray) = true
NyStep.convert_to_csc(A::AbstractMatrix) = SparseMatrixCSC(A)

function NyStep.describe_matrix(A::SparseMatrixCSC{Tv,Ti}; transposed::Bool=false) where {Tv,Ti}
    T, Index = get_compute_type(Tv), Ti === Int32 ? Int32 : Int64
    converted = convert(SparseMatrixCSC{T,Index}, A)
    rows, columns = transposed ? reverse(size(A)) : size(A)
    offsets, indices, values = SparseArrays.getcolptr(converted), rowvals(converted), nonzeros(converted)
    length(offsets) == size(A, 2) + 1 ||
        throw(ArgumentError("the sparse matrix has $(size(A, 2)) columns but $(length(offsets)) offsets"))
    matrix = C.nys_matrix(;
        format=transposed ? C.NYS_CSR : C.NYS_CSC, dtype=get_dtype(T), rows, columns, values=pointer(values),
        offsets=pointer(offsets), indices=pointer(indices), entries=min(length(indices), length(values)),
        index_dtype=Index === Int32 ? C.NYS_I32 : C.NYS_I64, index_base=1)
    return MatrixDescriptor(matrix, converted)
end

end
