# An optimizer's statistics, and its text representations.

function get_summary(handle::OptimizerHandle, params::Vector{C.nys_param_report}=C.nys_param_report[])
    summary = Ref(C.nys_summary())
    call(C.nys_report, handle, summary, isempty(params) ? C_NULL : params, length(params))
    return summary[]
end

function get_param_reports(handle::OptimizerHandle)
    params = fill(C.nys_param_report(), get_summary(handle).param_count)
    get_summary(handle, params)
    return params
end

"""
    NyStep.report(opt) -> NamedTuple
    NyStep.report(state) -> NamedTuple

`steps_applied`, `steps_skipped`, the last `grad_norm` before clipping, `state_bytes`, `scratch_bytes`, and `skipped`:
why the last step was skipped, or `nothing`.

`params` has for each array its `name`, `size`, `group` and `rule`; the `matrices` that it is split into, with their
`rows`, `columns` and `ranks`; its `state_bytes`; the last `update_rms`; and the fraction of the last gradient's squared
norm that its bases `captured`, or `nothing`.

The `state` of a [`Rule`](@ref) gives the same, except for `scratch_bytes` and the arrays' sizes and groups.
"""
function report(opt::Optimizer)
    summary, params, skipped = @lock opt.lock begin
        handle = opt.handle
        status = C.nys_outcome(handle, handle.error)
        reason = status == C.NYS_SKIPPED ? Error(status, handle.error).message : nothing
        get_summary(handle), get_param_reports(handle), reason
    end
    return (;
        steps_applied=Int(summary.steps_applied), steps_skipped=Int(summary.steps_skipped), skipped,
        summary.grad_norm, state_bytes=Int(summary.state_bytes), scratch_bytes=Int(summary.scratch_bytes),
        params=map(convert_param_report, opt.parameters, params))
end

# The library's matrices are the transposes of Julia's.
convert_param_report(parameter::Parameter, stats::C.nys_param_report) = (;
    parameter.name, size=Tuple(parameter.size), parameter.group, rule=Symbol(decode_string(stats.rule)),
    stats.matrices, rows=stats.columns, columns=stats.rows, ranks=(stats.right_rank, stats.left_rank),
    state_bytes=Int(stats.state_bytes), stats.update_rms,
    captured=stats.captured < 0 ? nothing : stats.captured)

format_count(count, noun) = "$count $noun$(count == 1 ? "" : "s")"

function Base.show(io::IO, opt::Optimizer)
    isopen(opt) || return print(io, "NyStep.Optimizer(closed)")
    weight_count = sum(parameter -> prod(parameter.size), opt.parameters)
    print(io, "NyStep.Optimizer(", options(opt)[:rule], ", ", format_count(length(opt.parameters), "array"), ", ",
        format_count(weight_count, "weight"), ")")
end

function format_table_row(param)
    matrix = (param.matrices == 1 ? "" : "$(param.matrices) of ") * "$(param.rows)×$(param.columns)"
    return [
        escape_string(param.name), isempty(param.size) ? "scalar" : join(param.size, '×'), string(param.group),
        string(param.rule), param.rule in (:adamw, :sgd) ? "-" : matrix,
        param.ranks == (0, 0) ? "-" : join(param.ranks, ','), Base.format_bytes(param.state_bytes),
    ]
end

function Base.show(io::IO, ::MIME"text/plain", opt::Optimizer)
    show(io, opt)
    isopen(opt) || return nothing
    stats = report(opt)
    max_rows = get(io, :limit, false) ? max(displaysize(io)[1] - 7, 3) : typemax(Int)
    shown = first(stats.params, max_rows)
    rows = [[["parameter", "size", "group", "rule", "seen as", "ranks", "state"]]; map(format_table_row, shown)]
    widths = reduce((max_widths, row) -> max.(max_widths, textwidth.(row)), rows; init=0)
    foreach(row -> print(io, "\n  ", rstrip(join(rpad.(row, widths), "  "))), rows)
    length(stats.params) > max_rows && print(io, "\n  ⋮ and ", length(stats.params) - max_rows, " more")
    print(io, "\n  ", Base.format_bytes(stats.state_bytes), " of state; ",
        format_count(stats.steps_applied, "step"), " applied, ", stats.steps_skipped, " skipped")
end
