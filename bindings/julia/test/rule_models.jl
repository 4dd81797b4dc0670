using Optimisers.ChainRulesCore: @thunk, NoTangent, Tangent, ZeroTangent

@testset "clip_norm covers the model, across rules with different options" begin
    model, grads = create_network(Float64), generate_random_like(Xoshiro(1), create_network(Float64))
    state = setup(NyStep.Rule(0.5; rule=:sgd, momentum=0, clip_norm=2), model)
    adjust!(state.conv; eta=0.25, nesterov=true)
    Optimisers.freeze!(state.layers[2])
    _, updated = Optimisers.update(state, model, grads)
    grad_norm = norm(flatten_model((grads.conv, grads.layers[1])))
    @test updated.conv.weight ≈ model.conv.weight - 0.25 * 2 / grad_norm * grads.conv.weight rtol = 1e-9
    @test updated.layers[1].bias ≈ model.layers[1].bias - 0.5 * 2 / grad_norm * grads.layers[1].bias rtol = 1e-9
    @test updated.layers[2] == model.layers[2]
    chained = setup(OptimiserChain(NyStep.Rule(; clip_norm=1)), model)
    @test_throws "pass it to setup directly" update!(chained, model, grads)
end

@testset "an update changes all arrays or none, and the state has its report" begin
    model, grads = create_network(), generate_random_like(Xoshiro(1), create_network())
    state = setup(NyStep.Rule(0.01; rank=4), model)
    @test NyStep.report(state).grad_norm === nothing
    update!(state, model, grads)
    report = NyStep.report(deepcopy(state))
    param = only(filter(param -> param.name == "layers.1.weight", report.params))
    change = model.layers[1].weight - create_network().layers[1].weight
    @test report.grad_norm ≈ norm(flatten_model(grads)) rtol = 1e-6
    @test param.update_rms ≈ norm(change) / sqrt(length(change)) / 0.01 rtol = 1e-4
    @test (param.rule, param.ranks) == (:clean, (4, 4)) && 0 < param.captured < 1

    saved = deepcopy(model)
    @test_throws "not (40, 9)" update!(state, model, with_last_weight(grads, zeros(40, 9)))
    @test_logs (:warn, r"layers.2.weight") update!(state, model, with_last_weight(grads, fill(NaN, 9, 40)))
    report = NyStep.report(state)
    @test model == saved && (report.steps_applied, report.steps_skipped) == (1, 1)
    @test occursin("layers.2.weight", report.skipped)
    @test_throws "no state of a NyStep.Rule" NyStep.report(setup(AdamW(), model))
end

@testset "thunks, zero tangents, tied weights and Float64 gradients" begin
    grad = [1.0 2 3; 4 5 6]
    create_model(tied=ones(Float32, 2, 3)) = (a=Layer(tied, tanh), b=tied, c=tied, d=ones(2), e=ones(2))
    layer_grad = Tangent{typeof(create_model().a)}(weight=@thunk(2grad))
    grads = (a=layer_grad, b=@thunk(grad), c=ZeroTangent(), d=NoTangent(), e=@thunk(ZeroTangent()))
    options = (; rule=:sgd, momentum=0)
    stepped = create_model()
    step!(NyStep.Optimizer(stepped; options...), stepped, grads; lr=0.5)
    updated = Optimisers.update(setup(NyStep.Rule(0.5; options...), create_model()), create_model(), grads)[2]
    for model in (stepped, updated)
        @test model.a.weight === model.b == 1 .- 1.5grad && model.d == model.e == ones(2)
    end
    aliased = (; weight=ones(Float32, 4, 4))
    update!(setup(NyStep.Rule(0.5; options...), aliased), aliased, aliased)
    @test aliased.weight == fill(0.5, 4, 4)
end

@testset "AdamW's positional arguments" begin
    arguments = (1e-2, (0.8, 0.9), 0.1, 1e-3)
    expected = train_with_rule!(AdamW(arguments...), create_matrix())
    @test train_with_rule!(NyStep.Rule(arguments...; rule=:adamw, couple=true), create_matrix()) ≈ expected rtol = 1e-12
    @test_throws "5 positional arguments" NyStep.Rule(arguments..., 1)
    @test_throws "couple" NyStep.Rule(; couple=false)
end

@testset "adjust! rejects a change of layout before it changes any leaf" begin
    model = (bias=zeros(17), weight=create_matrix())
    for rule in (NyStep.Rule(0.1; rank=4), OptimiserChain(ClipNorm(), NyStep.Rule(0.1; rank=4)))
        state = setup(rule, model)
        @test_throws "rank cannot change from 4 to 8" adjust!(state; eta=0.2, rank=8)
        @test_throws "rule cannot change" adjust!(state; rule=:adamw)
        @test state == setup(rule, model)
    end
    @test_throws "rank cannot change" adjust!(setup(NyStep.Rule(; rank=4), model).weight, NyStep.Rule(; rank=8))
end

if Base.find_package("ComponentArrays") === nothing
    @warn "Skipping the tests of ComponentArrays. Add it to the environment NYSTEP_OPTIMISERS_ENV."
    @test_skip ComponentArray()
else
    using ComponentArrays: ComponentArray, getdata

    @testset "a ComponentArray steps as the tree of its arrays does" begin
        rng = Xoshiro(0)
        create_layer() = (weight=randn(rng, Float32, 24, 17), bias=randn(rng, Float32, 24))
        tree = (first=create_layer(), none=(;), blocks=[create_layer(), create_layer()])
        grads = [generate_random_like(Xoshiro(step), tree) for step in 1:4]
        options = (; rank=4, clip_norm=1, weight_decay=0.1)
        params, stepped = ComponentArray{Float32}(tree), ComponentArray{Float32}(tree)
        state, tree_state = setup(NyStep.Rule(0.01; options...), params), setup(NyStep.Rule(0.01; options...), tree)
        stepped_tree = deepcopy(tree)
        opt, tree_opt = NyStep.Optimizer(stepped; options...), NyStep.Optimizer(stepped_tree; options...)
        for (step, grad) in enumerate(grads)
            flat_grad = ComponentArray{Float32}(grad)
            update = isodd(step) ? Optimisers.update : update!
            state, params = update(state, params, step > 2 ? getdata(flat_grad) : flat_grad)
            update!(tree_state, tree, grad)
            step!(opt, stepped, flat_grad; lr=0.01)
            step!(tree_opt, stepped_tree, grad; lr=0.01)
        end
        @test params isa ComponentArray && params == ComponentArray{Float32}(tree)
        @test stepped ≈ ComponentArray{Float32}(stepped_tree) rtol = 1e-6
        @test [param.rule for param in NyStep.report(state).params] == repeat([:clean, :adamw], 3)

        scalar = ComponentArray(gain=1.0, weight=ones(2, 2))
        update!(setup(NyStep.Rule(0.5; rule=:sgd), scalar), scalar, copy(scalar))
        @test all(==(0.5), scalar)
    end
end
