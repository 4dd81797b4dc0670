# The operations that optimizers and streams share: closing, saving and loading.

"An object with a `handle`, a `lock` that guards it, and a method of `get_checkpoint_functions`."
abstract type HandleOwner end

"Frees an optimizer's or a stream's memory and stops its threads without waiting for garbage collection."
Base.close(owner::HandleOwner) = @lock owner.lock close(owner.handle)
Base.isopen(owner::HandleOwner) = isopen(owner.handle)

save_checkpoint(owner::HandleOwner) =
    @lock owner.lock read_bytes(get_checkpoint_functions(owner).save_buffer, owner.handle)

function load_checkpoint!(owner::HandleOwner, bytes::Vector{UInt8})
    @lock owner.lock call(get_checkpoint_functions(owner).load_buffer, owner.handle, bytes, length(bytes))
    return owner
end

"""
    NyStep.save(opt_or_stream, path_or_io)

Writes the state, the counts and the options as a safetensors checkpoint. An optimizer's weights are not part of it.
"""
save(owner::HandleOwner, path::AbstractString) =
    @lock owner.lock call(get_checkpoint_functions(owner).save, owner.handle, path)

function save(owner::HandleOwner, io::IO)
    write(io, save_checkpoint(owner))
    return nothing
end

"""
    NyStep.load!(opt_or_stream, path_or_io)

Restores a checkpoint, options included, into an optimizer with the same names and sizes or a stream with the same `n`
and `k`, and returns that object. An optimizer keeps the options that it was given explicitly. An `IO` is read to its
end. On failure nothing changes.
"""
function load!(owner::HandleOwner, path::AbstractString)
    @lock owner.lock call(get_checkpoint_functions(owner).load, owner.handle, path)
    return owner
end

load!(owner::HandleOwner, io::IO) = load_checkpoint!(owner, read(io))
