# The runs behind tests/fixtures/release-0.1.0/roles/julia: `muon` on a model with an embedding, a head and stacked
# experts. The inputs are closed forms. Changing them invalidates the fixtures.

const ROLE_SIZES = (embedding=(6, 12), mlp=(6, 8), experts=(6, 8, 3), head=(12, 6))

create_role_arrays(phase) = map(ROLE_SIZES) do size
    return reshape([Float32(sin(0.37 * index^2 + phase * index)) for index in 1:prod(size)], size)
end

"Returns the change of each parameter over `steps`. There is no weight decay, so it depends only on the state."
function run_role_steps!(optimizer, steps)
    params = map(zero, create_role_arrays(0))
    for step in steps
        grads = create_role_arrays(step)
        optimizer isa NyStep.Optimizer ? NyStep.step!(optimizer, params, grads; lr=0.02) :
            Optimisers.update!(optimizer, params, grads)
    end
    return params
end

"Needs Optimisers.jl and a release's package and library. It fails if `output_directory` exists."
function write_role_fixtures(output_directory)
    mkdir(output_directory)
    optimizer = NyStep.Optimizer(create_role_arrays(0); rule=:muon, threads=1)
    state = Optimisers.setup(NyStep.Rule(0.02; rule=:muon, threads=1), create_role_arrays(0))
    run_role_steps!(optimizer, 1:4)
    run_role_steps!(state, 1:4)
    NyStep.save(optimizer, joinpath(output_directory, "muon.safetensors"))
    serialize(joinpath(output_directory, "muon.jls"), state)
    expected = (checkpoint=run_role_steps!(optimizer, 5:8), rule=run_role_steps!(state, 5:8))
    serialize(joinpath(output_directory, "expected.jls"), expected)
end
