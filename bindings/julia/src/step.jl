"""
    step!(opt, params, grads; lr, grad_multiplier=1, refresh=nothing) -> Bool

Updates `params` in place. Both trees have the keys that `opt` was created with, and a gradient has the size of
its weights. A gradient of `nothing` leaves an array, or a whole subtree, unchanged.

Returns `false`, and changes nothing, if a gradient is not finite. `grad_multiplier` scales the gradients before
clipping, and `refresh=true` or `false` forces or forbids a refresh of the bases.
"""
function step!(
    opt::Optimizer, params, grads; lr::Real, grad_multiplier::Real=1, refresh::Union{Nothing,Bool}=nothing,
)
    # The library would read 0 as its default, 1.
    iszero(grad_multiplier) && throw(ArgumentError("grad_multiplier must not be 0"))
    mode = refresh === nothing ? C.NYS_REFRESH_AUTO : refresh ? C.NYS_REFRESH_NOW : C.NYS_REFRESH_NEVER
    args = C.nys_step_args(; lr, grad_multiplier, refresh=mode)
    return @lock opt.lock GC.@preserve opt params grads begin
        fill!(opt.grads, C_NULL)
        try
            bind_node!(opt, opt.root, params, grads)
            run_step!(opt, args)
        finally
            empty!(opt.retained)
        end
    end
end

function run_step!(opt::Optimizer, args::C.nys_step_args)
    if opt.is_handle_stale
        old_handle, opt.handle = opt.handle, rebuild_handle(opt)
        opt.is_handle_stale = false
        close(old_handle)
    end
    opt.args[] = args
    call(C.nys_step, opt.handle, opt.weights, opt.grads, length(opt.parameters), opt.args)
    is_applied = C.nys_outcome(opt.handle, opt.handle.error) == C.NYS_OK
    args.grad_multiplier > opt.skipped_multiplier && (opt.skipped_multiplier = 0.0)
    is_applied || record_skip!(opt, args.grad_multiplier)
    return is_applied
end

"""
Warns at the first skip that no loss scaler explains. A `grad_multiplier` other than 1 may be a loss scaler's, which
raises it after an overflow, so such a skip gives a warning only if the multiplier has not risen since the previous one.
"""
@noinline function record_skip!(opt::Optimizer, grad_multiplier::Float64)
    if !opt.has_warned_of_skip && (grad_multiplier == 1 || opt.skipped_multiplier > 0)
        opt.has_warned_of_skip = true
        reason = Error(C.NYS_SKIPPED, opt.handle.error).message
        @warn "$reason. Later skips give no warning: see the result of step! and NyStep.report"
    end
    opt.skipped_multiplier = grad_multiplier
    return nothing
end

"Checks the arrays under `node`, and records their addresses."
function bind_node!(opt::Optimizer, node::Node, weights, grads)
    node.index == IGNORED && return nothing
    normalized = normalize_gradient(grads)
    normalized === nothing && return nothing
    typeof(normalized) === typeof(grads) || push!(opt.retained, normalized)
    if node.index > 0
        bind_leaf!(opt, node.index, weights, normalized)
    elseif weights !== nothing || !isempty(node.keys)
        bind_container!(opt, node, get_children(weights, weights), get_children(normalized, weights))
    end
    return nothing
end

function bind_container!(opt::Optimizer, node::Node, weights, grads)
    check_keys(node, weights, "weights")
    check_keys(node, grads, "gradients")
    iscontainer(weights) && iscontainer(grads) && bind_children!(opt, node, weights, grads)
    return nothing
end

# The structural gradient of an adjoint or a transpose is that of its parent.
bind_leaf!(opt::Optimizer, index::Int, weights::Union{Adjoint,Transpose}, grad::NamedTuple{(:parent,)}) =
    (parent_grad = normalize_gradient(grad.parent)) === nothing ? nothing :
    bind_leaf!(opt, index, weights, transpose(last(push!(opt.retained, parent_grad))))

function bind_leaf!(opt::Optimizer, index::Int, weights, grad)
    parameter = opt.parameters[index]
    is_flipped = parameter.is_tied && (weights isa Union{Adjoint,Transpose}) != parameter.is_transposed
    is_flipped ? bind_array!(opt, index, transpose(weights), transpose(grad)) : bind_array!(opt, index, weights, grad)
    return nothing
end

"Whether `tree` has exactly these keys, in any order."
has_keys(tree::Union{Tuple,Vector}, keys) =
    length(tree) == length(keys) && all(index -> keys[index] === index, eachindex(keys))
has_keys(tree::NamedTuple, keys) =
    length(tree) == length(keys) && all(key -> key isa Symbol && hasfield(typeof(tree), key), keys)

