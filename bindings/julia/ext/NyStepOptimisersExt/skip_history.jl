# A leaf's `nys_step_args.skip_history`. A `Leaf` is typed by its state, so a deserialized state of release 0.1.0 cannot
# gain a field, and `skips::Int` is too small. While the history holds a skip, it is therefore a suffix of `name`.

const SkipHistory = NTuple{Int(C.NYS_SKIP_HISTORY_WORDS),UInt64}

const HISTORY_MARKER = " [skip_history="

"The leaf's path and its history. A state without the suffix has no skips except for the consecutive ones at its end."
function split_skip_history(name::String, consecutive_skip_count::Int)
    marker = endswith(name, ']') ? findlast(HISTORY_MARKER, name) : nothing
    if marker === nothing
        compute_word(index) = ~(typemax(UInt64) << clamp(consecutive_skip_count - 64 * (index - 1), 0, 64))
        return name, ntuple(compute_word, Val(fieldcount(SkipHistory)))
    end
    words = split(chop(name[last(marker)+1:end]), ',')
    return name[1:prevind(name, first(marker))], SkipHistory(parse.(UInt64, words; base=16))
end

function join_skip_history(path::String, history::SkipHistory)
    all(iszero, history) && return path
    return string(path, HISTORY_MARKER, join(string.(history; base=16), ','), ']')
end
