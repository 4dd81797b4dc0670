# The handles behind `Rule`. They hold threads and scratch but no state, so any can be closed and recreated.

"The identity of a leaf in the library. Leaves with equal keys share a parameter."
struct LeafKey
    name::String
    eltype::Type
    size::Vector{Int}
    "Each step looks a key up several times."
    hash::UInt
end

LeafKey(name::String, x::AbstractArray{T}) where {T} = LeafKey(name, T, Int[size(x)...], hash(name, hash(size(x))))

Base.hash(key::LeafKey, seed::UInt) = hash(key.hash, seed)
Base.:(==)(a::LeafKey, b::LeafKey) = a.name == b.name && a.eltype === b.eltype && a.size == b.size

"The leaf's parameter name. It seeds the leaf's random numbers, so it must be the same in every process."
format_name(key::LeafKey) = lstrip("$(key.name) ($(format_size(key.size)) $(key.eltype))")

format_label(key::LeafKey) = "parameter $(repr(format_name(key)))"

struct StateSpec
    name::Symbol
    eltype::DataType
    size::Vector{Int}
end

mutable struct RegisteredLeaf
    const id::UInt32
    const group::Int
    const arrays::Vector{StateSpec}
end

"The options that are fixed for a handle. Serialized rules contain this type's name, so it must not change."
struct Recipe
    options::String
    batch_dims::Int
    column_dims::Int
end

"A row of `nys_step_args.numbers`."
const Hyperparameters = NTuple{Int(C.NYS_NUMBERS_PER_GROUP),Float64}

"A recipe's options, by whether they belong to a whole handle or to a group."
struct SplitOptions
    handle::String
    group::String
    clips::Bool
end

"The results of `split_options!`."
const SPLIT_OPTIONS = Dict{String,SplitOptions}()
const MAX_SPLIT_OPTIONS = 1024

function split_options!(options::String)
    length(SPLIT_OPTIONS) == MAX_SPLIT_OPTIONS && empty!(SPLIT_OPTIONS)
    return get!(SPLIT_OPTIONS, options) do
        handle = OptimizerHandle(options)
        # A rule that release 0.1.0 serialized may select a variant that it does not implement, which this resets.
        call(C.nys_set, handle, 0, get_options_string(handle, 0))
        call(C.nys_add_group, handle, "", C_NULL)
        group_names = keys(get_options(handle, 1))
        handle_options = filter(option -> Symbol(first(split(option, '='))) ∉ group_names, split(options))
        clips = get_options(handle, 0)[:clip_norm] > 0
        result = SplitOptions(join(handle_options, ' '), get_options_string(handle, 1), clips)
        close(handle)
        return result
    end
end

struct Runtime
    "Those of groups 1 and up."
    recipes::Vector{Recipe}
    handle::OptimizerHandle
    "By key, and by the number of earlier arrays of a call that have the same key."
    leaves::Dict{Tuple{LeafKey,Int},RegisteredLeaf}
    "A buffer for the gradients that are copied. Filling newly allocated memory takes longer than a step."
    scratch::Vector{Float64}
end

function Runtime(recipes::Vector{Recipe})
    handle = OptimizerHandle("$(split_options!(first(recipes).options).handle) state=host")
    foreach(recipe -> call(C.nys_add_group, handle, split_options!(recipe.options).group, C_NULL), recipes)
    return Runtime(recipes, handle, Dict(), [])
end

"A model needs only a few runtimes. The limit keeps a hyperparameter search from accumulating threads."
const MAX_RUNTIMES = 16

"The most recently used is last. `LOCK` guards them and `SPLIT_OPTIONS`."
const RUNTIMES = Runtime[]
const LOCK = ReentrantLock()

function get_runtime!(recipes::Vector{Recipe})
    index = findlast(runtime -> runtime.recipes == recipes, RUNTIMES)
    index == length(RUNTIMES) && return last(RUNTIMES)
    runtime = index === nothing ? Runtime(recipes) : popat!(RUNTIMES, index)
    length(RUNTIMES) == MAX_RUNTIMES && close(popfirst!(RUNTIMES).handle)
    push!(RUNTIMES, runtime)
    return runtime
