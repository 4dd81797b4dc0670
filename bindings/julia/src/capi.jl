# Generated from include/nystep.h, which documents these names. Do not edit; run
# scripts/julia bindings/julia/gen/generate.jl

const NYS_DEVICE_CPU = 1
const NYS_DEVICE_CUDA = 2
const NYS_REFRESH_AUTO = 0
const NYS_REFRESH_NOW = 1
const NYS_REFRESH_NEVER = 2
const NYS_ROLE_AUTO = 0
const NYS_ROLE_HIDDEN = 1
const NYS_ROLE_EMBEDDING = 2
const NYS_ROLE_HEAD = 3
const NYS_OPTION_FLOAT = 1
const NYS_OPTION_INTEGER = 2
const NYS_OPTION_BOOL = 3
const NYS_OPTION_STRING = 4
const NYS_NUMBERS_PER_GROUP = 6
const NYS_WORKSPACE_ALIGNMENT = 256
const NYS_SKIP_HISTORY_WORDS = 4
const NYS_DENSE = 0
const NYS_CSR = 1
const NYS_CSC = 2
const NYS_OPERATOR = 3
const NYS_OPERATOR_COLUMNS = 4
const NYS_OK = 0
const NYS_SKIPPED = 1
const NYS_INVALID_ARGUMENT = 2
const NYS_INVALID_OPTION = 3
const NYS_OVERLAP = 4
const NYS_UNSUPPORTED = 5
const NYS_OUT_OF_MEMORY = 6
const NYS_NONFINITE = 7
const NYS_IO = 8
const NYS_BAD_CHECKPOINT = 9
const NYS_MISMATCH = 10
const NYS_CALLBACK = 11
const NYS_BUSY = 12
const NYS_PANIC = 13
const NYS_NOT_SYMMETRIC = 14
const NYS_NOT_CONVERGED = 15
const NYS_CANCELLED = 16
const NYS_DEVICE_ERROR = 17
const NYS_F32 = 73730
const NYS_F64 = 81922
const NYS_F16 = 69634
const NYS_BF16 = 69636
const NYS_I64 = 81920
const NYS_I32 = 73728

abstract type nys_optimizer end

abstract type nys_stream end

const nys_status = Int32

Base.@kwdef struct nys_error
    status::nys_status = zeroed(nys_status)
    message::NTuple{1020,UInt8} = zeroed(NTuple{1020,UInt8})
end

const nys_dtype = UInt32

Base.@kwdef struct nys_param
    size::UInt64 = sizeof(nys_param)
    name::Ptr{UInt8} = zeroed(Ptr{UInt8})
    shape::Ptr{Int64} = zeroed(Ptr{Int64})
    strides::Ptr{Int64} = zeroed(Ptr{Int64})
    grad_strides::Ptr{Int64} = zeroed(Ptr{Int64})
    ndim::Int32 = zeroed(Int32)
    batch_dims::Int32 = zeroed(Int32)
    row_dims::Int32 = zeroed(Int32)
    group::UInt32 = zeroed(UInt32)
    dtype::nys_dtype = zeroed(nys_dtype)
    grad_dtype::nys_dtype = zeroed(nys_dtype)
    copy_dtype::nys_dtype = zeroed(nys_dtype)
    reserved::UInt32 = zeroed(UInt32)
    global_rows::Int64 = zeroed(Int64)
    row_offset::Int64 = zeroed(Int64)
    is_exclusive::UInt64 = zeroed(UInt64)
    role::UInt64 = zeroed(UInt64)
    copy_strides::Ptr{Int64} = zeroed(Ptr{Int64})
    global_columns::Int64 = zeroed(Int64)
    column_offset::Int64 = zeroed(Int64)
    global_matrices::Int64 = zeroed(Int64)
    matrix_offset::Int64 = zeroed(Int64)
    row_mesh_axes::UInt32 = zeroed(UInt32)
    column_mesh_axes::UInt32 = zeroed(UInt32)
    replica_count::Int64 = zeroed(Int64)
    row_state_range::Ptr{Int64} = zeroed(Ptr{Int64})
    column_state_range::Ptr{Int64} = zeroed(Ptr{Int64})
    row_shard_len::Int64 = zeroed(Int64)
    column_shard_len::Int64 = zeroed(Int64)
