# The metadata of each array, and the tree of containers that holds the arrays.

"The metadata with which an array is registered. Sizes and strides are in Julia's order."
Base.@kwdef mutable struct Parameter
    const name::String
    const eltype::DataType
    const size::Vector{Int64}
    const strides::Vector{Int64} = collect(Int64, compute_dense_strides(Tuple(size)))
    const grad_strides::Vector{Int64} = collect(Int64, compute_dense_strides(Tuple(size)))
    group::Int = 0
    batch_dims::Int = 0
    column_dims::Int = 0
    "The number of times that the gradient's strides have changed."
    stride_change_count::Int = 0
    "Whether the tree holds the array more than once. Its gradients are then summed in `buffer`."
    is_tied::Bool = false
    "Whether it was first found as the adjoint or transpose of an array."
    const is_transposed::Bool = false
    "A dense array for gradients that cannot be read in place."
    buffer::Union{Nothing,Array} = nothing
end

"""
Registers `parameter` with its axes reversed, and returns its id. A column-major array is then row-major, which the
library reads fastest, and Flux's (w, h, in, out) kernel is the library's default, out × (in·h·w).
"""
function register_parameter!(handle::OptimizerHandle, parameter::Parameter)
    (; name, group, batch_dims, column_dims) = parameter
    shape, strides, grad_strides = reverse.((parameter.size, parameter.strides, parameter.grad_strides))
    id = Ref{UInt32}()
    GC.@preserve name shape strides grad_strides begin
        param = C.nys_param(;
            name=Base.unsafe_convert(Cstring, name), ndim=length(shape), shape=pointer(shape),
            strides=pointer(strides), grad_strides=pointer(grad_strides), dtype=get_dtype(parameter.eltype),
            group, batch_dims, row_dims=column_dims)
        call(C.nys_add_param, handle, Ref(param), id)
    end
    return id[]
end

"A node of the tree. It is mutable so that passing it through a dynamic call does not allocate."
mutable struct Node
    const name::String
    "The index of its `Parameter`, 0 for a container or `nothing`, or `IGNORED`."
    const index::Int
    const keys::Vector{Any}
    const children::Vector{Node}
end

"The index of a node that is not a parameter, such as an activation function or a layer's size."
const IGNORED = -1

join_path(parent::String, key) = isempty(parent) ? string(key) : "$parent.$key"

# An array that is in no container has no key to name it.
get_array_name(name::String) = isempty(name) ? "weights" : name

format_label(name::String) = "parameter $(repr(get_array_name(name)))"

function check_weights(get_label::F, weights) where {F}
    check_array(get_label, weights)
    check_eltype(get_label, weights)
    isstrided(weights) ||
        throw(ArgumentError("$(get_label()) must be an Array or a strided view of one, not $(typeof(weights))"))
    return nothing
end

"The state of `flatten!`."
struct Traversal
    "Each distinct array with its `Parameter`."
    leaves::Vector{Pair{Parameter,Any}}
    "The index in `leaves` of each array, by the result of `strip_transpose`."
    indices::IdDict{Any,Int}
    "The structs that enclose the current node."
    layers::Vector{Any}
end

Traversal() = Traversal([], IdDict(), [])

"Whether `x` cannot be a parameter and is valid where it is. A struct may refer to one that encloses it."
function is_ignored(traversal::Traversal, @nospecialize(x))
    x isa Function && return true
    isempty(traversal.layers) && return false
    islayer(x) && return any(layer -> layer === x, traversal.layers)
    return x isa AbstractArray{<:Integer} || x isa AbstractRange || !(iscontainer(x) || x isa AbstractArray{<:Number})
end

"Traverses `tree`, and appends each new array with its `Parameter` to `traversal.leaves`."
function flatten!(traversal::Traversal, @nospecialize(tree), name::String)
    tree === nothing && return Node(name, 0, [], [])
    is_ignored(traversal, tree) && return Node(name, IGNORED, [], [])
    container = get_children(tree, tree)
    iscontainer(container) || return Node(name, add_leaf!(traversal, tree, name), [], [])
    # A Dict's iteration order may differ between processes, and the summation order affects rounding.
    child_keys = collect(Any, keys(container))
    container isa Dict && sort!(child_keys; by=string)
    islayer(tree) && push!(traversal.layers, tree)
    children = Node[flatten!(traversal, container[key], join_path(name, key)) for key in child_keys]
    islayer(tree) && pop!(traversal.layers)
    return Node(name, 0, child_keys, children)
end

"Returns the index of the array's `Parameter`."
function add_leaf!((; leaves, indices)::Traversal, @nospecialize(array), name::String)
    check_weights(() -> format_label(name), array)
    index = get!(indices, strip_transpose(array), length(leaves) + 1)
    if index <= length(leaves)
        first(leaves[index]).is_tied = true
        return index
    end
    parameter = Parameter(;
        name=get_array_name(name), eltype=eltype(array), size=collect(Int64, size(array)),
        strides=collect(Int64, strides(array)), is_transposed=strip_transpose(array) !== array)
    push!(leaves, Pair{Parameter,Any}(parameter, array))
    return index
end

matches_selector(prefix::Union{AbstractString,Symbol}, name, _) = name == string(prefix) || startswith(name, "$prefix.")
matches_selector(pattern::Regex, name, _) = occursin(pattern, name)
matches_selector(predicate, name, weights) = predicate(name, weights)::Bool

"Assigns each parameter to the first group that selects it, and returns the groups' options for the library."
function assign_groups!(leaves::Vector{Pair{Parameter,Any}}, @nospecialize(groups))
    return map(enumerate(groups)) do (group, (selector, group_options))
        group_options isa NamedTuple || throw(ArgumentError(
            "the options of group $group must be a named tuple, such as (; weight_decay=0), " *
            "not $(repr(group_options))"))
        options = Dict{Symbol,Any}(pairs(group_options))
        members = [parameter for (parameter, weights) in leaves
                   if parameter.group == 0 && matches_selector(selector, parameter.name, weights)]
        isempty(members) && throw(ArgumentError("group $group, $(repr(selector)), selects no parameter"))
        batch_dims, column_dims = pop!(options, :batch_dims, nothing), pop!(options, :column_dims, nothing)
        for parameter in members
            parameter.group = group
            parameter.batch_dims = something(batch_dims, parameter.batch_dims)
            parameter.column_dims = something(column_dims, parameter.column_dims)
        end
        return format_options(options)
    end
end
