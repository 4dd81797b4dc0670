// Decides on the device whether a step is applied, how far it is clipped, and which matrices refresh.
// Each kernel is one block, and each thread takes whole parameters.

#include "block_context.cuh"

constexpr uint64_t NO_SKIP_REASON = ~0ull;

// The reduction `slot`, summed over a parameter's matrices.
inline double sum_reduction(const ParamDescriptor &parameter, int slot) {
    double sum = 0;
    for (int64_t index = 0; index < parameter.matrices; index++)
        sum += parameter.reductions[index * parameter.reduction_count + slot];
    return sum;
}

// The number of calls with a gradient, then the number of applied steps.
inline uint64_t *get_counts(const ParamEntry &entry) {
    return reinterpret_cast<uint64_t *>(entry.state[entry.parameter->counts]);
}

inline uint64_t increment_saturating(uint64_t count) { return count + (count != ~0ull); }

// As in decision.rs.
inline uint64_t compute_window_mask(uint64_t step_count, uint64_t index) {
    const uint64_t bit_count = step_count - get_min(step_count, 64 * index);
    return bit_count >= 64 ? ~0ull : (1ull << bit_count) - 1;
}

// Marks the last `consecutive_skip_count` steps as skipped, appends a step, and returns the number of skips in the
// window.
inline uint64_t record_step(SkipHistory &history, uint64_t consecutive_skip_count, bool is_skipped) {
    uint64_t carry = is_skipped;
    uint64_t skip_count = 0;
    for (uint64_t index = 0; index < SKIP_HISTORY_WORDS; index++) {
        const uint64_t word = history.words[index] | compute_window_mask(consecutive_skip_count, index);
        history.words[index] = (word << 1 | carry) & compute_window_mask(SKIP_WINDOW, index);
        carry = word >> 63;
        for (uint64_t bits = history.words[index]; bits; bits &= bits - 1) skip_count++;
    }
    return skip_count;
}

inline HashSums create_hash_sums(uint64_t hash) {
    const double sum = double(hash >> HASH_SHIFT);
    return {sum, sum * sum};
}

// As `RankSums::check_agreement`.
inline bool has_agreement(const RankSums &sums) {
    const auto is_uniform = [&](const HashSums &hash) {
        return sums.rank_count * hash.square_sum == hash.sum * hash.sum;
    };
    const double coverage = double(uint32_t(uint64_t(sums.coverage.actual)));
    return is_uniform(sums.shards) && is_uniform(sums.options) && coverage * sums.rank_count == sums.coverage.expected;
}

// The same for both zeros.
inline uint64_t get_bits(double number) {
    uint64_t bits;
    memcpy(&bits, &number, sizeof(bits));
    return number == 0 ? 0 : bits;
}

// Copies the group's hyperparameters to the status, mixes them into `hash`, and returns whether they are valid.
inline bool load_hyperparameters(const StepDescriptor &step, const ParamEntry &entry, uint64_t &hash) {
    constexpr Input COLUMNS[HYPERPARAMETER_COUNT] = {Input::Lr,  Input::Beta1,       Input::Beta2,
                                             Input::Eps, Input::WeightDecay, Input::Multiplier};
    const uint32_t row = entry.parameter->group;
    const GroupDescriptor &group = step.groups[row];
    const MatrixView table(step.hyperparameters, step.hyperparameter_dtype, HYPERPARAMETER_COUNT, 1);
    double *inputs = entry.parameter->status->inputs;
    bool is_valid = true;
#pragma unroll
    for (int column = 0; column < int(HYPERPARAMETER_COUNT); column++) {
        const double x = step.hyperparameters ? table.load<double>(row, column) : group.hyperparameters[column];
        is_valid &= step.ranges[column][0] <= x && x <= step.ranges[column][1];
        inputs[int(COLUMNS[column])] = x;
        if (entry.options_hash) hash = mix(hash, get_bits(x));
    }
    for (uint32_t index = 0; index < RULE_SCALAR_COUNT; index++)
        inputs[FIRST_RULE_SCALAR + index] = group.scalars[index];
    return is_valid && (entry.weights || inputs[int(Input::WeightDecay)] == 0);
}

inline bool is_due(RefreshSchedule refresh_schedule, uint64_t call, const GroupDescriptor &group) {
    if (refresh_schedule == RefreshSchedule::Periodic) return (call - 1) % group.refresh_every == 0;
    return call <= group.refresh_first || call % group.refresh_every == 0;
}

inline uint32_t make_condition_mask(bool first, bool refresh) {
    const auto bit = [](Condition condition, bool is_met) { return uint32_t(is_met) << int(condition); };
    return bit(Condition::Always, true) | bit(Condition::First, first) | bit(Condition::Later, !first) |
           bit(Condition::Refresh, refresh) | bit(Condition::LaterRefresh, refresh && !first);
}

