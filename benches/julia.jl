# scripts/julia benches/julia.jl [RULE...] [WORKLOAD...]: times NyStep.jl against the C call and Optimisers.jl.
#
# Optimisers.jl is taken from the environment that NYSTEP_OPTIMISERS_ENV names, and skipped if it is absent.

using NyStep
using NyStep: C
using Printf
using Random

push!(LOAD_PATH, get(ENV, "NYSTEP_OPTIMISERS_ENV", "@v#.#"))
const HAS_OPTIMISERS = Base.find_package("Optimisers") !== nothing
HAS_OPTIMISERS && @eval import Optimisers

const LR = 1e-3
"The steps between two refreshes."
const REFRESH_PERIOD = 10

"The sizes of one of benches/workloads.py's models, or of tensors so small that the binding's overhead dominates."
function get_sizes(workload)
    workload == "tiny" && return fill((4,), 2000)
    code = "import sys, workloads; [print(*shape) for shape in workloads.WORKLOADS[sys.argv[1]]()]"
    lines = eachline(Cmd(`python3 -c $code $workload`; dir=@__DIR__))
    return [Tuple(reverse(parse.(Int, split(line)))) for line in lines]
end

"`step!`, and `nys_step` on the same handle with its pointer tables precomputed."
function create_step_functions(params, grads; options...)
    opt = NyStep.Optimizer(params; clip_norm=1, refresh_first=2, options...)
    weights, gradients = NyStep.get_address.(params), NyStep.get_address.(grads)
    args = Ref(C.nys_step_args(; lr=LR))
    c_step() = NyStep.call(C.nys_step, opt.handle, weights, gradients, length(weights), args)
    return () -> step!(opt, params, grads; lr=LR), c_step
end

function create_optimisers_step(rule, params, grads)
    state = Optimisers.setup(rule, params)
    return () -> Optimisers.update!(state, params, grads)
end

"Each benchmark's median seconds per step. They are interleaved for about `seconds`, and at least five rounds."
function measure_medians(benchmarks; step_count, seconds)
    foreach(benchmark -> benchmark.second(), benchmarks)
    rounds, start = Vector{Float64}[], time()
    while length(rounds) < 5 || time() - start < seconds
        # Shuffled, since one that follows another on the same handle finds its state in the cache.
        order = randperm(length(benchmarks))
        times = [@elapsed(foreach(_ -> run(), 1:step_count)) / step_count for (_, run) in benchmarks[order]]
        push!(rounds, invpermute!(times, order))
    end
    return [name => sort!(getindex.(rounds, index))[cld(end, 2)] for (index, (name, _)) in enumerate(benchmarks)]
end

function print_times(title, times, array_count)
    println(title)
    baseline = first(times).second
    for (name, seconds) in times
        @printf("  %-20s %9.3f ms  %6.3f of the first  %+9.3f µs per array\n",
            name, 1e3seconds, seconds / baseline, 1e6 * (seconds - baseline) / array_count)
    end
    flush(stdout)
end

function create_benchmarks(rule::Symbol, params, grads)
    binding_step, c_step = create_step_functions(params, grads; rule, weight_decay=0.1)
    benchmarks = Pair{String,Any}["nys_step" => c_step, "step!" => binding_step]
    if rule == :adamw
        serial_step, _ = create_step_functions(params, grads; rule, weight_decay=0.1, threads=1)
        push!(benchmarks, "step!, one thread" => serial_step)
    end
    HAS_OPTIMISERS || return benchmarks
    add_clipping(inner) = Optimisers.OptimiserChain(Optimisers.ClipNorm(1), inner)
    nystep_rule = NyStep.Rule(LR; rule, refresh_first=2, lambda=0.1)
    adamw_rule = Optimisers.AdamW(; eta=LR, lambda=0.1)
    rules = Pair{String,Any}["Rule" => nystep_rule]
    if rule == :adamw
        push!(rules, "AdamW" => adamw_rule, "ClipNorm, Rule" => add_clipping(nystep_rule))
        push!(rules, "ClipNorm, AdamW" => add_clipping(adamw_rule))
    end
    return [benchmarks; [name => create_optimisers_step(chain, params, grads) for (name, chain) in rules]]
end

"The arguments that are among `choices`, or else all of those."
select_arguments(choices) = isdisjoint(ARGS, choices) ? choices : intersect(ARGS, choices)

const RULES, WORKLOADS = ["clean", "adamw"], ["gpt2", "resnet50", "small", "tiny"]
ARGS ⊆ [RULES; WORKLOADS] || error("the arguments must be among $(join([RULES; WORKLOADS], ", "))")

for workload in select_arguments(WORKLOADS)
    rng = Xoshiro(0)
    params, grads = ([randn(rng, Float32, size) for size in get_sizes(workload)] for _ in 1:2)
    for rule in Symbol.(select_arguments(RULES))
        step_count = rule == :clean ? REFRESH_PERIOD : 1
        times = measure_medians(create_benchmarks(rule, params, grads); step_count, seconds=2)
        print_times("$workload, $rule", times, length(params))
    end
end
