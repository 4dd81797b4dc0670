@testset "results are bit-identical to a C program's: $rule, $T" for (rule, T) in [
    (:clean, Float32), (:clean, Float64), (:clean, Float16), (:clean_core, Float32), (:adamw, Float16),
    (:adamw, Float32), (:sgd, Float64), (:muon, Float32), (:soap, Float64), (:stiefel, Float32),
]
    rng, steps = Xoshiro(1), 12
    params = (kernel=randn(rng, T, 2, 3, 5, 12), dense=(weight=randn(rng, T, 40, 24), bias=randn(rng, T, 40)))
    get_bytes(tree) = reduce(vcat, reinterpret.(UInt8, vec.([tree.kernel, tree.dense...])))
    input = get_bytes(params)
    opt = NyStep.Optimizer(params;
        rule, rank=4, refresh_first=2, seed=7, clip_norm=1, weight_decay=0.1,
        groups=[r"bias" => (weight_decay=0, lr_scale=2)])
    for step in 1:steps
        grads = generate_random_like(rng, params)
        append!(input, get_bytes(grads))
        refresh = step == 5 ? true : step == 10 ? false : nothing
        step!(opt, params, grads; lr=0.01 / step, grad_multiplier=0.5, refresh)
    end
    options = "rule=$(replace(String(rule), '_' => '-')) rank=4 refresh_first=2 seed=7 clip_norm=1 weight_decay=0.1"
    c_result = run_c(joinpath(@__DIR__, "steps.c"), `$options $(8sizeof(T)) $steps`; input=IOBuffer(input))
    @test get_bytes(params) == c_result != input[eachindex(c_result)]
end