end

const nys_all_reduce = Ptr{Cvoid}

const nys_mesh_all_reduce = Ptr{Cvoid}

Base.@kwdef struct nys_step_args
    size::UInt64 = sizeof(nys_step_args)
    lr::Float64 = zeroed(Float64)
    grad_multiplier::Float64 = zeroed(Float64)
    stream::Ptr{Cvoid} = zeroed(Ptr{Cvoid})
    copies::Ptr{Ptr{Cvoid}} = zeroed(Ptr{Ptr{Cvoid}})
    changes::Ptr{Ptr{Cvoid}} = zeroed(Ptr{Ptr{Cvoid}})
    state::Ptr{Ptr{Cvoid}} = zeroed(Ptr{Ptr{Cvoid}})
    state_count::Int64 = zeroed(Int64)
    numbers::Ptr{Cvoid} = zeroed(Ptr{Cvoid})
    numbers_count::UInt32 = zeroed(UInt32)
    numbers_dtype::nys_dtype = zeroed(nys_dtype)
    numbers_device::UInt32 = zeroed(UInt32)
    refresh::UInt32 = zeroed(UInt32)
    all_reduce::nys_all_reduce = zeroed(nys_all_reduce)
    all_reduce_context::Ptr{Cvoid} = zeroed(Ptr{Cvoid})
    workspace::Ptr{Cvoid} = zeroed(Ptr{Cvoid})
    workspace_bytes::UInt64 = zeroed(UInt64)
    state_unchanged::UInt64 = zeroed(UInt64)
    skip_history::Ptr{UInt64} = zeroed(Ptr{UInt64})
    mesh_all_reduce::nys_mesh_all_reduce = zeroed(nys_mesh_all_reduce)
end

Base.@kwdef struct nys_summary
    size::UInt64 = sizeof(nys_summary)
    steps_applied::UInt64 = zeroed(UInt64)
    steps_skipped::UInt64 = zeroed(UInt64)
    grad_norm::Float64 = zeroed(Float64)
    state_bytes::UInt64 = zeroed(UInt64)
    scratch_bytes::UInt64 = zeroed(UInt64)
    param_count::UInt32 = zeroed(UInt32)
    group_count::UInt32 = zeroed(UInt32)
    shard_batch_count::UInt64 = zeroed(UInt64)
end

Base.@kwdef struct nys_param_report
    size::UInt64 = sizeof(nys_param_report)
    rule::NTuple{16,UInt8} = zeroed(NTuple{16,UInt8})
    matrices::Int64 = zeroed(Int64)
    rows::Int64 = zeroed(Int64)
    columns::Int64 = zeroed(Int64)
    left_rank::Int64 = zeroed(Int64)
    right_rank::Int64 = zeroed(Int64)
    state_bytes::UInt64 = zeroed(UInt64)
    update_rms::Float64 = zeroed(Float64)
    captured::Float64 = zeroed(Float64)
    group::UInt32 = zeroed(UInt32)
    state_count::UInt32 = zeroed(UInt32)
end

Base.@kwdef struct nys_state_info
    size::UInt64 = sizeof(nys_state_info)
    name::NTuple{48,UInt8} = zeroed(NTuple{48,UInt8})
    shape::NTuple{10,Int64} = zeroed(NTuple{10,Int64})
    strides::NTuple{10,Int64} = zeroed(NTuple{10,Int64})
    bytes::UInt64 = zeroed(UInt64)
    data::Ptr{Cvoid} = zeroed(Ptr{Cvoid})
    dtype::nys_dtype = zeroed(nys_dtype)
    ndim::Int32 = zeroed(Int32)
    split_axis::Int64 = zeroed(Int64)
    column_split_axis::Int64 = zeroed(Int64)
    has_state_range::UInt64 = zeroed(UInt64)
