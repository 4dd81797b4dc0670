"""
    NyStep.Optimizer(params; groups=[], batch_dims=0, column_dims=0, options...)

An optimizer for an array, or for any tree of structs, tuples, named tuples, vectors and `Dict`s. Each array is
named by its path, such as `"layers.2.weight"`. The optimizer keeps their sizes, and no reference to them.

- `options` are the library's, such as `rule=:clean`, `rank=32`, `weight_decay=0.1` and `clip_norm=1`.
- `groups` is a list of `selector => (; options...)`. A selector is a path, a `Regex`, or a function of a name and
  an array. A parameter joins the first group that selects it, or else group 0.
- The last `batch_dims` axes of an array index separate matrices, the `column_dims` before them are their columns,
  and the rest their rows. The default is one axis of columns. A group may have its own values of both.

```julia
params = (weight=randn(Float32, 64, 32), bias=zeros(Float32, 64))
opt = NyStep.Optimizer(params; weight_decay=0.1, groups=["bias" => (; weight_decay=0)])
step!(opt, params, grads; lr=3e-3)
```
"""
mutable struct Optimizer <: HandleOwner
    handle::OptimizerHandle
    "The constructor's option strings: that of the handle and group 0, then one for each other group."
    const options::Vector{String}
    "For each group, the `name=value` pairs that `set!` has assigned, oldest first."
    const assignments::Vector{Vector{String}}
    const root::Node
    const parameters::Vector{Parameter}
    "The array addresses of the current step, indexed by parameter id."
    const weights::Vector{Ptr{Cvoid}}
    const grads::Vector{Ptr{Cvoid}}
    "The gradients that the current step has computed from thunks."
    const retained::Vector{Any}
    const args::Base.RefValue{C.nys_step_args}
    "Whether some strides in `parameters` differ from those registered with `handle`."
    is_handle_stale::Bool
    has_warned_of_skip::Bool
    "The `grad_multiplier` of the last skipped step, until a step has a larger one, and otherwise 0."
    skipped_multiplier::Float64
    const lock::ReentrantLock
end

function Optimizer(handle::OptimizerHandle, options, assignments, root, parameters)
    weights, grads = fill(C_NULL, length(parameters)), fill(C_NULL, length(parameters))
    return Optimizer(handle, options, assignments, root, parameters, weights, grads, [], Ref(C.nys_step_args()),
        false, false, 0.0, ReentrantLock())
end

function Optimizer(@nospecialize(params); groups=(), batch_dims::Integer=0, column_dims::Integer=0, options...)
    traversal = Traversal()
    root = flatten!(traversal, params, "")
    leaves = traversal.leaves
    isempty(leaves) && throw(ArgumentError("params contains no array; expected at least one"))
    parameters = first.(leaves)
    for parameter in parameters
        parameter.batch_dims, parameter.column_dims = batch_dims, column_dims
    end
    handle_options = format_handle_options(options)
    group_options = assign_groups!(leaves, groups isa Pair ? [groups] : groups)
    option_strings = String[handle_options; group_options]
    handle = create_handle(option_strings, parameters)
    return Optimizer(handle, option_strings, [String[] for _ in option_strings], root, parameters)
end

"The option string for a new handle. It rejects the options that this package controls."
function format_handle_options(@nospecialize(options))
    haskey(options, :state) && throw(ArgumentError("option state cannot be set from Julia"))
    device = get(options, :device, :cpu)
    string(device) == "cpu" || throw(ArgumentError("option device is $(repr(device)); expected :cpu"))
    return format_options(options)
end

function create_handle(options::Vector{String}, parameters::Vector{Parameter})
    handle = OptimizerHandle(options[1])
    foreach(group -> call(C.nys_add_group, handle, group, C_NULL), options[2:end])
    foreach(parameter -> register_parameter!(handle, parameter), parameters)
    return handle
end

"A new handle with `opt`'s current strides, options and state."
function rebuild_handle(opt::Optimizer)
    handle = create_handle(opt.options, opt.parameters)
    groups = 0:length(opt.options)-1
    # Only these become explicit, so that a later `load!` still supplies the others.
    foreach(group -> call(C.nys_set, handle, group, join(opt.assignments[group+1], ' ')), groups)
    has_loaded_options = any(group -> get_options(handle, group) != get_options(opt.handle, group), groups)
    (; steps_applied, steps_skipped) = get_summary(opt.handle)
    if steps_applied + steps_skipped > 0 || has_loaded_options
        bytes = save_checkpoint(opt)
        call(C.nys_load_buffer, handle, bytes, length(bytes))
    end
    return handle
end

function Base.deepcopy_internal(opt::Optimizer, copies::IdDict)
    return get!(copies, opt) do
        @lock opt.lock Optimizer(
            rebuild_handle(opt), opt.options, deepcopy(opt.assignments), opt.root, deepcopy(opt.parameters))
    end
end

get_checkpoint_functions(::Optimizer) =
    (save=C.nys_save, load=C.nys_load, save_buffer=C.nys_save_buffer, load_buffer=C.nys_load_buffer)

"""
    NyStep.set!(opt, group=0; options...)

Changes a group's options between steps. Group `i` is the `i`th of `groups`, and group 0 has all other parameters and
the options of the whole optimizer, such as `clip_norm`. A change to the layout of the state is rejected.
"""
function set!(opt::Optimizer, group::Integer=0; options...)
    option_string = format_options(options)
    @lock opt.lock begin
        call(C.nys_set, opt.handle, group, option_string)
        assignments = opt.assignments[group+1]
        filter!(assignment -> !haskey(options, Symbol(first(split(assignment, '=')))), assignments)
        append!(assignments, split(option_string))
    end
    return opt
end

"""
    NyStep.options(opt, group=0) -> Dict{Symbol,Any}

A group's options with their current values, in a form that `set!` accepts.
"""
options(opt::Optimizer, group::Integer=0) = @lock opt.lock get_options(opt.handle, group)
