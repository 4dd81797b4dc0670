"Memory layouts of the same matrix."
const LAYOUTS = [
    "a non-contiguous view" => x -> copyto!(view(zeros(2 .* size(x) .+ 3), 2:2:2size(x, 1), 3:size(x, 2)+2), x),
    "a reversed view" => x -> view(reverse(x), reverse.(axes(x))...),
    "a slice of a flat buffer" => x -> reshape(view([0; vec(x); 0], 2:length(x)+1), size(x)),
    "an adjoint" => x -> copy(x')',
    "a view of a permuted array" => x -> view(PermutedDimsArray(stack([x', x']), (2, 1, 3)), :, :, 2),
]

@testset "$name is used in place" for (name, transform) in LAYOUTS
    initial_weights = randn(Xoshiro(0), 24, 17)
    expected = train_new_optimizer!(copy(initial_weights); rank=4)
    @test transform(initial_weights) == initial_weights
    @test train_new_optimizer!(copy(initial_weights); rank=4, transform) ≈ expected rtol = 1e-9

    weights = transform(initial_weights)
    zero_count = count(iszero, NyStep.get_storage(weights))
    opt = NyStep.Optimizer(weights; rank=4)
    @test train!(opt, weights, 1:12; transform) ≈ expected rtol = 1e-9
    @test count(iszero, NyStep.get_storage(weights)) == zero_count
    @test only(opt.parameters).buffer === nothing
end

@testset "layouts may change during a run" begin
    initial_weights = randn(Xoshiro(0), 24, 17)
    expected, weights = train_new_optimizer!(copy(initial_weights), 1:15; rank=4, beta1=0.5), initial_weights
    opt = NyStep.set!(NyStep.Optimizer(weights; rank=4); beta1=0.5)
    for step in 1:15
        step == 8 && (weights = copy(weights')')
        train!(opt, weights, step:step; transform=LAYOUTS[mod1(step, end)].second)
    end
    @test weights ≈ expected rtol = 1e-9
    @test only(opt.parameters).stride_change_count <= 3
    @test NyStep.report(opt).steps_applied == 15
end

@testset "a lazy gradient is copied" begin
    weights = zeros(3, 3)
    opt = NyStep.Optimizer(weights; rule=:sgd, momentum=0)
    step!(opt, weights, Diagonal([1.0, 2, 3]); lr=1)
    step!(opt, weights, reshape(1.0:9.0, 3, 3); lr=1)
    @test weights == -Diagonal([1, 2, 3]) - reshape(1:9, 3, 3)
end

@testset "axes" begin
    function get_matrix_shape(size...; options...)
        opt = NyStep.Optimizer(zeros(size...); rank=4, options...)
        (; rule, matrices, rows, columns) = only(NyStep.report(opt).params)
        return rule, matrices, rows, columns
    end
    @test get_matrix_shape(3, 3, 16, 32) == (:clean, 1, 144, 32)
    @test get_matrix_shape(64, 10, 1) == (:clean, 1, 64, 10)
    @test get_matrix_shape(8, 6, 4; batch_dims=1) == (:clean, 4, 8, 6)
    @test get_matrix_shape(8, 6, 4; groups="weights" => (; column_dims=2)) == (:clean, 1, 8, 24)
    @test all(size -> get_matrix_shape(size...)[1] == :adamw, [(), (5,), (1, 5), (5, 1), (0, 5)])

    kernel = randn(Xoshiro(0), 3, 3, 4, 10)
    as_matrix = train_new_optimizer!(reshape(copy(kernel), 36, 10); rank=4)
    @test vec(train_new_optimizer!(kernel; rank=4)) == vec(as_matrix)
end

@testset "scalars and empty arrays" begin
    params = (fill(1.0), zeros(0, 3), zeros(0))
    step!(NyStep.Optimizer(params; rule=:sgd), params, (fill(2.0), zeros(0, 3), zeros(0)); lr=0.25)
    @test params[1][] == 0.5
end

isdefined(Core, :BFloat16) && @testset "BFloat16" begin
    one, half = 0x3f80, 0x3f00
    weights, grad = fill(one, 4, 4), fill(half, 4, 4)
    params = reinterpret(Core.BFloat16, weights)
    step!(NyStep.Optimizer(params; rule=:sgd), params, reinterpret(Core.BFloat16, grad); lr=1)
    @test all(==(half), weights)
end
