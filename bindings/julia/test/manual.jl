@testset "Steps" begin
    page = run_manual_section("Steps")
    @test get_variable(page, :max_error) < 1e-2
    @test NyStep.report(get_variable(page, :resumed)).steps_applied == 300
end

@testset "Groups and axes" begin
    opt = get_variable(run_manual_section("Groups and axes"), :opt)
    @test [(param.group, param.matrices) for param in NyStep.report(opt).params] == [(0, 1), (1, 1), (2, 8)]
    @test NyStep.options(opt, 2)[:lr_scale] == 0.5
end

@testset "Eigenpairs" begin
    page = run_manual_section("Eigenpairs")
    expected = 2 .+ 2cospi.((1:4) ./ 301)
    @test get_variable(page, :values) ≈ expected rtol = 1e-9
    @test get_variable(page, :from_operator).values ≈ expected rtol = 1e-9
    @test get_variable(page, :eigenvalues) ≈ svdvals(get_variable(page, :G))[1:5] .^ 2 rtol = 1e-6
    @test get_variable(page, :components).values ≈ [100, 25] rtol = 0.1
end

@testset "examples/julia/fit.jl" begin
    succeeded, output = run_julia("include(ARGS[1])"; arguments=`$(joinpath(CHECKOUT, "examples", "julia", "fit.jl"))`)
    errors = [parse(Float64, line[1]) for line in eachmatch(r"mean squared error (\S+)", output)]
    @test succeeded
    # The surface's own variance is 0.3.
    @test length(errors) == 2 && all(<(1e-3), errors)
end
