include("release_runs.jl")

const RELEASE_DIRECTORY = joinpath(CHECKOUT, "tests", "fixtures", "release-0.1.0", "julia")
const DEFAULT_RANK_DIRECTORY = joinpath(CHECKOUT, "tests", "fixtures", "release-0.1.0", "default-rank", "julia")

"`continue_run!(path, params)` restores the file at `path`, and takes `CONTINUED_STEPS` from the saved `params`."
function check_release_fixture(continue_run!, file_name, directory=RELEASE_DIRECTORY)
    (; saved, continued) = deserialize(joinpath(directory, "expected.jls"))[file_name]
    actual = continue_run!(joinpath(directory, file_name), deepcopy(saved))
    for name in keys(saved)
        # The tolerance allows for the rounding errors of other instruction sets.
        @test actual[name] - saved[name] ≈ continued[name] - saved[name] rtol = 1e-3
    end
end

@testset "a released checkpoint loads and continues: $rule" for rule in RELEASE_RULES
    check_release_fixture("$rule.safetensors") do path, params
        opt = NyStep.load!(NyStep.Optimizer(params; rule, RELEASE_OPTIONS...), path)
        return advance_optimizer!(opt, params, CONTINUED_STEPS)
    end
end

@testset "a checkpoint with the released default rank loads and continues" begin
    check_release_fixture("clean.safetensors", DEFAULT_RANK_DIRECTORY) do path, params
        opt = deepcopy(NyStep.load!(NyStep.Optimizer(params; threads=1), path))
        return advance_optimizer!(opt, params, CONTINUED_STEPS)
    end
end

# optimisers.jl has loaded Optimisers.jl if it is installed.
if @isdefined Optimisers
    # A serialized rule holds only its explicit options, so this gives the one whose default has changed.
    load_rule_state(path) = Optimisers.adjust(deserialize(path); boost=true)

    @testset "a released state of NyStep.Rule loads and continues: $rule" for rule in RELEASE_RULES
        check_release_fixture("$rule.jls") do path, params
            return advance_rule_state!(load_rule_state(path), params, CONTINUED_STEPS)
        end
    end
    @testset "a state of NyStep.Rule with the released default rank loads and continues" begin
        check_release_fixture("clean.jls", DEFAULT_RANK_DIRECTORY) do path, params
            return advance_rule_state!(load_rule_state(path), params, CONTINUED_STEPS)
        end
    end
else
    @test_skip NyStep.Rule(1e-3)
end
