# Checks of whether the library can use an array in place.

get_dtype(::Type{Float32}) = C.NYS_F32
get_dtype(::Type{Float64}) = C.NYS_F64
get_dtype(::Type{Float16}) = C.NYS_F16
get_dtype(::Type) = nothing
@static isdefined(Core, :BFloat16) && (get_dtype(::Type{Core.BFloat16}) = C.NYS_BF16)

"The innermost parent array of `x`."
get_storage(x) = parent(x) isa typeof(x) ? x : get_storage(parent(x))

const HostStorage = @static isdefined(Core, :Memory) ? Union{Array,Memory} : Array

"Whether `strides` and `pointer` describe `x`, in host memory. GPU arrays are `StridedArray`s too."
isstrided(x) = x isa StridedArray && get_storage(x) isa HostStorage
isstrided(x::Union{Adjoint,Transpose,PermutedDimsArray}) = isstrided(parent(x))
isstrided(x::SubArray) = x.indices isa Tuple{Vararg{Base.RangeIndex}} && isstrided(parent(x))

"Extended once SparseArrays is loaded."
issparse(x) = false

"The address of a strided array's first element, valid while it is preserved."
get_address(x::AbstractArray{T}) where {T} = Ptr{Cvoid}(Base.unsafe_convert(Ptr{T}, Base.cconvert(Ptr{T}, x)))

compute_dense_strides(size::Tuple) = Base.size_to_strides(1, size...)

has_size(x, expected) = ndims(x) == length(expected) && all(axis -> size(x)[axis] == expected[axis], 1:ndims(x))

"Whether `x` has these strides. The stride of an axis of length 1 is ignored."
function has_strides(x::AbstractArray, expected)
    actual = strides(x)
    return all(axis -> size(x, axis) <= 1 || actual[axis] == expected[axis], 1:ndims(x))
end

isdense(x) = isstrided(x) && has_strides(x, compute_dense_strides(size(x)))

format_size(size) = isempty(size) ? "0-dimensional" : length(size) == 1 ? "$(size[1])-element" : join(size, '×')

"Throws unless `x` is an array of real numbers that is not sparse. `get_label` is called only on failure."
function check_array(get_label::F, x) where {F}
    x isa AbstractArray{<:Number} ||
        throw(ArgumentError("$(get_label()) must be an array of numbers, not $(typeof(x))"))
    eltype(x) <: Complex && throw(ArgumentError("$(get_label()): complex arrays are not supported"))
    issparse(get_storage(x)) && throw(ArgumentError("$(get_label()): sparse arrays are not supported"))
    return nothing
end

function check_eltype(get_label::F, x) where {F}
    get_dtype(eltype(x)) === nothing && throw(ArgumentError(
        "$(get_label()) must have element type Float32, Float64, Float16 or BFloat16, not $(eltype(x))"))
    return nothing
end

function check_size(get_label::F, x, expected) where {F}
    has_size(x, expected) ||
        throw(DimensionMismatch("$(get_label()) must have size $(Tuple(expected)), not $(size(x))"))
    return nothing
end
