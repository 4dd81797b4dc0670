struct Affine{W,B}
    weight::W
    bias::B
    activation::Function
    width::Int
    mask::Vector{Bool}
end

mutable struct Stack
    layers::Tuple
    parent::Any
end

@testset "a struct model steps as its arrays do" begin
    expected = create_network()
    create_layer((; weight, bias)) = Affine(copy(weight), copy(bias), tanh, 3, [true])
    model = Stack((map(create_layer, expected.layers)..., identity), nothing)
    model.parent = model
    opt, reference = (NyStep.Optimizer(params; rank=4, clip_norm=1) for params in (model, (; expected.layers)))
    @test [param.name for param in NyStep.report(opt).params] ==
          ["layers.1.weight", "layers.1.bias", "layers.2.weight", "layers.2.bias"]
    for step in 1:3
        first_grad, second_grad = grads = generate_random_like(Xoshiro(step), expected.layers)
        # Zygote returns a named tuple for a struct, and Enzyme a struct.
        named = (; first_grad..., activation=nothing, width=nothing, mask=nothing)
        step!(opt, model, (layers=(named, create_layer(second_grad), nothing), parent=nothing); lr=0.01)
        step!(reference, (; expected.layers), (; layers=grads); lr=0.01)
    end
    @test all(model.layers[index].weight == expected.layers[index].weight for index in 1:2)
    @test model.layers[2].bias == expected.layers[2].bias != create_network().layers[2].bias
end

@testset "the gradients of tied weights are summed, in the weights' type" begin
    tied = ones(Float32, 2, 3)
    params = (encoder=tied, decoder=tied', copy=tied)
    opt = NyStep.Optimizer(params; rule=:sgd, momentum=0)
    grad = [1.0 2 3; 4 5 6]
    step!(opt, params, (encoder=grad, decoder=2grad', copy=fill(1, 2, 3)); lr=0.5)
    step!(opt, params, (encoder=nothing, decoder=(; parent=grad), copy=nothing); lr=0.5)
    @test tied == 0.5 .- 2grad && length(NyStep.report(opt).params) == 1
    @test_throws "separate arrays" step!(opt, (; params..., copy=copy(tied)), deepcopy(params); lr=1)
end
