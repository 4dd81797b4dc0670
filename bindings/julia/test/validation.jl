"A mock GPU array: dense, but not in host memory."
struct DeviceMatrix <: DenseMatrix{Float32} end
Base.size(::DeviceMatrix) = (9, 40)

with_last_weight(tree, weight) = (; tree.conv, layers=(tree.layers[1], (; weight, tree.layers[2].bias)))

@testset "an invalid array is rejected by name, and nothing changes" begin
    params = create_network()
    opt, grads = NyStep.Optimizer(params), generate_random_like(Xoshiro(0), params)
    for (array, type, message) in [
        (zeros(Float32, 40, 9), DimensionMismatch, "(9, 40), not (40, 9)"),
        (zeros(Float32, 9, 40, 1), DimensionMismatch, "not (9, 40, 1)"),
        (zeros(ComplexF32, 9, 40), ArgumentError, "complex arrays are not supported"),
        (spzeros(Float32, 9, 40), ArgumentError, "sparse arrays are not supported"),
        (1.0f0, ArgumentError, "must be an array of numbers"),
    ]
        for (prefix, trees) in [
            "" => (with_last_weight(params, array), grads),
            "the gradient of " => (params, with_last_weight(grads, array)),
        ]
            @test_throws type step!(opt, trees...; lr=1)
            @test_throws [": $(prefix)parameter \"layers.2.weight\"", message] step!(opt, trees...; lr=1)
        end
    end
    @test_throws "must have element type Float32, not Float64" step!(
        opt, with_last_weight(params, zeros(9, 40)), grads; lr=1)
    aliased, short = with_last_weight(grads, params.layers[2].weight), (; grads.conv, layers=grads.layers[1:1])
    @test_throws ["\"layers.2.weight\"", "overlap"] step!(opt, params, aliased; lr=1)
    @test_throws ["gradients of \"layers\"", "(1, 2)"] step!(opt, params, short; lr=1)
    @test_throws ["(:conv, :layers)", "(:conv, :other)"] step!(opt, params, (; grads.conv, other=grads.layers); lr=1)
    @test_throws ["the weights", "Vector{Float64}"] step!(opt, zeros(2), grads; lr=1)
    @test_throws "lr" step!(opt, params, grads; lr=-1)
    @test_throws "grad_multiplier" step!(opt, params, grads; lr=1, grad_multiplier=0)
    @test params == create_network()
    @test train!(opt, params, 1:12) == train_new_optimizer!(create_network())
end

@testset "values that cannot be updated in place are rejected" begin
    for (array, message) in [
        zeros(Int, 2, 2) => "not Int64", view(zeros(3), [1, 3]) => "strided", DeviceMatrix() => "strided",
        view(DeviceMatrix(), 1:2, :) => "strided", 1.0:3.0 => "strided", 2.0 => "array",
    ]
        @test_throws ["\"model.1\"", message] NyStep.Optimizer((; model=(array,)))
    end
    @test_throws "no array" NyStep.Optimizer(((), nothing))
    tied = zeros(2, 2)
    params = (encoder=tied, decoder=view(tied, :, 1))
    @test_throws ["\"encoder\"", "\"decoder\""] train!(NyStep.Optimizer(params), params, 1:1)
end

@testset "invalid options are rejected" begin
    params = create_network()
    @test_throws ["rnak", "rank"] NyStep.Optimizer(params; rnak=4)
    @test_throws "4096" NyStep.Optimizer(params; rank=0)
    @test_throws "a single number or keyword" NyStep.Optimizer(params; rule="sgd rank=4")
    @test_throws "a single number or keyword" NyStep.Optimizer(params; beta1=(0.9, 0.99))
    @test_throws "device" NyStep.Optimizer(params; device=:cuda)
    @test_throws "state" NyStep.Optimizer(params; state=:host)
    @test_throws "selects no parameter" NyStep.Optimizer(params; groups=["layer" => (; rank=4)])
    @test_throws "named tuple" NyStep.Optimizer(params; groups=["layers" => (rank = 4)])
    @test_throws ["conv.bias", "batch_dims"] NyStep.Optimizer(params; batch_dims=2)
    failure = try NyStep.set!(NyStep.Optimizer(params); rank=2) catch error; error end
    @test failure isa NyStep.Error && failure.status == C.NYS_INVALID_OPTION
    @test_throws "no group 1" NyStep.set!(NyStep.Optimizer(params), 1; eps=1)
end
