# A leaf's state, and its update as the steps of its arrays: one, or one for each component of a flat vector.

function check_leaf(key::LeafKey, x)
    check_array(() -> format_label(key), x)
    check_eltype(() -> format_label(key), x)
    get_storage(x) isa DenseArray && !(get_storage(x) isa HostStorage) &&
        throw(ArgumentError("$(format_label(key)) is a $(typeof(x)), but NyStep takes only arrays in host memory"))
    return nothing
end

"""
Creates an array's state. `name` is its path, or empty inside another rule, followed by its skip history if it has one.
`alone` is true if no other rule needs its weight delta. `skips` is the number of consecutive skipped steps. Serialized
states contain these field names, so they must not change. A state of release 0.1.0 has no `stats`.
"""
function create_state(rule::Rule, x::AbstractArray, name::String, alone::Bool)
    key = LeafKey(name, x)
    check_leaf(key, x)
    arrays = create_zero_state(@lock LOCK get_state_specs!(rule.recipe, key))
    return (; name, alone, skips=0, arrays, stats=INITIAL_STATS)
end

"The state of a vector for which `NyStep.list_components` has a method."
function create_component_state(rule::Rule, x::AbstractVector)
    components = Any[]
    for (; name, offset, size) in NyStep.list_components(x)
        state = create_state(rule, view_component(get_flat_data(x), offset, size), name, true)
        push!(components, (; offset, size, state))
    end
    return (; element_count=length(x), components)
end

struct UpdatePlan
    steps::Vector{ArrayStep}
    "The buffer that the steps write, or `nothing` if they update the weights in place."
    delta::Union{Nothing,Array}
end

"Checks a leaf's arrays. `is_last_rule` is whether `update!` subtracts the result from the weights unchanged."
plan_update(rule::Rule, state::NamedTuple, x::AbstractArray, grad, is_last_rule::Bool) =
    plan_flat_update(rule, state, get_flat_data(x), get_flat_data(grad), is_last_rule)

function plan_flat_update(rule::Rule, state::NamedTuple, x::AbstractArray{T}, grad, is_last_rule::Bool) where {T}
    has_components = haskey(state, :components)
    key = LeafKey(has_components ? "" : first(split_skip_history(state.name, state.skips)), x)
    check_leaf(key, x)
    has_components && check_size(() -> format_label(key), x, (state.element_count,))
    grad isa Broadcast.Broadcasted || check_array(() -> "the gradient of $(format_label(key))", grad)
    check_size(() -> "the gradient of $(format_label(key))", grad, size(x))
    # An in-place update saves a pass and an array, and lets 16-bit weights be rounded stochastically.
    delta = is_last_rule && x isa Array ? nothing : Array{T}(undef, size(x))
    weights = is_dense_array_of(T, x) ? x : copyto!(Array{T}(undef, size(x)), x)
    has_components || return UpdatePlan([ArrayStep(rule, state, weights, grad, delta)], delta)
    flat_grad = Broadcast.materialize(grad)
    steps = map(state.components) do component
        select(flat) = flat === nothing ? nothing : view_component(flat, component.offset, component.size)
        return ArrayStep(rule, component.state, select(weights), select(flat_grad), select(delta))
    end
    return UpdatePlan(steps, delta)
end

"The results of `apply!`, after the steps of `plan` have run."
function finish_update(state::NamedTuple, plan::UpdatePlan)
    if !haskey(state, :components)
        new_state = only(plan.steps).operands.state::typeof(state)
        return new_state, new_state.skips == 0 ? negate_delta(plan) : nothing
    end
    states = [step.operands.state for step in plan.steps]
    components = Any[(; component..., state) for (component, state) in zip(state.components, states)]
    return (; state..., components), any(state -> state.skips == 0, states) ? negate_delta(plan) : nothing
end

"Optimisers.jl subtracts what a rule returns, unless that is `nothing`."
negate_delta(plan::UpdatePlan) = plan.delta === nothing ? nothing : Broadcast.broadcasted(-, plan.delta)
