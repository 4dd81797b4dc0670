"A sparse symmetric matrix of small integers, too large for the library's dense solver."
function create_graph(n=300)
    upper = sprand(Xoshiro(0), n, n, 0.02, (rng, count) -> rand(rng, 1.0:3.0, count))
    return upper + upper'
end

struct SquaredOperator{M}
    root::M
end

Base.size(operator::SquaredOperator) = size(operator.root)
Base.eltype(operator::SquaredOperator) = eltype(operator.root)
LinearAlgebra.mul!(Y, operator::SquaredOperator, X) = mul!(Y, operator.root, operator.root * X)

catch_exception(f) = try f(); nothing catch exception; exception end

const GRAPH = create_graph()
const DENSE = Matrix(GRAPH)
const SPECTRUM = reverse(eigvals(Symmetric(DENSE)))

@testset "$name" for (name, A, T, in_place) in [
    ("dense", DENSE, Float64, true),
    ("a reversed view", view(reverse(DENSE), 300:-1:1, 300:-1:1), Float64, true),
    ("sparse", GRAPH, Float64, true),
    ("a 32-bit sparse adjoint", SparseMatrixCSC{Float32,Int32}(GRAPH)', Float32, true),
    ("Symmetric", Symmetric(DENSE), Float64, true),
    ("one dense triangle", Symmetric(triu(DENSE)), Float64, false),
    ("one sparse triangle", Symmetric(tril(GRAPH), :L), Float64, false),
    ("a sparse view", view(GRAPH, :, 1:300), Float64, false),
    ("integers", SparseMatrixCSC{Int8,UInt16}(GRAPH), Float64, false),
    ("Float16", Float16.(DENSE), Float32, false),
]
    tol = T == Float32 ? 1e-5 : 1e-10
    result = NyStep.eigs(A, 4; tol)
    values, vectors = result
    @test vectors isa Matrix{T} && result.converged == 4 && result.products >= result.passes > 1
    @test values ≈ SPECTRUM[1:4] rtol = tol
    @test vectors'vectors ≈ I(4) atol = 10tol
    @test norm.(eachcol(DENSE * vectors - vectors .* values')) ≈ result.residuals atol = 100eps(T) * values[1]
    @test (NyStep.get_storage(NyStep.describe_matrix(A).owner) === NyStep.get_storage(A)) == in_place
end

@testset "ends of the spectrum, and repeated values" begin
    @test NyStep.eigs(GRAPH, 3; which=:smallest).values ≈ SPECTRUM[end:-1:end-2]
    @test NyStep.eigs(GRAPH, 3; which=:magnitude).values ≈ sort(SPECTRUM; by=abs, rev=true)[1:3]
    @test NyStep.eigs(blockdiag(GRAPH, GRAPH), 4).values ≈ SPECTRUM[[1, 1, 2, 2]]
    @test NyStep.eigs(spzeros(5, 5), 2).values == [0, 0]
    @test NyStep.eigs(GRAPH, 1; method=:dsrg, tol=0.02).values ≈ SPECTRUM[1:1] rtol = 0.02
    @test occursin("order 300, 6 converged", repr(NyStep.eigs(GRAPH)))
end

@testset "operators" begin
    @test NyStep.eigs(SquaredOperator(GRAPH), 3).values ≈ sort(SPECTRUM .^ 2; rev=true)[1:3]
    @test NyStep.eigs(Diagonal(0.5f0 .^ (0:99_999)), 2).values ≈ [1, 0.5] rtol = 1e-5

    # The operator yields, collects garbage, keeps its arguments and overwrites them.
    retained_blocks = []
    result = fetch(Threads.@spawn NyStep.eigs(300, 3) do Y, X
        length(retained_blocks) < 3 && GC.gc(false)
        yield()
        mul!(Y, DENSE, X)
        push!(retained_blocks, fill!(X, NaN))
    end)
    @test result.values ≈ SPECTRUM[1:3]
    @test all(block -> all(isnan, block), retained_blocks)
end

@testset "warm starts, progress and stopping early" begin
    reports = []
    cold = NyStep.eigs(GRAPH, 4; progress=report -> push!(reports, report))
    @test length(reports) > 1 && last(reports).values ≈ cold.values
    @test maximum(first(reports).residuals) > maximum(last(reports).residuals)
    @test NyStep.eigs(GRAPH, 4; start=cold.vectors).products < cold.products
    @test NyStep.eigs(GRAPH, 4; start=view(cold.vectors, :, 1)).values ≈ cold.values

    for (status, options) in [C.NYS_CANCELLED => (; progress=Returns(true)), C.NYS_NOT_CONVERGED => (; max_passes=3)]
        failure = catch_exception(() -> NyStep.eigs(GRAPH, 4; options...))
        @test failure isa NyStep.Unfinished && failure.status == status
        @test failure.result.converged < 4 && maximum(failure.result.residuals) > 1e-6
    end
    @test_throws "from the operator" NyStep.eigs((Y, X) -> error("from the operator"), 300, 2)
    @test_throws InterruptException NyStep.eigs(GRAPH, 2; progress=_ -> throw(InterruptException()))
    @test NyStep.eigs(GRAPH, 4).values == cold.values
end

@testset "invalid arguments are rejected" begin
    asymmetric, with_nan, out_of_bounds = copy(GRAPH), copy(DENSE), copy(GRAPH)
    asymmetric[1, 2] += 1
    with_nan[7, 7] = NaN
    rowvals(out_of_bounds)[1] = 301
    for A in (asymmetric, Matrix(asymmetric), Bidiagonal(collect(1.0:300.0), ones(299), :U))
        @test catch_exception(() -> NyStep.eigs(A, 2)).status == C.NYS_NOT_SYMMETRIC
    end
    @test_throws r"NaN|finite" NyStep.eigs(with_nan, 2)
    @test_throws "301" NyStep.eigs(out_of_bounds, 2)
    @test_throws "301" NyStep.eigs(GRAPH, 301)
    @test_throws NyStep.Error NyStep.eigs(GRAPH, -1)
    @test_throws "square" NyStep.eigs(zeros(3, 4), 1)
    @test_throws "square" NyStep.eigs(SquaredOperator(zeros(3, 4)), 1)
    @test_throws "must be real" NyStep.eigs(zeros(ComplexF64, 3, 3), 1)
    @test_throws "start" NyStep.eigs(GRAPH, 2; start=ones(299))
    @test_throws "largest" NyStep.eigs(GRAPH, 2; which=:LR)
end

@testset "sigma selects the nearest eigenvalues" begin
    @test NyStep.eigs(GRAPH, 3; sigma=1.3).values ≈ sort(eigvals(Matrix(GRAPH)); by=value -> abs(value - 1.3))[1:3]
end

@testset "svds matches svdvals" begin
    A = sprandn(Xoshiro(1), 230, 310, 0.05)
    bidiagonal = Bidiagonal(randn(Xoshiro(2), 300), randn(Xoshiro(3), 299), :U)
    for (matrix, options) in ((A, ()), (bidiagonal, ()), (bidiagonal, (; block_size=8)))
        U, S, V = NyStep.svds(matrix, 3; options...)
        @test S ≈ svdvals(Matrix(matrix))[1:3]
        @test matrix * V ≈ U * Diagonal(S)
    end
    @test_throws "231" NyStep.svds(A, 231)
    @test_throws NyStep.Unfinished NyStep.svds(A, 3; max_passes=3)
end

@testset "nystrom follows its formula" begin
    G, test = sprandn(Xoshiro(1), 40, 70, 0.3), Matrix(qr(randn(Xoshiro(2), 40, 6)).Q)
    gram = Matrix(G) * Matrix(G)'
    expected = gram * test * ((test' * gram * test) \ (test' * gram))
    for same in (G, Matrix(G), copy(G')', Matrix(G')')
        U, values = NyStep.nystrom(same, 6; test)
        @test U * Diagonal(values) * U' ≈ expected rtol = 1e-8
    end
    @test NyStep.nystrom(Float32.(G), 6; seed=1).vectors isa Matrix{Float32}
    @test_throws "41" NyStep.nystrom(G, 41)
end
