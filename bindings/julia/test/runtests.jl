using LinearAlgebra
using NyStep
using NyStep: C
using Random
using Serialization
using SparseArrays
using Test

const CHECKOUT = NyStep.CHECKOUT

include("helpers.jl")

const FILES = [
    "capi", "steps", "layouts", "memory", "validation", "models", "checkpoints", "library", "eigen", "stream",
    "manual", "optimisers", "release_fixtures", "roles",
]

@testset verbose = true "NyStep" begin
    @testset "$file" for file in (isempty(ARGS) ? FILES : ARGS)
        include("$file.jl")
    end
end
