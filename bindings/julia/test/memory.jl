function measure_allocations(opt, params, grads)
    step!(opt, params, grads; lr=1e-2)
    # Twelve steps include a refresh.
    return @allocated for step in 1:12
        step!(opt, params, grads; lr=1e-2 / step, grad_multiplier=0.5)
    end
end

@testset "a step allocates nothing: $name" for (name, params, transform) in [
    ("one array", randn(Float16, 20, 30), identity),
    ("a tree", create_network(), identity),
    ("a deep tree", (a=(b=(c=(d=(create_network(), nothing),),), e=create_network(Float64)),), identity),
    ("missing gradients", create_network(), grads -> (layers=(nothing, grads.layers[2]), conv=grads.conv)),
    ("a long untyped vector", Any[randn(Float32, ntuple(Returns(3), 1 + index % 2)) for index in 1:1000], identity),
    ("a vector of layers", [create_network().conv, create_network().conv], identity),
    ("a Dict", Dict("a" => randn(4, 5), "b" => randn(4)), identity),
    ("views", (view(randn(9, 9), 1:2:9, 2:8), randn(6, 5)'), grads -> (copy(grads[1]')', view(grads[2], :, :))),
    ("a lazy gradient", randn(4, 4), _ -> Diagonal(ones(4))),
]
    opt = NyStep.Optimizer(params; rank=2, clip_norm=1)
    @test measure_allocations(opt, params, transform(generate_random_like(Xoshiro(0), params))) == 0
end

@testset "steps are unaffected by garbage collection" begin
    model() = (randn(Xoshiro(0), Float32, 300, 400), zeros(Float32, 300))
    expected, params, done = train_new_optimizer!(model(), 1:30), model(), Threads.Atomic{Bool}(false)
    # Only the call keeps each gradient alive, and these allocations would overwrite a freed one.
    collector = Threads.@spawn while !done[]
        GC.gc(false)
        fill(NaN32, 300, 400)
        sleep(0.001)
    end
    opt = NyStep.Optimizer(params)
    for step in 1:30
        step % 10 == 0 ? GC.gc() : yield()
        train!(opt, params, step:step)
    end
    done[] = true
    wait(collector)
    @test params == expected
end

@testset "tasks may share an optimizer" begin
    params = (zeros(50, 50), zeros(50, 50))
    opt = NyStep.Optimizer(params; rule=:sgd, momentum=0)
    @sync for grads in [(ones(50, 50), nothing), (nothing, fill(2.0, 50, 50))]
        Threads.@spawn foreach(_ -> step!(opt, params, grads; lr=1), 1:200)
    end
    @test all(==(-200), params[1]) && all(==(-400), params[2])
end

Sys.islinux() && @testset "closing or collecting an optimizer stops its threads" begin
    count_worker_threads() = count(readdir("/proc/self/task"; join=true)) do task
        # A thread that has been joined may leave the listing at any moment.
        name = try readline(joinpath(task, "comm")) catch; "" end
        return startswith(name, "nystep-")
    end
    wait_for_thread_count(count; before_poll=Returns(nothing)) =
        timedwait(() -> (before_poll(); count_worker_threads() <= count), 10) === :ok
    function start_optimizer()
        weights = zeros(Float32, 500, 500)
        local opt = NyStep.Optimizer(weights; threads=3)
        train!(opt, weights, 1:1)
        return opt
    end
    GC.gc()
    GC.gc()
    before, opt = count_worker_threads(), start_optimizer()
    @test count_worker_threads() > before
    close(opt)
    close(opt)
    @test wait_for_thread_count(before)
    @test_throws "closed" step!(opt, zeros(Float32, 500, 500), zeros(Float32, 500, 500); lr=1)

    foreach(_ -> start_optimizer(), 1:3)
    @test wait_for_thread_count(before; before_poll=GC.gc)
end
