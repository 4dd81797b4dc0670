import Optimisers
using Optimisers: AccumGrad, AdamW, ClipNorm, Descent, MixedPrecision, OptimiserChain, adjust!, setup, update!

function update_steps!(state, model, steps; transform=identity)
    for step in steps
        state, model = update!(state, model, transform(generate_random_like(Xoshiro(step), model)))
    end
    return model
end

train_with_rule!(rule, model, steps=1:12; transform=identity) =
    update_steps!(setup(rule, model), model, steps; transform)
flatten_model(model) = first(Optimisers.destructure(model))
create_matrix(T=Float64) = randn(Xoshiro(0), T, 24, 17)

@testset "results are bit-identical to NyStep.Optimizer's: $rule, $T" for (rule, T) in [
    (:clean, Float32), (:clean, Float16), (:clean_core, Float64), (:sgd, Float32), (:muon, Float32), (:soap, Float64),
    (:stiefel, Float32),
]
    options = (; rule, rank=4, seed=5, weight_decay=0.1, lr_scale=0.5)
    kernel() = randn(Xoshiro(0), T, 3, 3, 5, 12)
    # The name seeds the random numbers.
    expected = only(values(train_new_optimizer!(Dict("conv.1 (3×3×5×12 $T)" => kernel()); options...)))
    @test train_with_rule!(NyStep.Rule(1e-2; options...), (; conv=(kernel(),))).conv[1] == expected
end

@testset "adamw tracks AdamW, under adjust! and in chains" begin
    hyperparameters = (beta=(0.8, 0.99), lambda=0.1, epsilon=1e-6)
    nystep_rule, adamw_rule = NyStep.Rule(1e-2; rule=:adamw, hyperparameters...), AdamW(; eta=1e-2, hyperparameters...)
    for wrap in [identity, rule -> OptimiserChain(AccumGrad(2), ClipNorm(0.5), rule, Descent(0.5))]
        results = map((nystep_rule, adamw_rule)) do rule
            model = create_network(Float64)
            state = setup(wrap(rule), model)
            update_steps!(state, model, 1:6)
            adjust!(state, 3e-2)
            adjust!(state.layers; lambda=0.5, epsilon=0.1, omega=0.7)
            Optimisers.freeze!(state.conv)
            return flatten_model(update_steps!(state, model, 7:12)) - flatten_model(create_network(Float64))
        end
        @test results[1] ≈ results[2] rtol = 1e-10
    end
end

@testset "the delta in a chain equals the in-place update" begin
    rule, identity_rule = NyStep.Rule(1e-2; rank=4, weight_decay=0.1), Descent(1.0)
    chained_weights = train_with_rule!(OptimiserChain(identity_rule, rule, identity_rule), create_matrix())
    @test chained_weights ≈ train_with_rule!(rule, create_matrix()) rtol = 1e-12
    half_weights, masters = create_matrix(Float16), Float32.(create_matrix(Float16))
    state = setup(rule, masters)
    foreach(step -> update!(state, masters, generate_random_like(Xoshiro(step), half_weights)), 1:12)
    @test train_with_rule!(MixedPrecision(rule), half_weights) ≈ masters rtol = 1e-3
end

@testset "update does not modify its arguments, and state is plain data" begin
    model = create_network()
    state = setup(NyStep.Rule(1e-2; rank=4), model)
    update_steps!(state, model, 1:7)
    saved, grads = deepcopy((state, model)), generate_random_like(Xoshiro(8), model)
    next = Optimisers.update(state, model, grads)
    @test (state, model) == saved && next[2] != model
    @test Optimisers.update(state, model, grads) == next

    path = tempname()
    serialize(path, (saved..., [generate_random_like(Xoshiro(step), model) for step in 8:22]))
    @test run_julia("""
        using NyStep, Optimisers, Serialization
        state, model, gradients = deserialize(ARGS[1])
        foreach(grads -> Optimisers.update!(state, model, grads), gradients)
        serialize(ARGS[1], model)
        """; arguments=`$path`)[1]
    @test deserialize(path) == update_steps!(state, model, 8:22)
    rm(path)
end

struct Layer{W,F}
    weight::W
    activation::F
end

