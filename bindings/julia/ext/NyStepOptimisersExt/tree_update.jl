# One call of the library for all leaves of an `update!`, so that clipping and skipping cover the whole model.
#
# `update!` first collects each leaf's gradient with `_grads!`, and then calls `apply!` for each. The first `apply!` steps
# all collected leaves, and the others return their results.

"A leaf's entry in the gradients that `update!` collects."
mutable struct PendingUpdate
    "All entries of this `update!`."
    const entries::IdDict
    "The position in the traversal."
    const index::Int
    const leaf::Optimisers.Leaf{Rule}
    const weights::AbstractArray
    grad::Any
    "The results of `apply!`, once the step has run."
    result::Union{Nothing,Tuple{Any,Any}}
end

function Optimisers._grads!(entries::IdDict, leaf::Optimisers.Leaf{Rule}, x, grads...)
    grad = normalize_gradient(first(grads))
    grad === nothing && return nothing
    if haskey(entries, leaf)
        only(entries[leaf]).grad += grad
    else
        entries[leaf] = (PendingUpdate(entries, length(entries), leaf, x, grad, nothing),)
    end
    return nothing
end

Optimisers._grads!(::IdDict, ::Optimisers.Leaf{Rule}, _, ::Optimisers.Zero...) = nothing

function Optimisers.apply!(::Rule, _, x::AbstractArray, update::PendingUpdate)
    update.result === nothing && run_pending_updates!(update.entries)
    state, delta = update.result
    # Another array with the same leaf is tied to the one that was stepped in place.
    return state, delta === nothing && x !== update.weights ? Broadcast.broadcasted(-, x, update.weights) : delta
end

# These dispatch on the leaf, and so know the type of its state.
plan_leaf_update(leaf::Optimisers.Leaf, weights, grad) = plan_update(leaf.rule, leaf.state, weights, grad, true)
finish_leaf_update(leaf::Optimisers.Leaf, plan::UpdatePlan) = finish_update(leaf.state, plan)

function run_pending_updates!(entries::IdDict)
    updates = PendingUpdate[
        only(entry) for entry in values(entries) if entry isa Tuple{PendingUpdate} && !only(entry).leaf.frozen]
    sort!(updates; by=update -> update.index)
    plans = UpdatePlan[plan_leaf_update(update.leaf, update.weights, update.grad) for update in updates]
    step_arrays!(ArrayStep[step for plan in plans for step in plan.steps], true)
    foreach((update, plan) -> update.result = finish_leaf_update(update.leaf, plan), updates, plans)
    return nothing
end