end

Base.@kwdef struct nys_option
    size::UInt64 = sizeof(nys_option)
    name::NTuple{32,UInt8} = zeroed(NTuple{32,UInt8})
    text::NTuple{48,UInt8} = zeroed(NTuple{48,UInt8})
    number::Float64 = zeroed(Float64)
    integer::UInt64 = zeroed(UInt64)
    kind::UInt32 = zeroed(UInt32)
    count::UInt32 = zeroed(UInt32)
end

Base.@kwdef struct nys_adam_moments
    size::UInt64 = sizeof(nys_adam_moments)
    mean::Ptr{Cvoid} = zeroed(Ptr{Cvoid})
    variance::Ptr{Cvoid} = zeroed(Ptr{Cvoid})
    element_count::Int64 = zeroed(Int64)
    step_count::UInt64 = zeroed(UInt64)
    beta1::Float64 = zeroed(Float64)
    beta2::Float64 = zeroed(Float64)
    state::Ptr{Ptr{Cvoid}} = zeroed(Ptr{Ptr{Cvoid}})
    state_count::UInt32 = zeroed(UInt32)
    dtype::nys_dtype = zeroed(nys_dtype)
end

const nys_multiply = Ptr{Cvoid}

Base.@kwdef struct nys_matrix
    size::UInt64 = sizeof(nys_matrix)
    format::UInt32 = zeroed(UInt32)
    dtype::nys_dtype = zeroed(nys_dtype)
    rows::Int64 = zeroed(Int64)
    columns::Int64 = zeroed(Int64)
    values::Ptr{Cvoid} = zeroed(Ptr{Cvoid})
    row_stride::Int64 = zeroed(Int64)
    column_stride::Int64 = zeroed(Int64)
    offsets::Ptr{Cvoid} = zeroed(Ptr{Cvoid})
    indices::Ptr{Cvoid} = zeroed(Ptr{Cvoid})
    entries::Int64 = zeroed(Int64)
    index_dtype::nys_dtype = zeroed(nys_dtype)
    index_base::UInt32 = zeroed(UInt32)
    multiply::nys_multiply = zeroed(nys_multiply)
    context::Ptr{Cvoid} = zeroed(Ptr{Cvoid})
    multiply_transposed::nys_multiply = zeroed(nys_multiply)
    any_columns::UInt64 = zeroed(UInt64)
end

Base.@kwdef struct nys_eigs_status
    size::UInt64 = sizeof(nys_eigs_status)
    k::Int64 = zeroed(Int64)
    values::Ptr{Float64} = zeroed(Ptr{Float64})
    residuals::Ptr{Float64} = zeroed(Ptr{Float64})
    passes::Int64 = zeroed(Int64)
    products::Int64 = zeroed(Int64)
    converged::Int64 = zeroed(Int64)
end

const nys_progress = Ptr{Cvoid}

Base.@kwdef struct nys_eigs_args
    size::UInt64 = sizeof(nys_eigs_args)
    start::Ptr{nys_matrix} = zeroed(Ptr{nys_matrix})
    progress::nys_progress = zeroed(nys_progress)
    progress_context::Ptr{Cvoid} = zeroed(Ptr{Cvoid})
    progress_interval::Float64 = zeroed(Float64)
end

Base.@kwdef struct nys_eigenpairs
    size::UInt64 = sizeof(nys_eigenpairs)
    values::Ptr{Float64} = zeroed(Ptr{Float64})
    vectors::Ptr{Cvoid} = zeroed(Ptr{Cvoid})
    residuals::Ptr{Float64} = zeroed(Ptr{Float64})
    dtype::nys_dtype = zeroed(nys_dtype)
    column_major::UInt32 = zeroed(UInt32)
    passes::Int64 = zeroed(Int64)
    products::Int64 = zeroed(Int64)
    converged::Int64 = zeroed(Int64)
end

