"""
The nystep optimizer runtime: see [`Optimizer`](@ref) and [`step!`](@ref), or [`Rule`](@ref) for Flux and Lux.
Its eigensolvers are [`eigs`](@ref), [`svds`](@ref), [`nystrom`](@ref) and [`Stream`](@ref).
"""
module NyStep

using LinearAlgebra

export step!

# The library does all the arithmetic, and `step!` is compiled for each tree type, so compile time matters most.
Base.Experimental.@optlevel 1

include("library.jl")

"The C API, as `include/nystep.h` declares it. A struct's keyword constructor does what its `_INIT` macro does."
module C

import ..locate_library

libnystep::String = ""

__init__() = global libnystep = locate_library()

zeroed(::Type{T}) where {T} = T(0)
zeroed(::Type{NTuple{N,T}}) where {N,T} = ntuple(Returns(zeroed(T)), N)

"`@ccall`, during which other threads may collect garbage if this Julia allows it."
macro call(signature)
    return esc(VERSION >= v"1.12" ? :(@ccall gc_safe = true $signature) : :(@ccall $signature))
end

include("capi.jl")

end

include("handle.jl")
include("handle_owner.jl")
include("arrays.jl")
include("trees.jl")
include("parameters.jl")
include("optimizer.jl")
include("step.jl")
include("report.jl")
include("matrices.jl")
include("callbacks.jl")
include("eigen.jl")
include("svds.jl")
include("stream.jl")

"""
    NyStep.Rule(eta=1e-3, [beta, lambda, epsilon]; options...)

An Optimisers.jl rule, for `Optimisers.setup` and so for Flux and Lux. It needs `using Optimisers`.

It takes the options of [`Optimizer`](@ref) except for `groups`. `beta`, `lambda` and `epsilon` have
the same meaning as in `Optimisers.AdamW`. `batch_dims` and `column_dims` apply to arrays of three or more axes.
"""
Rule(args...; options...) = throw(ArgumentError(
    "NyStep.Rule needs Optimisers.jl to be loaded, and a number as its first argument"))

include("precompile.jl")

end
