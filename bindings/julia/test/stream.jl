"The squared sine of the largest angle between two subspaces with orthonormal bases."
compute_subspace_error(X, Y) = opnorm(X - Y * (Y' * X))^2

const SCALES = [8.0; 5; 3; ones(57)]
const SAMPLES = SCALES .* randn(Xoshiro(0), 60, 4000) .+ 2

get_batch(index) = view(SAMPLES, :, 100index-99:100index)
function push_batches!(stream, indices; transform=identity)
    foreach(index -> NyStep.push_samples!(stream, transform(get_batch(index))), indices)
    return stream
end

@testset "samples are columns" begin
    centred = SAMPLES .- sum(SAMPLES; dims=2) / 4000
    exact = eigen(Symmetric(centred * centred' / 4000); sortby=-)
    stream = push_batches!(NyStep.Stream(60, 3; center=true), 1:40)
    values, vectors = NyStep.eigs(stream)
    @test values ≈ exact.values[1:3] rtol = 1e-2
    @test compute_subspace_error(vectors, exact.vectors[:, 1:3]) < 1e-3
    from_sparse = push_batches!(NyStep.Stream(60, 3; center=true), 1:40; transform=sparse ∘ copy)
    @test NyStep.eigs(from_sparse).values ≈ values rtol = 1e-6
    @test repr(NyStep.push_samples!(stream, SAMPLES[:, 1])) == "NyStep.Stream(n=60, k=3, 4001 pushed)"
    @test_throws "columns of length 60" NyStep.push_samples!(stream, get_batch(1)')
    @test_throws r"NaN|finite" NyStep.push_samples!(stream, fill(NaN, 60))
    @test NyStep.pushed(stream) == 4001
end

@testset "tile indices start at 1" begin
    A = SAMPLES * SAMPLES' / 4000
    exact, stream, rng = eigen(Symmetric(A); sortby=-), NyStep.Stream(60, 2), Xoshiro(1)
    corners = [(row, column) for row in 1:20:60 for column in 1:30:60]
    for _ in 1:500, (row, column) in shuffle(rng, corners)
        NyStep.push_tile!(stream, view(A, row .+ (0:19), column .+ (0:29)), row, column)
    end
    values, vectors = NyStep.eigs(stream)
    @test values ≈ exact.values[1:2] rtol = 0.02
    @test compute_subspace_error(vectors, exact.vectors[:, 1:2]) < 1e-2
    @test_throws NyStep.Unfinished NyStep.eigs(NyStep.push_tile!(NyStep.Stream(60, 2), A[1:20, 1:20], 1, 1))
    @test_throws "at (0, 1)" NyStep.push_tile!(stream, ones(2, 2), 0, 1)
    @test_throws "at (1, 60)" NyStep.push_tile!(stream, ones(2, 2), 1, 60)
    @test_throws "share" NyStep.push_tile!(stream, ones(2, 2), 1, 1; share=0)
end

@testset "a stream resumes exactly" begin
    stream, buffer, path = push_batches!(NyStep.Stream(60, 3; center=true), 1:7), IOBuffer(), tempname()
    foreach(target -> NyStep.save(stream, target), (buffer, path))
    resumed = [deepcopy(stream); [NyStep.load!(NyStep.Stream(60, 3), source) for source in (seekstart(buffer), path)]]
    expected = NyStep.eigs(push_batches!(stream, 8:20))
    close(stream)
    @test all(copy -> NyStep.eigs(push_batches!(copy, 8:20)) == expected, resumed)
    @test_throws NyStep.Error NyStep.load!(NyStep.Stream(60, 4), path)
    @test_throws "closed" NyStep.eigs(stream)
    @test_throws "61" NyStep.Stream(60, 61)
    rm(path)
end