@testset "structs, shared arrays, views and other gradients" begin
    rule, tied = NyStep.Rule(0.5; rule=:sgd, momentum=0), ones(2, 3)
    model = (
        a=Layer(tied, tanh), b=[Layer(tied', identity)], c=Dict(:view => view(ones(4), 1:2:3)), d=ones(Float32, 2, 2))
    state = setup(rule, model)
    grads = (
        a=(weight=fill(1, 2, 3), activation=nothing), b=[(weight=fill(2.0, 2, 3)', activation=nothing)],
        c=Dict(:view => 1.0:2.0), d=[1.0 2; 3 4]')
    _, model = update!(state, model, grads)
    @test model.a.weight === parent(model.b[1].weight) === tied
    @test tied == fill(-0.5, 2, 3) && model.c[:view] == [0.5, 0] && model.d == [0.5 -0.5; 0 -1]
end

@testset "non-finite gradients are counted for each array" begin
    model = [ones(3) for _ in 1:150]
    state, grads = setup(OptimiserChain(NyStep.Rule(0.1)), model), [fill(NaN, 3) for _ in model]
    @test_logs (:warn, r"not finite") match_mode = :any update!(state, model, grads)
    @test all(==(ones(3)), model)
    Base.with_logger(Base.NullLogger()) do
        foreach(_ -> update!(state[1], model[1], grads[1]), 2:99)
        @test_throws "100 of the last 200 steps" update!(state[1], model[1], grads[1])
    end
    strict = setup(NyStep.Rule(0.1; nonfinite=:error), (; bias=model[1]))
    @test_throws ["bias", "not finite"] update!(strict, (; bias=model[1]), (; bias=grads[1]))
end

@testset "100 skips in 200 steps fail, in a state of unchanged type" begin
    model = (; bias=ones(3))
    finite, nonfinite = (; bias=ones(3)), (; bias=fill(NaN, 3))
    # `update` copies the state, so the history must be part of it.
    take_steps(state, gradients) =
        foldl((state, grads) -> Optimisers.update(state, model, grads)[1], gradients; init=state)
    Base.with_logger(Base.NullLogger()) do
        initial = setup(NyStep.Rule(0.1), model)
        state = take_steps(initial, [fill(nonfinite, 99); fill(finite, 100)])
        @test typeof(state) === typeof(initial) && state.bias.state.skips == 0
        @test_throws ["100 of the last 200 steps", "\"bias (3-element Float64)\""] take_steps(state, [nonfinite])
        state = take_steps(state, [finite; fill(nonfinite, 99); fill(finite, 200)])
        @test state.bias.state.name == "bias"
        # Release 0.1.0 recorded only the consecutive skip count.
        initial.bias.state = (; initial.bias.state..., skips=98)
        state = take_steps(initial, [finite, nonfinite])
        @test_throws "100 of the last 200 steps" take_steps(state, [nonfinite])
    end
end

@testset "state that is not finite changes no weight" begin
    model = (; bias=ones(3))
    state = setup(NyStep.Rule(0.1), model)
    state.bias.state.arrays.variance[2] = NaN
    @test_throws ["\"variance\"", "bias", "not finite"] update!(state, model, (; bias=ones(3)))
    @test model.bias == ones(3)
end

@testset "many rules share a few handles" begin
    rule = NyStep.Rule(1e-2; rank=4)
    model = create_matrix()
    state = setup(rule, model)
    update_steps!(state, model, 1:6)
    foreach(seed -> train_with_rule!(NyStep.Rule(; seed), create_matrix(), 1:1), 1:20)
    @test length(Base.get_extension(NyStep, :NyStepOptimisersExt).RUNTIMES) == 16
    @test update_steps!(state, model, 7:12) == train_with_rule!(rule, create_matrix())
end

@testset "options and invalid arguments" begin
    rule = NyStep.Rule(0.1; rule=:muon, batch_dims=1)
    rule = Optimisers.adjust(rule; weight_decay=0.5, ns_steps=3, beta2=0.5, other=1)
    @test repr(rule) ==
          "NyStep.Rule(0.1; beta=(0.95, 0.5), lambda=0.5, epsilon=1.0e-8, ns_steps=3, rule=muon, batch_dims=1)"
    stacked = setup(NyStep.Rule(; rank=2, batch_dims=1), (zeros(5, 6, 7), zeros(5, 6)))
    @test all(array -> size(array, 3) == 7, filter(array -> ndims(array) > 1, values(stacked[1].state.arrays)))
    @test keys(stacked[2].state.arrays) == keys(stacked[1].state.arrays)

    @test_throws ["rnak", "rank"] NyStep.Rule(; rnak=1)
    @test_throws "beta1" NyStep.Rule(; beta=(1.5, 0.9))
    @test_throws DomainError NyStep.Rule(-1)
    @test_throws "rule adamw does not implement option nesterov" NyStep.Rule(; rule=:adamw, nesterov=true)
    @test endswith(repr(NyStep.Rule(; rule=:sgd, nesterov=true)), "nesterov=true, rule=sgd)")
    @test_throws ["layers.1", "complex"] setup(NyStep.Rule(), (; layers=[zeros(ComplexF32, 2)]))
    model = (; weight=create_matrix())
    state = setup(NyStep.Rule(; rank=4), model)
    @test_throws ["gradient of parameter \"weight", "not (17, 24)"] update!(state, model, (; weight=create_matrix()'))
    @test_throws ["gradient of parameter \"weight", "sparse"] update!(state, model, (; weight=spzeros(24, 17)))
    @test_throws ["\"weight", "does not fit"] update!(state, (; weight=create_matrix(Float32)), model)
    @test model.weight == create_matrix()
end

@testset "the manual" begin
    page = run_manual_section("Flux and Lux")
    @test get_variable(page, :state).weight.rule.eta == 1e-3
    @test all(<(0), get_variable(page, :model).bias)
end
