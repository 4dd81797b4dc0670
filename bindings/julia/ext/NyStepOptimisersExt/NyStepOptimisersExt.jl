"`NyStep.Rule`: the library as an Optimisers.jl rule, whose state is plain arrays."
module NyStepOptimisersExt

import NyStep
import Optimisers
using NyStep: C, HostStorage, OptimizerHandle, Parameter, call, check_array, check_eltype, check_size, check_status,
    decode_string, format_handle_options, format_options, format_size, get_address, get_options, get_options_string,
    get_flat_data, get_storage, has_size, isdense, join_path, normalize_gradient, register_parameter!, view_component

include("skip_history.jl")
include("runtime.jl")

# The hyperparameters have the names of AdamW's fields, so that code that adjusts one rule adjusts the other.
struct Rule <: Optimisers.AbstractRule
    eta::Float64
    beta::NTuple{2,Float64}
    lambda::Float64
    epsilon::Float64
    lr_scale::Float64
    recipe::Recipe
end

"The options that `Rule` stores as fields, and passes with each step."
const HYPERPARAMETERS = (:beta1, :beta2, :weight_decay, :eps, :lr_scale)
const ALIASES = Dict(:lambda => :weight_decay, :epsilon => :eps, :momentum => :beta1)

"`keywords` with the library's option names."
function translate_keywords(@nospecialize(keywords))
    options = Dict{Symbol,Any}(get(ALIASES, name, name) => value for (name, value) in keywords)
    if haskey(options, :beta)
        beta = pop!(options, :beta)
        length(beta) == 2 || throw(ArgumentError("beta must be two numbers, not $(repr(beta))"))
        options[:beta1], options[:beta2] = beta
    end
    return options
end

"The value of every option of a handle created with `options`, which the library validates."
function resolve_options(options::String)
    handle = OptimizerHandle(options)
    try
        # No group will inherit from this one, so its own rule must implement these. `nys_set` checks that.
        variants = filter(startswith(r"(nesterov|dampening|\w+_lr_scale)="), split(options))
        call(C.nys_set, handle, 0, join(variants, ' '))
        return get_options(handle, 0)
    finally
        close(handle)
    end
end

# The positional arguments are `AdamW`'s.
function NyStep.Rule(eta::Real, positional...; keywords...)
    length(positional) <= 3 || throw(ArgumentError(
        "NyStep.Rule got $(1 + length(positional)) positional arguments; expected eta, beta, lambda and epsilon"))
    named = NamedTuple{(:beta, :lambda, :epsilon)[1:length(positional)]}(positional)
    return build_rule(translate_keywords(pairs((; eta, named..., keywords...))))
end
NyStep.Rule(; keywords...) = build_rule(translate_keywords(keywords))

function build_rule(options::Dict{Symbol,Any})
    eta = pop!(options, :eta, 1e-3)
    pop!(options, :couple, true) == true ||
        throw(ArgumentError("couple=false is not supported: the decay is always multiplied by eta"))
    batch_dims, column_dims = pop!(options, :batch_dims, 0), pop!(options, :column_dims, 0)
    eta >= 0 || throw(DomainError(eta, "the learning rate eta must not be negative"))
    resolved = resolve_options(format_handle_options(options))
    fixed_options = (; sort!([name => value for (name, value) in options if name ∉ HYPERPARAMETERS]; by=first)...)
    beta1, beta2, rest... = map(name -> Float64(resolved[name]), HYPERPARAMETERS)
    return Rule(eta, (beta1, beta2), rest..., Recipe(format_options(fixed_options), batch_dims, column_dims))
end

"The keywords that reconstruct `rule`."
function get_keywords(rule::Rule)
    (; options, batch_dims, column_dims) = rule.recipe
    hyperparameters = HYPERPARAMETERS .=> (rule.beta..., rule.lambda, rule.epsilon, rule.lr_scale)
    fixed_options = (Symbol(name) => String(value) for (name, value) in split.(split(options), '='))
    return Dict{Symbol,Any}(:eta => rule.eta, :batch_dims => batch_dims, :column_dims => column_dims,
        hyperparameters..., fixed_options...)
end

# Unknown keywords are meant for other rules in the tree.
function Optimisers.adjust(rule::Rule; keywords...)
    current = get_keywords(rule)
    known_names = union(keys(current), keys(resolve_options(rule.recipe.options)), [:threads])
    adjusted = build_rule(merge(current, filter(option -> option.first in known_names, translate_keywords(keywords))))
    adjusted.recipe === rule.recipe || check_layout_is_kept(rule.recipe, adjusted.recipe)
    return adjusted
