# Steps any number of arrays in one call of the library.

"The parts of an `ArrayStep` whose types differ between arrays. Each phase of a call dispatches on them once."
mutable struct Operands{W<:AbstractArray,G,D<:Union{Nothing,AbstractArray},S<:NamedTuple}
    "Dense."
    const weights::W
    const grad::G
    "Dense, or `nothing` to update the weights in place."
    const delta::D
    "The call replaces it."
    state::S
end

"One array's part of a call."
mutable struct ArrayStep
    const operands::Operands
    const recipe::Recipe
    const hyperparameters::Hyperparameters
    const key::LeafKey
    const history::SkipHistory
    const update_index::Int
    "The words of scratch that the gradient is copied to, or 0 if it can be read in place."
    const scratch_word_count::Int
end

function ArrayStep(rule::Rule, state::NamedTuple, weights::AbstractArray{T}, grad, delta) where {T}
    path, history = split_skip_history(state.name, state.skips)
    key = LeafKey(path, weights)
    is_readable = is_dense_array_of(T, grad) && get_address(grad) != get_address(weights)
    return ArrayStep(
        Operands(weights, grad, delta, state), (@lock LOCK select_recipe!(rule.recipe, key, state.arrays)),
        (rule.eta * rule.lr_scale, rule.beta..., rule.epsilon, rule.lambda, 1.0), key, history,
        get_stats(state).update_index, is_readable ? 0 : max(cld(length(weights) * sizeof(T), sizeof(Float64)), 1))
end

is_dense_array_of(::Type{T}, x) where {T} = x isa AbstractArray{T} && isdense(x)

"The distinct values of `get_key` over `items`, and each item's index among them. Runs of equal keys are not hashed."
function group_by(get_key::F, items::Vector) where {F}
    keys = [get_key(first(items))]
    key_indices, index = Dict(only(keys) => 1), 1
    indices = Vector{Int}(undef, length(items))
    for (position, item) in enumerate(items)
        key = get_key(item)
        key === keys[index] || (index = get!(() -> length(push!(keys, key)), key_indices, key))
        indices[position] = index
    end
    return keys, indices
end

"Takes one call for the `steps` that share the options of a whole optimizer, such as `clip_norm` and `seed`."
function step_arrays!(steps::Vector{ArrayStep}, records_stats::Bool)
    isempty(steps) && return nothing
    @lock LOCK begin
        recipes, recipe_indices = group_by(step -> step.recipe, steps)
        handle_options, call_indices = group_by(recipe -> split_options!(recipe.options).handle, recipes)
        for index in eachindex(handle_options)
            run_call!(steps[call_indices[recipe_indices].==index], records_stats)
        end
    end
    return nothing
end

function run_call!(steps::Vector{ArrayStep}, records_stats::Bool)
    groups, group_indices = group_by(step -> (step.recipe, step.hyperparameters), steps)
    # Group 0 has no parameter.
    table = Hyperparameters[last(first(groups)); last.(groups)]
    runtime, leaves = register_leaves!(first.(groups), [step.key for step in steps], group_indices)
    handle = runtime.handle
    # The handle's own history would cover all models with these keys.
    history = Ref(argmax(words -> sum(count_ones, words), step.history for step in steps))
    GC.@preserve steps table history begin
        is_partial = !split_options!(first(steps).recipe.options).clips
        tensors = bind_tensors!(runtime, steps, leaves, is_partial)
        (; ids, weights, grads, deltas, state) = tensors
        args = Ref(C.nys_step_args(;
            changes=pointer(deltas), state=pointer(state), state_count=length(state), numbers=pointer(table),
            numbers_count=length(table), skip_history=pointer_from_objref(history)))
        GC.@preserve tensors is_partial ? call(C.nys_step_some, handle, ids, weights, grads, length(ids), args) :
            call(C.nys_step, handle, weights, grads, length(ids), args)
    end
    is_applied = C.nys_outcome(handle, handle.error) == C.NYS_OK
    skip_reason = is_applied ? "" : NyStep.Error(C.NYS_SKIPPED, handle.error).message
    outcome = Outcome(history[], skip_reason, records_stats ? CallStats(handle, steps, leaves) : nothing)
    foreach((step, leaf) -> record_outcome!(step.operands, step, leaf, outcome), steps, leaves)
    is_applied || @warn "NyStep.Rule: $skip_reason" maxlog = 10
    return nothing
end

mutable struct Outcome
    const history::SkipHistory
    "Empty if the call was applied."
    const skip_reason::String
    const stats::Union{Nothing,CallStats}
end

function record_outcome!(operands::Operands, step::ArrayStep, leaf::RegisteredLeaf, outcome::Outcome)
    (; history, skip_reason, stats) = outcome
    state = operands.state
    state = (; state..., name=join_skip_history(step.key.name, history), skips=isempty(skip_reason) ? 0 : state.skips + 1)
    operands.state = stats === nothing ? state : record_stats(state, stats, leaf, skip_reason)
    return nothing
end

"The parallel arrays of a call, and the cursors from which `bind_operands!` fills them."
mutable struct Tensors
    const ids::Vector{UInt32}
    const weights::Vector{Ptr{Cvoid}}
    const grads::Vector{Ptr{Cvoid}}
    const deltas::Vector{Ptr{Cvoid}}
    const state::Vector{Ptr{Cvoid}}
    index::Int
    state_index::Int
    scratch::Ptr{Float64}
end

"""
The arrays for `leaves` if `is_partial`, and otherwise for all of the handle's parameters. The addresses are valid while
`steps` is preserved.
"""
function bind_tensors!(runtime::Runtime, steps::Vector{ArrayStep}, leaves::Vector{RegisteredLeaf}, is_partial::Bool)
    listed = is_partial ? leaves : sort!(collect(values(runtime.leaves)); by=leaf -> leaf.id)
    state_ends = cumsum([length(leaf.arrays) for leaf in listed])
    word_count = sum(step -> step.scratch_word_count, steps)
    length(runtime.scratch) < word_count && resize!(runtime.scratch, word_count)
    tensors = Tensors(
        [leaf.id for leaf in listed], ntuple(_ -> fill(C_NULL, length(listed)), 3)..., fill(C_NULL, last(state_ends)),
        0, 0, pointer(runtime.scratch))
    for (index, (step, leaf)) in enumerate(zip(steps, leaves))
        tensors.index = is_partial ? index : leaf.id + 1
        tensors.state_index = state_ends[tensors.index] - length(leaf.arrays) + 1
        bind_operands!(tensors, step.operands, step)
        tensors.scratch += step.scratch_word_count * sizeof(Float64)
    end
    return tensors
end

function bind_operands!(tensors::Tensors, (; weights, grad, delta, state)::Operands, step::ArrayStep)
    tensors.weights[tensors.index] = get_address(weights)
    tensors.grads[tensors.index] = step.scratch_word_count == 0 ? get_address(grad) :
        get_address(copyto!(unsafe_wrap(Array, Ptr{eltype(weights)}(tensors.scratch), size(weights)), grad))
    delta === nothing || (tensors.deltas[tensors.index] = get_address(delta))
    # `map` over a tuple is unrolled, so each array keeps its type.
    copyto!(tensors.state, tensors.state_index, map(array -> Ptr{Cvoid}(pointer(array)), values(state.arrays)))
    return nothing
end
