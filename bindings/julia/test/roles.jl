include("role_runs.jl")

const ROLE_DIRECTORY = joinpath(CHECKOUT, "tests", "fixtures", "release-0.1.0", "roles", "julia")

function check_role_fixture(optimizer, kind::Symbol)
    expected = deserialize(joinpath(ROLE_DIRECTORY, "expected.jls"))[kind]
    actual = run_role_steps!(optimizer, 5:8)
    for name in keys(expected)
        # The tolerance allows for the rounding errors of other instruction sets.
        @test actual[name] ≈ expected[name] rtol = 1e-3
    end
end

@testset "a released checkpoint keeps its rules and matrices" begin
    optimizer = NyStep.Optimizer(create_role_arrays(0); rule=:muon, threads=1)
    check_role_fixture(deepcopy(NyStep.load!(optimizer, joinpath(ROLE_DIRECTORY, "muon.safetensors"))), :checkpoint)
end

@testset "clean-polar gives the bits of a C program, and resumes exactly" begin
    rng = Xoshiro(1)
    step_count = 8
    params = (kernel=randn(rng, Float32, 2, 3, 5, 12), dense=(weight=randn(rng, Float32, 40, 24), bias=randn(rng, Float32, 40)))
    collect_bytes(tree) = reduce(vcat, reinterpret.(UInt8, vec.([tree.kernel, tree.dense...])))
    input = collect_bytes(params)
    checkpoint = UInt8[]
    for step in 1:step_count
        optimizer = NyStep.Optimizer(params; rule=:clean_polar, rank=4, groups=[r"bias" => (weight_decay=0, lr_scale=2)])
        step > 1 && NyStep.load!(optimizer, IOBuffer(checkpoint))
        grads = generate_random_like(rng, params)
        append!(input, collect_bytes(grads))
        step!(optimizer, params, grads; lr=0.01 / step, grad_multiplier=0.5, refresh=step == 5 ? true : nothing)
        stream = IOBuffer()
        NyStep.save(optimizer, stream)
        checkpoint = take!(stream)
    end
    expected = run_c(joinpath(@__DIR__, "steps.c"), `"rule=clean-polar rank=4" 32 $step_count`; input=IOBuffer(input))
    @test collect_bytes(params) == expected != input[eachindex(expected)]
end

# optimisers.jl has loaded Optimisers.jl if it is installed.
if @isdefined Optimisers
    @testset "a released state of NyStep.Rule keeps its rules and matrices" begin
        check_role_fixture(deserialize(joinpath(ROLE_DIRECTORY, "muon.jls")), :rule)
    end

    @testset "NyStep.Rule infers roles and stacks from the paths" begin
        state = Optimisers.setup(NyStep.Rule(0.02; rule=:muon), create_role_arrays(0))
        has_adamw_state = map(leaf -> haskey(leaf.state.arrays, :variance), state)
        @test has_adamw_state == (embedding=true, mlp=false, experts=false, head=true)
        @test size(state.experts.state.arrays.momentum) == ROLE_SIZES.experts
    end

    @testset "NyStep.Rule resumes clean-polar exactly" begin
        state = Optimisers.setup(NyStep.Rule(0.02; rule=:clean_polar, rank=2), create_role_arrays(0))
        run_role_steps!(state, 1:4)
        @test any(array -> eltype(array) == Int64 && length(array) > 2, state.mlp.state.arrays)
        stream = IOBuffer()
        serialize(stream, state)
        @test run_role_steps!(deserialize(seekstart(stream)), 5:8) == run_role_steps!(state, 5:8)
    end
else
    @test_skip NyStep.Rule(1e-3)
end
