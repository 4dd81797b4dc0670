@testset "a run resumes exactly in a new process" begin
    mktempdir() do directory
        runs = map([(:clean, Float32), (:clean, Float16), (:soap, Float64)]) do (rule, T)
            params, path = create_network(T), joinpath(directory, "$rule $T é.safetensors")
            opt = NyStep.Optimizer(params; rule, rank=4, weight_decay=0.1, seed=3)
            train!(opt, params, 1:7)
            NyStep.save(opt, path)
            grads = [generate_random_like(Xoshiro(step), params) for step in 8:22]
            run = (; rule, path, params=deepcopy(params), grads)
            return run, train!(opt, params, 8:22)
        end
        exchange_path = joinpath(directory, "runs")
        serialize(exchange_path, first.(runs))
        result = run_julia("""
            using NyStep, Serialization
            results = map(deserialize(ARGS[1])) do run
                opt = NyStep.load!(NyStep.Optimizer(run.params; run.rule, rank=4), run.path)
                foreach(grads -> step!(opt, run.params, grads; lr=1e-2), run.grads)
                run.params
            end
            serialize(ARGS[1], results)
            """; arguments=`$exchange_path`)
        @test result == (true, "")
        @test deserialize(exchange_path) == last.(runs)
    end
end

@testset "streams and deep copies" begin
    params, stream = create_network(), IOBuffer()
    opt = NyStep.Optimizer(params; rank=4, groups=[r"bias" => (; beta1=0.5)])
    train!(opt, params, 1:7)
    NyStep.set!(opt, 1; beta1=0.3)
    NyStep.save(opt, stream)
    checkpoint = take!(stream)
    loaded = NyStep.load!(NyStep.Optimizer(params; rank=4, groups=[r"bias" => (;)]), IOBuffer(checkpoint))
    copied = deepcopy(opt)
    @test_throws NyStep.Error NyStep.load!(opt, IOBuffer(checkpoint[1:end-1]))
    @test_throws "missing.safetensors" NyStep.load!(opt, "missing.safetensors")
    @test_throws NyStep.Error NyStep.load!(NyStep.Optimizer(params.layers; rank=4), IOBuffer(checkpoint))

    expected = train!(opt, deepcopy(params), 8:22)
    close(opt)
    @test train!(loaded, deepcopy(params), 8:22) == expected
    @test train!(copied, deepcopy(params), 8:22) == expected

    serialize(stream, copied)
    @test_throws "NyStep.save" train!(deserialize(seekstart(stream)), params, 1:1)
end

@testset "explicit options take precedence, also after a copy" begin
    params, stream = create_network(), IOBuffer()
    NyStep.save(NyStep.Optimizer(params; beta1=0.5, beta2=0.6, eps=1e-3), stream)
    opt = NyStep.set!(NyStep.Optimizer(params; clip_norm=1); momentum=0.7)
    NyStep.set!(NyStep.set!(opt; beta1=0.1, eps=1e-4); momentum=0.2)
    loaded = NyStep.load!(deepcopy(opt), seekstart(stream))
    options = NyStep.options(loaded)
    @test [options[name] for name in (:clip_norm, :beta1, :eps, :beta2)] == [1, 0.2, 1e-4, 0.6]
    @test NyStep.options(deepcopy(loaded)) == options
end

@testset "state that is not finite is rejected by name" begin
    params, stream = (; bias=zeros(Float32, 3)), IOBuffer()
    source, info = NyStep.Optimizer(params), Ref(C.nys_state_info())
    train!(source, params, 1:1)
    NyStep.call(C.nys_state_array, source.handle, 0, 1, info)
    unsafe_store!(Ptr{Float32}(info[].data), NaN32)
    NyStep.save(source, stream)
    @test_throws ["bias/variance", "not finite"] NyStep.load!(NyStep.Optimizer(params), seekstart(stream))
end