end

function Optimisers.adjust!(leaf::Optimisers.Leaf{Rule}, rule::Rule)
    leaf.rule.recipe === rule.recipe || check_layout_is_kept(leaf.rule.recipe, rule.recipe)
    leaf.rule = rule
    return nothing
end

"The options that determine a parameter's state arrays."
const LAYOUT_OPTIONS =
    (:rule, :rank, :max_side, :tables, :boost, :momentum_bits, :role, :infer_stacks, :batch_dims, :column_dims)

# It does not depend on the leaf, so `adjust!` throws at the first one, before it has changed any.
function check_layout_is_kept(old::Recipe, new::Recipe)
    old_options, new_options = map((old, new)) do (; options, batch_dims, column_dims)
        return merge(resolve_options(options), Dict(pairs((; batch_dims, column_dims))))
    end
    for name in LAYOUT_OPTIONS
        # `boost=on` and `boost=full` have the same arrays.
        name === :boost && old_options[name] != false && new_options[name] != false && continue
        old_options[name] == new_options[name] || throw(ArgumentError(
            "$name cannot change from $(old_options[name]) to $(new_options[name]), because it determines the " *
            "layout of the state: call setup with a new rule"))
    end
    return nothing
end

function Base.show(io::IO, rule::Rule)
    (; options, batch_dims, column_dims) = rule.recipe
    arguments = ["beta=$(rule.beta)", "lambda=$(rule.lambda)", "epsilon=$(rule.epsilon)", split(options)...]
    rule.lr_scale == 1 || push!(arguments, "lr_scale=$(rule.lr_scale)")
    batch_dims == 0 || push!(arguments, "batch_dims=$batch_dims")
    column_dims == 0 || push!(arguments, "column_dims=$column_dims")
    print(io, "NyStep.Rule(", rule.eta, "; ", join(arguments, ", "), ")")
end

include("report.jl")
include("array_steps.jl")
include("leaf_update.jl")
include("tree_update.jl")

Optimisers.init(rule::Rule, x::AbstractArray) = create_state(rule, x, "", false)

"Replaces a `Rule` while `setup` finds the leaves. Its state is the leaf's array."
struct LeafCollector <: Optimisers.AbstractRule end

Optimisers.init(::LeafCollector, x::AbstractArray) = x

# `init` receives neither a leaf's path nor whether other rules follow. `setup` has both.
function Optimisers.setup(rule::Rule, model)
    rebuilt_leaves = IdDict{Optimisers.Leaf,Optimisers.Leaf}()
    rebuild_tree(leaf::Optimisers.Leaf, name) =
        get!(() -> Optimisers.Leaf(rule, create_state(rule, leaf.state, name, true)), rebuilt_leaves, leaf)
    rebuild_tree(tree::Dict, name) = Dict(key => rebuild_tree(subtree, join_path(name, key)) for (key, subtree) in tree)
    rebuild_tree(tree, name) =
        map((subtree, key) -> rebuild_tree(subtree, join_path(name, key)), tree, get_child_keys(tree))
    return rebuild_tree(Optimisers.setup(LeafCollector(), model), "")
end

get_child_keys(tree::NamedTuple) = NamedTuple{keys(tree)}(keys(tree))
get_child_keys(tree::Tuple) = ntuple(identity, length(tree))
get_child_keys(tree::AbstractArray) = LinearIndices(tree)

# `update!` calls this only for a rule inside another, which passes it one array at a time.
function Optimisers.apply!(rule::Rule, state, x::AbstractArray, grad)
    is_alone = get(state, :alone, true)
    is_alone || check_unclipped(rule)
    grad = normalize_gradient(grad)
    grad === nothing && return state, nothing
    plan = plan_update(rule, state, x, grad, is_alone)
    step_arrays!(plan.steps, false)
    return finish_update(state, plan)
end

function check_unclipped(rule::Rule)
    (@lock LOCK split_options!(rule.recipe.options)).clips && throw(ArgumentError(
        "NyStep.Rule gets one array at a time inside another rule, so clip_norm would not cover the model: " *
        "pass it to setup directly, or clip each array with ClipNorm"))
    return nothing
end

end
