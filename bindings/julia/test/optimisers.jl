# Pkg.test hides every other environment, and Optimisers.jl is not a dependency of the tests.
push!(LOAD_PATH, get(ENV, "NYSTEP_OPTIMISERS_ENV", "@v#.#"))

@test_throws "needs Optimisers.jl" NyStep.Rule(1e-3)

if Base.find_package("Optimisers") === nothing
    @warn "Skipping the tests of NyStep.Rule. Set NYSTEP_OPTIMISERS_ENV to an environment that has Optimisers.jl."
    @test_skip NyStep.Rule(1e-3)
else
    include("rule.jl")
    include("rule_models.jl")
end
