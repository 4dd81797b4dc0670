# Runs the common calls while the package is compiled, so that a session's first step does not wait for them.

function run_precompile_workload(::Type{T}) where {T}
    params = (layers=[(weight=zeros(T, 2, 2), bias=zeros(T, 2))], kernel=zeros(T, 1, 1, 2, 2))
    opt = Optimizer(params; rule=:clean, rank=2, weight_decay=0.1, threads=1, groups=[r"bias" => (; weight_decay=0)])
    step!(opt, params, deepcopy(params); lr=1e-3)
    sprint(show, MIME"text/plain"(), set!(opt; eps=1e-8))
    close(rebuild_handle(opt))
    close(opt)
    eigs(Matrix{T}(I, 2, 2), 1; threads=1)
end

if ccall(:jl_generating_output, Cint, ()) == 1 && isfile(something(get_configured_library(), get_default_library()))
    C.__init__()
    foreach(run_precompile_workload, (Float32, Float64))
end
