# The runs behind the Julia files in tests/fixtures/release-*. Their inputs are closed forms, so they do not depend on
# Julia's random numbers. Changing them invalidates the fixtures.

const RELEASE_RULES = (:clean, :clean_core, :adamw, :sgd, :muon, :soap, :stiefel)
const RELEASE_OPTIONS = (rank=3, refresh_every=4, refresh_first=2, weight_decay=0.1, seed=7, threads=1)
const DEFAULT_RANK_OPTIONS = Base.structdiff(RELEASE_OPTIONS, (; rank=3))
const RELEASE_LEARNING_RATE = 0.02
const SAVED_STEPS = 1:7
const CONTINUED_STEPS = 8:13

"Arrays of full rank with no zero entry."
make_release_arrays(phase) = map((bias=(5,), tall=(5, 9), wide=(6, 4))) do size
    return reshape([Float32(sin(0.37 * index^2 + phase * index)) for index in 1:prod(size)], size)
end

make_release_gradients(step) = map((constant, varying) -> constant + varying / 2, make_release_arrays.((0, step))...)

function advance_optimizer!(opt, params, steps)
    foreach(step -> step!(opt, params, make_release_gradients(step); lr=RELEASE_LEARNING_RATE), steps)
    return params
end

function advance_rule_state!(state, params, steps)
    foreach(step -> Optimisers.update!(state, params, make_release_gradients(step)), steps)
    return params
end

"Writes the Julia fixtures of a new release, and needs Optimisers.jl. It fails if `directory` exists."
function write_release_fixtures(directory; rules=RELEASE_RULES, options=RELEASE_OPTIONS)
    mkdir(directory)
    expected = Dict{String,Any}()
    for rule in rules
        params = make_release_arrays(-1)
        opt = NyStep.Optimizer(params; rule, options...)
        saved = deepcopy(advance_optimizer!(opt, params, SAVED_STEPS))
        NyStep.save(opt, joinpath(directory, "$rule.safetensors"))
        expected["$rule.safetensors"] = (; saved, continued=advance_optimizer!(opt, params, CONTINUED_STEPS))

        params = make_release_arrays(-1)
        state = Optimisers.setup(NyStep.Rule(RELEASE_LEARNING_RATE; rule, options...), params)
        saved = deepcopy(advance_rule_state!(state, params, SAVED_STEPS))
        serialize(joinpath(directory, "$rule.jls"), state)
        expected["$rule.jls"] = (; saved, continued=advance_rule_state!(state, params, CONTINUED_STEPS))
    end
    serialize(joinpath(directory, "expected.jls"), expected)
end