Base.@kwdef struct nys_singular_triplets
    size::UInt64 = sizeof(nys_singular_triplets)
    values::Ptr{Float64} = zeroed(Ptr{Float64})
    left_vectors::Ptr{Cvoid} = zeroed(Ptr{Cvoid})
    right_vectors::Ptr{Cvoid} = zeroed(Ptr{Cvoid})
    residuals::Ptr{Float64} = zeroed(Ptr{Float64})
    dtype::nys_dtype = zeroed(nys_dtype)
    column_major::UInt32 = zeroed(UInt32)
    passes::Int64 = zeroed(Int64)
    products::Int64 = zeroed(Int64)
    converged::Int64 = zeroed(Int64)
end

function nys_version()
    return @call libnystep.nys_version()::Ptr{UInt8}
end

function nys_create(options, optimizer, err)
    return @call libnystep.nys_create(
        options::Cstring,
        optimizer::Ptr{Ptr{nys_optimizer}},
        err::Ptr{nys_error},
    )::nys_status
end

function nys_destroy(optimizer)
    return @call libnystep.nys_destroy(
        optimizer::Ptr{nys_optimizer},
    )::nys_status
end

function nys_add_group(optimizer, options, group, err)
    return @call libnystep.nys_add_group(
        optimizer::Ptr{nys_optimizer},
        options::Cstring,
        group::Ptr{UInt32},
        err::Ptr{nys_error},
    )::nys_status
end

function nys_add_pattern(optimizer, pattern, options, err)
    return @call libnystep.nys_add_pattern(
        optimizer::Ptr{nys_optimizer},
        pattern::Cstring,
        options::Cstring,
        err::Ptr{nys_error},
    )::nys_status
end

function nys_set(optimizer, group, options, err)
    return @call libnystep.nys_set(
        optimizer::Ptr{nys_optimizer},
        group::UInt32,
        options::Cstring,
        err::Ptr{nys_error},
    )::nys_status
end

function nys_add_param(optimizer, param, id, err)
    return @call libnystep.nys_add_param(
        optimizer::Ptr{nys_optimizer},
        param::Ptr{nys_param},
        id::Ptr{UInt32},
        err::Ptr{nys_error},
    )::nys_status
end

function nys_step(optimizer, weights, grads, count, args, err)
    return @call libnystep.nys_step(
        optimizer::Ptr{nys_optimizer},
        weights::Ptr{Ptr{Cvoid}},
        grads::Ptr{Ptr{Cvoid}},
        count::Int64,
        args::Ptr{nys_step_args},
        err::Ptr{nys_error},
    )::nys_status
end

function nys_step_some(optimizer, ids, weights, grads, count, args, err)
    return @call libnystep.nys_step_some(
        optimizer::Ptr{nys_optimizer},
        ids::Ptr{UInt32},
        weights::Ptr{Ptr{Cvoid}},
        grads::Ptr{Ptr{Cvoid}},
        count::Int64,
        args::Ptr{nys_step_args},
        err::Ptr{nys_error},
    )::nys_status
end

function nys_compute_grad_norm(optimizer, ids, grads, count, args, norm, err)
    return @call libnystep.nys_compute_grad_norm(
        optimizer::Ptr{nys_optimizer},
        ids::Ptr{UInt32},
        grads::Ptr{Ptr{Cvoid}},
        count::Int64,
        args::Ptr{nys_step_args},
        norm::Ptr{Float64},
        err::Ptr{nys_error},
    )::nys_status
end

function nys_write_copies(optimizer, weights, copies, count, stream, err)
    return @call libnystep.nys_write_copies(
        optimizer::Ptr{nys_optimizer},
        weights::Ptr{Ptr{Cvoid}},
        copies::Ptr{Ptr{Cvoid}},
        count::Int64,
        stream::Ptr{Cvoid},
        err::Ptr{nys_error},
    )::nys_status
end

function nys_poll_skip_count(optimizer, count, err)
    return @call libnystep.nys_poll_skip_count(
        optimizer::Ptr{nys_optimizer},
        count::Ptr{UInt64},
        err::Ptr{nys_error},
    )::nys_status
