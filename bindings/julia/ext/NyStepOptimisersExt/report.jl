# The statistics that each update records in the state.

"""
An array's statistics before its first update. `update_index` orders the updates of a model, and `skip_reason` is empty
if the update was applied. Serialized states contain these field names and types, so they must not change.
"""
const INITIAL_STATS = (;
    update_index=0, grad_norm=0.0, skip_reason="", rule="", ranks=(0, 0), update_rms=0.0, captured=-1.0)

get_stats(state::NamedTuple) = get(state, :stats, INITIAL_STATS)::typeof(INITIAL_STATS)

"What the library reports after a call."
struct CallStats
    update_index::Int
    grad_norm::Float64
    "By parameter id, from 0."
    reports::Vector{C.nys_param_report}
end

function CallStats(handle::OptimizerHandle, steps::Vector, leaves::Vector{RegisteredLeaf})
    reports = fill(C.nys_param_report(), maximum(leaf -> leaf.id, leaves) + 1)
    grad_norm = NyStep.get_summary(handle, reports).grad_norm
    return CallStats(1 + maximum(step -> step.update_index, steps), grad_norm, reports)
end

"`state` with the statistics of a call, if it has a field for them."
function record_stats(state::NamedTuple, (; update_index, grad_norm, reports)::CallStats, leaf, skip_reason::String)
    haskey(state, :stats) || return state
    report = reports[leaf.id+1]
    (; update_rms, captured) = isempty(skip_reason) ? report : get_stats(state)
    # The library's matrices are the transposes of Julia's.
    ranks = (Int(report.right_rank), Int(report.left_rank))
    stats = (; update_index, grad_norm, skip_reason, rule=decode_string(report.rule), ranks, update_rms, captured)
    return (; state..., stats)
end

const StateTree = Union{Optimisers.Leaf,Tuple,NamedTuple,AbstractArray,AbstractDict}

"Appends the state of each array that a `Rule` steps. A tied leaf is visited once."
function collect_states!(states::Vector{NamedTuple}, visited::IdDict, @nospecialize(tree))
    if tree isa Optimisers.Leaf
        get!(() -> collect_states!(states, visited, tree.state), visited, tree)
    elseif tree isa NamedTuple && keys(tree)[1:min(end, 4)] == (:name, :alone, :skips, :arrays)
        push!(states, tree)
    elseif tree isa StateTree && !(tree isa AbstractArray{<:Number})
        foreach(subtree -> collect_states!(states, visited, subtree), values(tree))
    end
    return states
end

function NyStep.report(tree::StateTree)
    states = collect_states!(NamedTuple[], IdDict(), tree)
    isempty(states) && throw(ArgumentError("the tree holds no state of a NyStep.Rule; expected the result of setup"))
    latest = argmax(stats -> stats.update_index, get_stats.(states))
    params = map(report_array, states)
    return (;
        steps_applied=maximum(state -> state.arrays.counts[2], states),
        steps_skipped=maximum(state -> state.arrays.counts[1] - state.arrays.counts[2], states),
        skipped=isempty(latest.skip_reason) ? nothing : latest.skip_reason,
        grad_norm=latest.update_index > 0 ? latest.grad_norm : nothing,
        state_bytes=sum(param -> param.state_bytes, params), params)
end

function report_array(state::NamedTuple)
    (; update_index, rule, ranks, update_rms, captured) = get_stats(state)
    recorded = (; rule=Symbol(rule), ranks, update_rms, captured=captured < 0 ? nothing : captured)
    return (;
        name=first(split_skip_history(state.name, state.skips)), state_bytes=sum(sizeof, state.arrays),
        (update_index > 0 ? recorded : map(Returns(nothing), recorded))...)
end
