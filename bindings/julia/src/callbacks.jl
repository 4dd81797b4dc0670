# Calls from the library into Julia.

"A function `multiply!(Y, X)` that the library calls."
mutable struct Product
    const multiply!::Any
    "X and Y. Julia owns them, so `multiply!` may keep them or write to both."
    blocks::NTuple{2,Matrix}
end

Product(multiply!, T::Type, (rows, columns)) =
    Product(multiply!, (Matrix{T}(undef, columns, 0), Matrix{T}(undef, rows, 0)))

"The context of one solver call. An exception must not unwind through the library, so `exception` stores it."
mutable struct Callbacks
    const progress::Any
    "An operator's product, and then that of its transpose."
    const products::Vector{Product}
    exception::Union{Nothing,Some}
end

Callbacks(progress, products::Product...) = Callbacks(progress, Product[products...], nothing)

"Runs `body` on the context, and returns 1 if it returned `true` or threw."
function guard_callback(body, context::Ptr{Cvoid})
    callbacks = unsafe_pointer_to_objref(context)::Callbacks
    try
        return Int32(reenable_sigint(() -> body(callbacks)) === true)
    catch exception
        callbacks.exception = Some(exception)
        return Int32(1)
    end
end

function run_product(context::Ptr{Cvoid}, index::Int, x::Ptr{Cvoid}, y::Ptr{Cvoid}, columns::Int64)
    return guard_callback(context) do callbacks
        product = callbacks.products[index]
        if size(product.blocks[1], 2) != columns
            product.blocks = map(block -> similar(block, size(block, 1), columns), product.blocks)
        end
        multiply_blocks(product.multiply!, product.blocks..., x, y)
    end
end

multiply_callback(context, x, y, columns) = run_product(context, 1, x, y, columns)
transposed_callback(context, x, y, columns) = run_product(context, 2, x, y, columns)

function multiply_blocks(multiply!, X::Matrix{T}, Y::Matrix{T}, x::Ptr{Cvoid}, y::Ptr{Cvoid}) where {T}
    copyto!(X, unsafe_wrap(Array, Ptr{T}(x), size(X)))
    multiply!(fill!(Y, 0), X)
    copyto!(unsafe_wrap(Array, Ptr{T}(y), size(Y)), Y)
    return nothing
end

function progress_callback(context::Ptr{Cvoid}, pointer::Ptr{C.nys_eigs_status})
    return guard_callback(context) do callbacks
        callbacks.progress === nothing && return false
        status = unsafe_load(pointer)
        values, residuals = map(array -> copy(unsafe_wrap(Array, array, status.k)), (status.values, status.residuals))
        return callbacks.progress((; values, residuals, status.passes, status.products, status.converged))
    end
end

get_multiply_pointer() = @cfunction(multiply_callback, Int32, (Ptr{Cvoid}, Ptr{Cvoid}, Ptr{Cvoid}, Int64))
get_transposed_pointer() = @cfunction(transposed_callback, Int32, (Ptr{Cvoid}, Ptr{Cvoid}, Ptr{Cvoid}, Int64))
get_progress_pointer() = @cfunction(progress_callback, Int32, (Ptr{Cvoid}, Ptr{C.nys_eigs_status}))

"The operator of size `(rows, columns)` whose products are those of `callbacks`."
function describe_operator(callbacks::Callbacks, T::Type, (rows, columns))
    matrix = C.nys_matrix(;
        format=C.NYS_OPERATOR_COLUMNS, dtype=get_dtype(T), rows, columns, multiply=get_multiply_pointer(),
        multiply_transposed=get_transposed_pointer(), context=pointer_from_objref(callbacks), any_columns=1)
    return MatrixDescriptor(matrix, callbacks)
end

"A solver's optional arguments. They always have a progress callback, because an interrupt is detected only there."
create_solver_args(callbacks::Callbacks, start=C_NULL) = C.nys_eigs_args(;
    start=Base.unsafe_convert(Ptr{C.nys_matrix}, start), progress=get_progress_pointer(),
    progress_context=pointer_from_objref(callbacks), progress_interval=callbacks.progress === nothing ? 0.1 : 0)

"""
Runs a C call that may invoke callbacks, and rethrows a callback's exception. An interrupt is deferred until the next
callback. The task stays on its thread if a callback yields, since the library has set that thread's floating-point
mode.
"""
function with_callbacks(call, callbacks::Callbacks)
    task = current_task()
    was_sticky, task.sticky = task.sticky, true
    try
        status = GC.@preserve callbacks disable_sigint(call)
        callbacks.exception === nothing || throw(something(callbacks.exception))
        return status
    finally
        task.sticky = was_sticky
    end
end