end

function nys_workspace_size(optimizer, bytes, err)
    return @call libnystep.nys_workspace_size(
        optimizer::Ptr{nys_optimizer},
        bytes::Ptr{UInt64},
        err::Ptr{nys_error},
    )::nys_status
end

function nys_outcome(optimizer, err)
    return @call libnystep.nys_outcome(
        optimizer::Ptr{nys_optimizer},
        err::Ptr{nys_error},
    )::nys_status
end

function nys_report(optimizer, summary, params, count, err)
    return @call libnystep.nys_report(
        optimizer::Ptr{nys_optimizer},
        summary::Ptr{nys_summary},
        params::Ptr{nys_param_report},
        count::Int64,
        err::Ptr{nys_error},
    )::nys_status
end

function nys_state_array(optimizer, id, index, info, err)
    return @call libnystep.nys_state_array(
        optimizer::Ptr{nys_optimizer},
        id::UInt32,
        index::UInt32,
        info::Ptr{nys_state_info},
        err::Ptr{nys_error},
    )::nys_status
end

function nys_describe(optimizer, buffer, capacity, needed, err)
    return @call libnystep.nys_describe(
        optimizer::Ptr{nys_optimizer},
        buffer::Ptr{UInt8},
        capacity::UInt64,
        needed::Ptr{UInt64},
        err::Ptr{nys_error},
    )::nys_status
end

function nys_options(optimizer, group, buffer, capacity, needed, err)
    return @call libnystep.nys_options(
        optimizer::Ptr{nys_optimizer},
        group::UInt32,
        buffer::Ptr{UInt8},
        capacity::UInt64,
        needed::Ptr{UInt64},
        err::Ptr{nys_error},
    )::nys_status
end

function nys_get_option(optimizer, group, name, index, option, err)
    return @call libnystep.nys_get_option(
        optimizer::Ptr{nys_optimizer},
        group::UInt32,
        name::Cstring,
        index::UInt32,
        option::Ptr{nys_option},
        err::Ptr{nys_error},
    )::nys_status
end

function nys_save(optimizer, path, err)
    return @call libnystep.nys_save(
        optimizer::Ptr{nys_optimizer},
        path::Cstring,
        err::Ptr{nys_error},
    )::nys_status
end

function nys_load(optimizer, path, err)
    return @call libnystep.nys_load(
        optimizer::Ptr{nys_optimizer},
        path::Cstring,
        err::Ptr{nys_error},
    )::nys_status
end

function nys_save_buffer(optimizer, buffer, capacity, needed, err)
    return @call libnystep.nys_save_buffer(
        optimizer::Ptr{nys_optimizer},
        buffer::Ptr{Cvoid},
        capacity::UInt64,
        needed::Ptr{UInt64},
        err::Ptr{nys_error},
    )::nys_status
end

function nys_load_buffer(optimizer, buffer, size, err)
    return @call libnystep.nys_load_buffer(
        optimizer::Ptr{nys_optimizer},
        buffer::Ptr{Cvoid},
        size::UInt64,
        err::Ptr{nys_error},
    )::nys_status
end

function nys_import_adam(optimizer, id, moments, err)
    return @call libnystep.nys_import_adam(
        optimizer::Ptr{nys_optimizer},
        id::UInt32,
        moments::Ptr{nys_adam_moments},
        err::Ptr{nys_error},
    )::nys_status
end

function nys_deal(optimizer, params, count, rank, ranks, owners, err)
    return @call libnystep.nys_deal(
        optimizer::Ptr{nys_optimizer},
        params::Ptr{nys_param},
        count::Int64,
        rank::Int32,
        ranks::Int32,
        owners::Ptr{Int32},
        err::Ptr{nys_error},
    )::nys_status
end

function nys_eigs(matrix, k, options, args, pairs, err)
    return @call libnystep.nys_eigs(
        matrix::Ptr{nys_matrix},
        k::Int64,
        options::Cstring,
        args::Ptr{nys_eigs_args},
        pairs::Ptr{nys_eigenpairs},
        err::Ptr{nys_error},
    )::nys_status