// Whether the parameter's counts select a pass that the host does not launch.
inline bool needs_omitted_pass(const StepDescriptor &step, const ParamEntry &entry) {
    if (!entry.omitted_conditions) return false;
    const ParamDescriptor &parameter = *entry.parameter;
    const bool first = get_counts(entry)[1] == 0;
    const bool due = first || is_due(parameter.refresh_schedule, increment_saturating(get_counts(entry)[0]),
                                     step.groups[parameter.group]);
    return entry.omitted_conditions & make_condition_mask(first, step.refresh >= 0 ? step.refresh : due);
}

// Reduces this rank's squared norms and skip reasons to its `RankSums`.
KERNEL(reduce_norms, StepDescriptor, step, 1) {
    double replicated_squared_norm = 0, partitioned_squared_norm = 0;
    uint64_t skip_reason = NO_SKIP_REASON, nonfinite_state = NO_SKIP_REASON;
    uint64_t shards_hash = 0, options_hash = 0;
    for (uint64_t position = threadIdx.x; position < step.entry_count; position += THREADS) {
        const ParamEntry &entry = step.entries[position];
        const ParamDescriptor &parameter = *entry.parameter;
        ParamStatus &status = *parameter.status;
        if (entry.scan_block_count) status.nonfinite_array = status.scan_result, status.scan_result = 0;
        if (status.nonfinite_array)
            nonfinite_state = get_min(nonfinite_state, uint64_t(parameter.id) << 32 | (status.nonfinite_array - 1));
        uint64_t hash = entry.options_hash;
        const bool is_valid = load_hyperparameters(step, entry, hash);
        options_hash += hash;
        const double unscaled_squared_norm = sum_reduction(parameter, GRADIENT_SQUARED_NORM),
                     multiplier = status.inputs[int(Input::Multiplier)];
        const double squared_norm = unscaled_squared_norm * (multiplier * multiplier);
        const uint64_t fault = !is_valid                            ? INVALID_HYPERPARAMETERS
                               : !isfinite(unscaled_squared_norm)                  ? NOT_FINITE
                               : squared_norm > parameter.squared_norm_limit ? TOO_LARGE
                                                                 : 0;
        if (fault) skip_reason = get_min(skip_reason, uint64_t(parameter.id) << 2 | fault);
        if (needs_omitted_pass(step, entry)) skip_reason = get_min(skip_reason, COUNTS_CHANGED);
        (parameter.distribution == Distribution::Replicated ? replicated_squared_norm : partitioned_squared_norm) +=
            squared_norm / parameter.replica_count;
        if (parameter.distribution == Distribution::Shard)
            shards_hash += mix(mix(entry.shard_hash, get_counts(entry)[0]), get_counts(entry)[1]);
    }
    replicated_squared_norm = block_sum(replicated_squared_norm),
    partitioned_squared_norm = block_sum(partitioned_squared_norm);
    const auto add = [](uint64_t a, uint64_t b) { return a + b; };
    const auto minimum = [](uint64_t a, uint64_t b) { return get_min(a, b); };
    shards_hash = block_reduce(shards_hash, add), options_hash = block_reduce(options_hash, add);
    skip_reason = block_reduce(skip_reason, minimum), nonfinite_state = block_reduce(nonfinite_state, minimum);
    if (threadIdx.x != 0) return;
    StepDecision &decision = *step.decision;
    decision.replicated_squared_norm = replicated_squared_norm;
    decision.skip_reason = nonfinite_state != NO_SKIP_REASON ? STATE_NOT_FINITE
                           : skip_reason == NO_SKIP_REASON   ? 0
                                                             : skip_reason;
    decision.nonfinite_state = nonfinite_state;
    RankSums &sums = decision.sums;
    sums.squared_norm = partitioned_squared_norm;
    sums.skip_count = decision.skip_reason != 0;
    sums.nonfinite_state_count = nonfinite_state != NO_SKIP_REASON;
    sums.rank_count = 1;
    sums.shards = create_hash_sums(shards_hash);
    sums.options = create_hash_sums(step.options_hash + options_hash);
    sums.coverage = step.coverage;
}

inline uint64_t select_skip_reason(const StepDecision &decision) {
    if (!has_agreement(decision.sums)) return RANK_MISMATCH;
    if (decision.skip_reason != STATE_NOT_FINITE && decision.sums.nonfinite_state_count > 0) return REMOTE_STATE;
    return decision.skip_reason ? decision.skip_reason : decision.sums.skip_count > 0 ? REMOTE_GRADIENT : 0;
}