@testset "adamw follows its equations" begin
    weights = randn(Xoshiro(2), 7, 5)
    expected, mean, square = copy(weights), 0, 0
    for step in 1:12
        grad = generate_random_like(Xoshiro(step), weights)
        mean, square = 0.8mean .+ 0.2grad, 0.99square .+ 0.01grad .^ 2
        expected -= @. 1e-2 * (mean / (1 - 0.8^step) / (sqrt(square / (1 - 0.99^step)) + 1e-8) + expected / 4)
    end
    @test train_new_optimizer!(weights; rule=:adamw, beta1=0.8, beta2=0.99, weight_decay=1 // 4) ≈ expected rtol = 1e-12
end

@testset "stiefel finds the leading eigenvectors, and stays orthonormal: $shape" for shape in [(30, 3), (3, 30)]
    weights, scales = randn(Xoshiro(0), shape), [10.0; 8; 6; range(3, 0, 27)]
    opt, columns = NyStep.Optimizer(weights; rule=:stiefel), shape[1] == 30 ? weights : weights'
    for step in 1:500
        step!(opt, weights, -weights .* (shape[1] == 30 ? scales : scales'); lr=0.1 * (1 - step / 500))
    end
    @test columns'columns ≈ I(3) atol = 1e-12
    @test eigvals(Symmetric(columns' * (scales .* columns))) ≈ [6, 8, 10] rtol = 1e-6
end

@testset "trees name their arrays, and match by key" begin
    array() = ones(Float32, 3, 2)
    params = (a=[array(), array()], b=Dict("y" => array(), "x" => (array(), nothing, (;))))
    opt = NyStep.Optimizer(params; rule=:sgd)
    @test [param.name for param in NyStep.report(opt).params] == ["a.1", "a.2", "b.x.1", "b.y"]
    grads = (b=Dict("x" => (3array(), nothing, nothing), "y" => 4array()), a=(1array(), 2array()))
    step!(opt, params, grads; lr=0.25)
    @test only.(unique.([params.a..., params.b["x"][1], params.b["y"]])) == [0.75, 0.5, 0.25, 0]
end

@testset "a gradient of nothing leaves its subtree unchanged" begin
    params, before = create_network(), create_network()
    opt = NyStep.Optimizer(params; weight_decay=0.5)
    grads = generate_random_like(Xoshiro(3), params)
    step!(opt, params, grads; lr=0.0)
    step!(opt, params, (conv=nothing, layers=(grads.layers[1], (weight=nothing, bias=grads.layers[2].bias))); lr=0.1)
    @test params.conv == before.conv && params.layers[2].weight == before.layers[2].weight
    @test params.layers[1].weight != before.layers[1].weight && params.layers[2].bias != before.layers[2].bias
end

@testset "a non-finite gradient skips the whole step" begin
    params = create_network()
    opt, grads = NyStep.Optimizer(params), generate_random_like(Xoshiro(4), params)
    grads.layers[2].weight[5] = NaN
    @test !step!(opt, params, grads; lr=0.1)
    @test params == create_network()
    @test occursin("\"layers.2.weight\"", NyStep.report(opt).skipped)
    NyStep.set!(opt; nonfinite=:error)
    @test_throws "\"layers.2.weight\"" step!(opt, params, grads; lr=0.1)
    train!(opt, params, 1:1)
    @test NyStep.report(opt)[(:steps_applied, :steps_skipped, :skipped)] |> Tuple == (1, 2, nothing)
end

@testset "groups" begin
    params = create_network()
    is_vector(_, weights) = ndims(weights) == 1
    groups = [is_vector => (; lr_scale=0), :conv => (; rule=:muon), "layers.2" => (; rank=2)]
    opt = NyStep.Optimizer(params; groups, rank=8)
    param_reports = NyStep.report(opt).params
    @test [(param.group, param.rule) for param in param_reports] ==
          [(2, :muon), (1, :adamw), (0, :clean), (1, :adamw), (3, :clean), (1, :adamw)]
    @test (param_reports[3].ranks, param_reports[5].ranks) == ((8, 8), (2, 2))
    @test train!(opt, params, 1:2).conv.bias == create_network().conv.bias
    NyStep.set!(opt, 1; lr_scale=0.5f0)
    @test train!(opt, params, 1:2).conv.bias != create_network().conv.bias
    @test NyStep.options(opt, 1)[:lr_scale] == 0.5 && NyStep.options(opt, 2)[:rule] == :muon
    @test NyStep.options(NyStep.set!(opt, 3; NyStep.options(opt, 3)...), 3)[:rank] == 2
end

@testset "options have the values and types that nys_options prints" begin
    opt = NyStep.Optimizer(zeros(2);
        seed=typemax(UInt64), clip_norm=1e6, rule=:clean_core, groups="weights" => (; rank=3))
    parse_value(text) = something(tryparse(Int, text), tryparse(UInt64, text), tryparse(Float64, text), Symbol(text))
    for group in 0:1
        assignments = split.(split(NyStep.get_options_string(opt.handle, group)), '=')
        actual = NyStep.options(opt, group)
        @test length(actual) == length(assignments)
        @test all(actual[Symbol(name)] === parse_value(text) for (name, text) in assignments)
    end
    @test NyStep.options(opt)[:rank] === :auto
end

@testset "show" begin
    opt = NyStep.Optimizer(create_network(); rank=16)
    @test repr(opt) == "NyStep.Optimizer(clean, 6 arrays, 1936 weights)"
    table = repr(MIME"text/plain"(), opt)
    @test occursin(r"conv.weight +3×3×5×12 +0 +clean +45×12 +16,12 ", table)
    @test endswith(table, "0 steps applied, 0 skipped")
    many = NyStep.Optimizer([zeros(2) for _ in 1:100])
    context = (:limit => true, :displaysize => (24, 80))
    @test occursin("and 83 more", sprint(show, MIME"text/plain"(), many; context))
    close(opt)
    @test repr(MIME"text/plain"(), opt) == "NyStep.Optimizer(closed)"
end

@testset "the first skip that no loss scaler explains gives a warning" begin
    params, grads = (; bias=zeros(3)), (; bias=fill(Inf, 3))
    opt = NyStep.Optimizer(params)
    @test_logs (:warn, r"\"bias\" is not finite") foreach(_ -> step!(opt, params, grads; lr=0.1), 1:3)
    scaled = NyStep.Optimizer(params)
    @test_logs foreach(scale -> step!(scaled, params, grads; lr=0.1, grad_multiplier=1 / scale), [16, 8, 4])
    @test_logs (:warn, r"not finite") step!(scaled, params, grads; lr=0.1, grad_multiplier=1 / 4)
end
