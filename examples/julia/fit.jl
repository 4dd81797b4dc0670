# scripts/julia examples/julia/fit.jl: fits a small network to a surface in Float64, with AdamW and with CLEAN.

using NyStep
using Printf
using Random

surface(x, y) = sin(3x + 1) * cos(4y) + x * y

function sample_dataset(rng, count)
    inputs = 2 .* rand(rng, 2, count) .- 1
    return inputs, surface.(inputs[1:1, :], inputs[2:2, :])
end

create_dense_layer(rng, inputs, outputs) =
    (weight=randn(rng, outputs, inputs) / sqrt(inputs), bias=randn(rng, outputs) / 2)

"The input of each layer, and then the network's output."
function forward(layers, inputs)
    activations = [inputs]
    for (index, (; weight, bias)) in enumerate(layers)
        preactivations = weight * activations[end] .+ bias
        push!(activations, index < length(layers) ? tanh.(preactivations) : preactivations)
    end
    return activations
end

compute_loss(layers, (inputs, targets)) = sum(abs2, forward(layers, inputs)[end] - targets) / length(targets)

"The gradient of `compute_loss`, with the structure of `layers`."
function compute_gradient(layers, (inputs, targets))
    activations, grads = forward(layers, inputs), similar(layers)
    output_gradient = 2 * (activations[end] - targets) / length(targets)
    for index in reverse(eachindex(layers))
        grads[index] = (weight=output_gradient * activations[index]', bias=vec(sum(output_gradient; dims=2)))
        output_gradient = (layers[index].weight' * output_gradient) .* (1 .- activations[index] .^ 2)
    end
    return grads
end

"Trains on fresh batches, and returns the optimizer and the loss on points that it has not seen."
function fit(rule; steps=1500, lr=1e-2)
    rng = Xoshiro(0)
    layers = [create_dense_layer(rng, 2, 64), create_dense_layer(rng, 64, 64), create_dense_layer(rng, 64, 1)]
    opt = NyStep.Optimizer(layers; rule, rank=16, clip_norm=1)
    for step in 1:steps
        grads = compute_gradient(layers, sample_dataset(rng, 128))
        step!(opt, layers, grads; lr=lr * min(step / 50, 1 - (step - 1) / steps))
    end
    return opt, compute_loss(layers, sample_dataset(rng, 2000))
end

for rule in (:adamw, :clean)
    opt, validation_loss = fit(rule)
    display(opt)
    @printf "%s: mean squared error %.2e\n\n" rule validation_loss
end