end

function nys_svds(matrix, k, options, args, triplets, err)
    return @call libnystep.nys_svds(
        matrix::Ptr{nys_matrix},
        k::Int64,
        options::Cstring,
        args::Ptr{nys_eigs_args},
        triplets::Ptr{nys_singular_triplets},
        err::Ptr{nys_error},
    )::nys_status
end

function nys_nystrom(matrix, rank, options, test, pairs, err)
    return @call libnystep.nys_nystrom(
        matrix::Ptr{nys_matrix},
        rank::Int64,
        options::Cstring,
        test::Ptr{nys_matrix},
        pairs::Ptr{nys_eigenpairs},
        err::Ptr{nys_error},
    )::nys_status
end

function nys_stream_create(n, k, options, stream, err)
    return @call libnystep.nys_stream_create(
        n::Int64,
        k::Int64,
        options::Cstring,
        stream::Ptr{Ptr{nys_stream}},
        err::Ptr{nys_error},
    )::nys_status
end

function nys_stream_destroy(stream)
    return @call libnystep.nys_stream_destroy(
        stream::Ptr{nys_stream},
    )::nys_status
end

function nys_stream_push_samples(stream, samples, err)
    return @call libnystep.nys_stream_push_samples(
        stream::Ptr{nys_stream},
        samples::Ptr{nys_matrix},
        err::Ptr{nys_error},
    )::nys_status
end

function nys_stream_push_tile(stream, tile, row, column, share, err)
    return @call libnystep.nys_stream_push_tile(
        stream::Ptr{nys_stream},
        tile::Ptr{nys_matrix},
        row::Int64,
        column::Int64,
        share::Float64,
        err::Ptr{nys_error},
    )::nys_status
end

function nys_stream_read(stream, pairs, err)
    return @call libnystep.nys_stream_read(
        stream::Ptr{nys_stream},
        pairs::Ptr{nys_eigenpairs},
        err::Ptr{nys_error},
    )::nys_status
end

function nys_stream_count(stream, count, err)
    return @call libnystep.nys_stream_count(
        stream::Ptr{nys_stream},
        count::Ptr{UInt64},
        err::Ptr{nys_error},
    )::nys_status
end

function nys_stream_save(stream, path, err)
    return @call libnystep.nys_stream_save(
        stream::Ptr{nys_stream},
        path::Cstring,
        err::Ptr{nys_error},
    )::nys_status
end

function nys_stream_load(stream, path, err)
    return @call libnystep.nys_stream_load(
        stream::Ptr{nys_stream},
        path::Cstring,
        err::Ptr{nys_error},
    )::nys_status
end

function nys_stream_save_buffer(stream, buffer, capacity, needed, err)
    return @call libnystep.nys_stream_save_buffer(
        stream::Ptr{nys_stream},
        buffer::Ptr{Cvoid},
        capacity::UInt64,
        needed::Ptr{UInt64},
        err::Ptr{nys_error},
    )::nys_status
end

function nys_stream_load_buffer(stream, buffer, size, err)
    return @call libnystep.nys_stream_load_buffer(
        stream::Ptr{nys_stream},
        buffer::Ptr{Cvoid},
        size::UInt64,
        err::Ptr{nys_error},
    )::nys_status
end

function nys_xla_cpu(call_frame)
    return @call libnystep.nys_xla_cpu(
        call_frame::Ptr{Cvoid},
    )::Ptr{Cvoid}
end

function nys_xla_cuda(call_frame)
    return @call libnystep.nys_xla_cuda(
        call_frame::Ptr{Cvoid},
    )::Ptr{Cvoid}
end

function nys_xla_layout(spec, buffer, capacity, needed, err)
    return @call libnystep.nys_xla_layout(
        spec::Cstring,
        buffer::Ptr{UInt8},
        capacity::UInt64,
        needed::Ptr{UInt64},
        err::Ptr{nys_error},
    )::nys_status
end
