# Errors, option strings and the ownership of handles.

"A failure that the library reports. `status` is one of the codes in `NyStep.C`, such as `NYS_OVERLAP`."
struct Error <: Exception
    status::C.nys_status
    message::String
end

Base.showerror(io::IO, error::Error) = print(io, "NyStep.Error: ", error.message)

const ErrorBuffer = Base.RefValue{C.nys_error}

@noinline function Error(status::Integer, buffer::ErrorBuffer)
    start = Ptr{UInt8}(pointer_from_objref(buffer)) + fieldoffset(C.nys_error, 2)
    return Error(status, GC.@preserve buffer unsafe_string(start))
end

check_status(status::Integer, buffer::ErrorBuffer) = status == C.NYS_OK ? nothing : throw(Error(status, buffer))

"The NUL-terminated string in a fixed-size C array."
decode_string(chars::Tuple{Vararg{UInt8}}) = String(collect(Iterators.takewhile(!iszero, chars)))

format_option_value(value::Union{Integer,AbstractFloat,AbstractString}) = string(value)
format_option_value(value::Real) = string(Float64(value))
format_option_value(value::Symbol) = replace(String(value), '_' => '-')
format_option_value(value) = ""

"Keyword arguments as the library's `name=value` pairs."
function format_options(@nospecialize(options))
    assignments = String[]
    for (name, value) in pairs(options)
        assignment = "$name=$(format_option_value(value))"
        occursin(r"^\w+=[^\s,=]+$", assignment) ||
            throw(ArgumentError("option $name must be a single number or keyword, not $(repr(value))"))
        push!(assignments, assignment)
    end
    return join(assignments, ' ')
end

"""
Owns a C object of type `T`, and frees it when finalized. `ccall` takes it in place of its pointer, and so
keeps it alive for the call.
"""
mutable struct Handle{T}
    pointer::Ptr{T}
    const error::ErrorBuffer

    function Handle{T}(create, arguments...) where {T}
        pointer, error = Ref(Ptr{T}(C_NULL)), ErrorBuffer()
        check_status(create(arguments..., pointer, error), error)
        return finalizer(close, new{T}(pointer[], error))
    end
end

const OptimizerHandle = Handle{C.nys_optimizer}

OptimizerHandle(options::String) = OptimizerHandle(C.nys_create, options)
destroy(pointer::Ptr{C.nys_optimizer}) = C.nys_destroy(pointer)

function Base.close(handle::Handle)
    destroy(handle.pointer) == C.NYS_OK && (handle.pointer = C_NULL)
    return nothing
end

Base.isopen(handle::Handle) = handle.pointer != C_NULL
Base.cconvert(::Type{Ptr{T}}, handle::Handle{T}) where {T} = handle

function Base.unsafe_convert(::Type{Ptr{T}}, handle::Handle{T}) where {T}
    isopen(handle) || throw(ArgumentError("this object was closed, or was deserialized: use NyStep.save instead"))
    return handle.pointer
end

# The default would copy the pointer, which the original's finalizer frees.
Base.deepcopy_internal(::Handle, ::IdDict) = throw(ArgumentError("a handle cannot be copied: use NyStep.save"))

"Calls a C function whose first argument is a handle and whose last is an error, and throws that error."
@inline call(f::F, handle::Handle, arguments::Vararg{Any,N}) where {F,N} =
    check_status(f(handle, arguments..., handle.error), handle.error)

"Calls a C function that fills a buffer: once for the size, and once for the bytes."
function read_bytes(f, handle::Handle, arguments...)
    byte_count = Ref{UInt64}()
    call(f, handle, arguments..., C_NULL, 0, byte_count)
    bytes = Vector{UInt8}(undef, byte_count[])
    call(f, handle, arguments..., bytes, length(bytes), byte_count)
    return bytes
end

"A group's current options, as a string that `nys_set` accepts."
get_options_string(handle::OptimizerHandle, group::Integer) =
    String(read_bytes(C.nys_options, handle, group)[1:end-1])

"Option `index`, counted from 0, of those that `nys_options` lists for `group`."
function get_option(handle::OptimizerHandle, group::Integer, index::Integer)
    option = Ref(C.nys_option())
    call(C.nys_get_option, handle, group, C_NULL, index, option)
    return option[]
end

"""
The value that `NyStep.options` returns. A float that `nys_options` prints as an integer is an `Int`, and a Boolean or
a keyword is a `Symbol`, such as `:on` or `:auto`.
"""
function decode_value(option::C.nys_option)
    (; kind, number, integer) = option
    kind == C.NYS_OPTION_FLOAT && return isinteger(number) && abs(number) < 1e5 ? Int(number) : number
    kind == C.NYS_OPTION_INTEGER && return integer <= typemax(Int) ? Int(integer) : integer
    return Symbol(decode_string(option.text))
end

"A group's current options, by name."
function get_options(handle::OptimizerHandle, group::Integer)
    options = (get_option(handle, group, index) for index in 0:get_option(handle, group, 0).count-1)
    return Dict{Symbol,Any}(Symbol(decode_string(option.name)) => decode_value(option) for option in options)
end