function has_keys(tree::Dict{K}, keys) where {K}
    for key in keys
        key isa K && haskey(tree, key) || return false
    end
    return length(tree) == length(keys)
end

function check_keys(node::Node, tree, tree_name::String)
    iscontainer(tree) && has_keys(tree, node.keys) && return nothing
    subject = isempty(node.name) ? "the $tree_name" : "the $tree_name of $(repr(node.name))"
    format_keys(keys) = sprint(show, Tuple(Iterators.take(keys, 20))) * (length(keys) > 20 ? " and more" : "")
    actual = iscontainer(tree) ? "the keys $(format_keys(keys(tree)))" : "the type $(typeof(tree))"
    throw(ArgumentError("$subject must be a collection with the keys $(format_keys(node.keys)), but have $actual"))
end

function bind_each_child!(opt::Optimizer, node::Node, weights, grads)
    for (key, child) in zip(node.keys, node.children)
        bind_node!(opt, child, get_item(weights, key), get_item(grads, key))
    end
end

get_item(tree::Union{Tuple,Vector}, key) = tree[key::Int]
get_item(tree::NamedTuple, key) = tree[key::Symbol]
get_item(tree::Dict{K}, key) where {K} = tree[key::K]

# Unrolled where the items' types differ, since a loop would box views and inner tuples.
@generated function bind_children!(opt::Optimizer, node::Node, weights, grads)
    isheterogeneous(tree) = tree <: NamedTuple || tree <: Tuple && !allequal(fieldtypes(tree))
    heterogeneous_types = filter(isheterogeneous, [weights, grads])
    isempty(heterogeneous_types) && return :(bind_each_child!(opt, node, weights, grads))
    calls = map(fieldnames(first(heterogeneous_types))) do name
        key = QuoteNode(name)
        return :(bind_node!(opt, get_child(node, $key), weights[$key], grads[$key]))
    end
    return Expr(:block, calls..., nothing)
end

get_child(node::Node, key::Int) = node.children[key]
get_child(node::Node, key::Symbol) = node.children[findfirst(child_key -> child_key === key, node.keys)::Int]

function bind_array!(opt::Optimizer, index::Int, weights, grad)
    parameter = opt.parameters[index]
    check_weights(() -> format_label(parameter.name), weights)
    check_eltype_and_size(() -> format_label(parameter.name), weights, parameter)
    check_array(() -> "the gradient of $(format_label(parameter.name))", grad)
    check_size(() -> "the gradient of $(format_label(parameter.name))", grad, parameter.size)
    opt.grads[index] == C_NULL || return add_tied_gradient!(opt, index, weights, grad)
    update_strides!(opt, parameter.strides, weights)
    opt.weights[index] = get_address(weights)
    # New strides cost a copy of all the state, so a gradient whose strides keep changing is copied instead.
    may_change_strides = parameter.stride_change_count < 2
    is_readable = !parameter.is_tied && eltype(grad) === eltype(weights) && isstrided(grad)
    if is_readable && (may_change_strides || isdense(grad) || has_strides(grad, parameter.grad_strides))
        bind_gradient!(opt, index, grad)
    else
        bind_gradient!(opt, index, copy_to_buffer!(parameter, eltype(weights), grad))
    end
    return nothing
end

function add_tied_gradient!(opt::Optimizer, index::Int, weights::AbstractArray{T,N}, grad) where {T,N}
    parameter = opt.parameters[index]
    get_address(weights) == opt.weights[index] || throw(ArgumentError(
        "$(format_label(parameter.name)) was tied when the optimizer was created, but is now separate arrays"))
    (parameter.buffer::Array{T,N}) .+= grad
    return nothing
end

function check_eltype_and_size(get_label::F, x, parameter::Parameter) where {F}
    eltype(x) === parameter.eltype ||
        throw(ArgumentError("$(get_label()) must have element type $(parameter.eltype), not $(eltype(x))"))
    check_size(get_label, x, parameter.size)
end

function bind_gradient!(opt::Optimizer, index::Int, grad)
    parameter = opt.parameters[index]
    parameter.stride_change_count += update_strides!(opt, parameter.grad_strides, grad)
    opt.grads[index] = get_address(grad)
end

function copy_to_buffer!(parameter::Parameter, ::Type{T}, grad::AbstractArray{<:Number,N}) where {T,N}
    parameter.buffer === nothing && (parameter.buffer = Array{T}(undef, size(grad)))
    return copyto!(parameter.buffer::Array{T,N}, grad)
end

"Copies the strides of `x` to `registered`, and returns whether they differed."
function update_strides!(opt::Optimizer, registered::Vector{Int64}, x)
    has_strides(x, registered) && return false
    copyto!(registered, strides(x))
    return opt.is_handle_stale = true
end