end

const STATE_TYPES = Dict(C.NYS_F32 => Float32, C.NYS_F64 => Float64, C.NYS_I64 => Int64)

# Queries successive indices until one fails. `nys_report` has the count, but its cost grows with the parameter count.
function get_state_specs(handle::OptimizerHandle, id::UInt32)
    specs, info = StateSpec[], Ref(C.nys_state_info())
    while C.nys_state_array(handle, id, length(specs), info, C_NULL) == C.NYS_OK
        (; name, dtype, shape, ndim) = info[]
        push!(specs, StateSpec(Symbol(decode_string(name)), STATE_TYPES[dtype], reverse!(collect(shape)[1:ndim])))
    end
    return specs
end

function register_leaf!(runtime::Runtime, key::LeafKey, occurrence::Int, group::Int)
    return get!(runtime.leaves, (key, occurrence)) do
        recipe = runtime.recipes[group]
        batch_dims, column_dims = length(key.size) < 3 ? (0, 0) : (recipe.batch_dims, recipe.column_dims)
        name = occurrence == 0 ? format_name(key) : "$(format_name(key)) #$(occurrence + 1)"
        parameter = Parameter(; name, key.eltype, key.size, group, batch_dims, column_dims)
        id = register_parameter!(runtime.handle, parameter)
        return RegisteredLeaf(id, group, get_state_specs(runtime.handle, id))
    end
end

"The runtime of `recipes`, and its leaf for each of `keys`, in the corresponding one of `groups`."
function register_leaves!(recipes::Vector{Recipe}, keys::Vector{LeafKey}, groups::Vector{Int})
    runtime = get_runtime!(recipes)
    occurrences = sizehint!(Dict{LeafKey,Int}(), length(keys))
    leaves = RegisteredLeaf[]
    for (key, group) in zip(keys, groups)
        occurrence = occurrences[key] = get(occurrences, key, -1) + 1
        push!(leaves, register_leaf!(runtime, key, occurrence, group))
    end
    all(leaf.group == group for (leaf, group) in zip(leaves, groups)) && return runtime, leaves
    # A parameter cannot change its group.
    close(pop!(RUNTIMES).handle)
    return register_leaves!(recipes, keys, groups)
end

get_state_specs!(recipe::Recipe, key::LeafKey) = register_leaf!(get_runtime!([recipe]), key, 0, 1).arrays

create_zero_state(specs::Vector{StateSpec}) = (; (spec.name => zeros(spec.eltype, spec.size...) for spec in specs)...)

matches_spec(name::Symbol, array, spec::StateSpec) =
    name === spec.name && array isa Array && eltype(array) === spec.eltype && has_size(array, spec.size)

"Whether `arrays` fit `specs`. Their owner may have converted them, or saved them under other options."
function matches_specs(arrays::NamedTuple, specs::Vector{StateSpec})
    length(arrays) == length(specs) || return false
    # `map` over tuples is unrolled, so each array keeps its type.
    return all(map(matches_spec, keys(arrays), values(arrays), ntuple(index -> specs[index], Val(length(arrays)))))
end

"`recipe` if `arrays` fit it, or else its variant with release 0.1.0's layout."
function select_recipe!(recipe::Recipe, key::LeafKey, arrays::NamedTuple)
    specs = get_state_specs!(recipe, key)
    matches_specs(arrays, specs) && return recipe
    # The options in `recipe.options` come later, so they still hold.
    legacy = Recipe("rank=32 role=hidden infer_stacks=off $(recipe.options)", recipe.batch_dims, recipe.column_dims)
    matches_specs(arrays, get_state_specs!(legacy, key)) || throw_state_mismatch(key, specs, arrays)
    return legacy
end

@noinline function throw_state_mismatch(key::LeafKey, specs::Vector{StateSpec}, @nospecialize(arrays))
    actual = join(("$name: $(summary(array))" for (name, array) in pairs(arrays)), ", ")
    expected = join(("$(spec.name): $(format_size(spec.size)) $(spec.eltype)" for spec in specs), ", ")
    throw(ArgumentError("the state of $(format_label(key)) does not fit its rule: it has $actual; expected $expected"))
end