// The decision, once the processes have summed their sums.
KERNEL(decide_step, StepDescriptor, step, 1) {
    StepDecision &decision = *step.decision;
    const double norm = sqrt(decision.replicated_squared_norm + decision.sums.squared_norm);
    const double clip_norm = step.device_clip_norm ? *step.device_clip_norm : step.clip_norm;
    const double clip = clip_norm > 0 ? fmin(clip_norm / (norm + 1e-6), 1.0) : 1;
    const uint64_t skip_reason = select_skip_reason(decision);
    const bool ranks_agree = skip_reason != RANK_MISMATCH;

    uint64_t skip_count = 0, conditions = 0;
    for (uint64_t position = threadIdx.x; position < step.entry_count; position += THREADS) {
        const ParamEntry &entry = step.entries[position];
        const ParamDescriptor &parameter = *entry.parameter;
        ParamStatus &status = *parameter.status;
        status.seed = step.seed, status.calls = get_counts(entry)[0],
        status.step = increment_saturating(get_counts(entry)[1]);
        status.inputs[int(Input::Step)] = double(status.step);
        status.inputs[int(Input::Multiplier)] *= clip;
        status.is_skipped = skip_reason != 0;
        if (ranks_agree && !step.caller_history)
            skip_count = get_max(skip_count, record_step(status.skips, 0, skip_reason));

        const bool first = status.step == 1;
        const bool due = first || is_due(parameter.refresh_schedule, increment_saturating(status.calls),
                                         step.groups[parameter.group]);
        const Operand &refresh_trigger = parameter.refresh_trigger;
        for (int64_t index = 0; index < parameter.matrices; index++) {
            const auto is_zero = [&] {
                const uint8_t *address =
                    entry.state[refresh_trigger.slot] + index * refresh_trigger.matrix_stride + refresh_trigger.offset;
                return *reinterpret_cast<const double *>(address) < REFRESH_TRIGGER_THRESHOLD;
            };
            const bool refresh =
                step.refresh >= 0 ? step.refresh : due || (refresh_trigger.base == Base::State && is_zero());
            conditions |= parameter.conditions[index] = skip_reason ? SKIPPED : make_condition_mask(first, refresh);
        }
    }
    skip_count = block_reduce(skip_count, [](uint64_t a, uint64_t b) { return get_max(a, b); });
    conditions = block_reduce(conditions, [](uint64_t a, uint64_t b) { return a | b; });
    if (threadIdx.x != 0) return;
    decision.skip_reason = skip_reason, decision.conditions = conditions;
    HostFlags &flags = *step.flags;
    if (!step.is_awaited && skip_reason == STATE_NOT_FINITE) flags.nonfinite_state = decision.nonfinite_state + 1;
    if (!step.is_awaited && (skip_reason == REMOTE_STATE || !ranks_agree)) flags.remote_failure = skip_reason;
    if (!ranks_agree) return;
    if (step.caller_history) {
        skip_count = record_step(*step.caller_history, step.consecutive_skip_count ? *step.consecutive_skip_count : 0,
                                 skip_reason);
        if (skip_reason && skip_count >= SKIP_LIMIT) flags.caller_skip_count = skip_count;
    } else if (skip_reason && skip_count >= SKIP_LIMIT) {
        flags.skip_limit_reached = 1;
    }
    if (skip_reason == COUNTS_CHANGED) flags.counts_changed = 1;
    decision.norm = norm, decision.recent_skip_count = skip_count;
    if (step.step_record) *step.step_record = {float(norm), skip_reason & 3 ? uint32_t(skip_reason >> 2) + 1 : 0};
    if (skip_reason) flags.skip_count = ++decision.skipped;
    else decision.applied++;
}

// Increments the step counts, and stores the parameters' statistics.
KERNEL(commit_counters, StepDescriptor, step, 1) {
    if (step.decision->skip_reason == RANK_MISMATCH) return;
    if (threadIdx.x == 0 && step.decision->eigensolver_failed)
        step.flags->eigensolver_failed = 1, step.decision->eigensolver_failed = 0;
    for (uint64_t position = threadIdx.x; position < step.entry_count; position += THREADS) {
        const ParamEntry &entry = step.entries[position];
        const ParamDescriptor &parameter = *entry.parameter;
        ParamStatus &status = *parameter.status;
        get_counts(entry)[0] = increment_saturating(status.calls);
        if (step.decision->skip_reason) continue;
        get_counts(entry)[1] = status.step;
        status.update_squared_norm = sum_reduction(parameter, UPDATE_SQUARED_NORM);
        status.captured_fraction = sum_reduction(parameter, CAPTURED_FRACTION) / double(parameter.matrices);
        if (step.step_record)
            *reinterpret_cast<ParamRecord *>(entry.state[parameter.counts] + PARAM_RECORD_OFFSET) = {
                float(sqrt(status.update_squared_norm)), float(status.captured_fraction)};
    }
}
