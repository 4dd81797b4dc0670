// nystep for C++17: the C API of nystep.h, with ownership and exceptions. MIT licence.
//
//     nystep::Optimizer opt("clip_norm=1 weight_decay=0.1");
//     opt.add_param({"mlp.up", {3072, 768}});
//     opt.add_param({"mlp.bias", {3072}});
//     opt.step({{up, up_grad}, {bias, bias_grad}}, 3e-3);
//
// nystep.h documents each call. A call that fails throws nystep::Error.

#ifndef NYSTEP_HPP
#define NYSTEP_HPP

#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "nystep.h"

namespace nystep {

/// A failed call. `what()` is the C API's message.
class Error : public std::runtime_error {
  public:
    Error(nys_status status, const std::string &message) : std::runtime_error(message), status_(status) {}
    nys_status status() const noexcept { return status_; }

  private:
    nys_status status_;
};

/// The dtype of an element type, or 0 if it is neither float nor double. C++17 has no standard 16-bit float.
template <class T>
inline constexpr nys_dtype dtype_of = std::is_same_v<std::remove_cv_t<T>, float>    ? NYS_F32
                                      : std::is_same_v<std::remove_cv_t<T>, double> ? NYS_F64
                                                                                    : 0;

namespace detail {

template <class Function, class... Arguments>
void call(Function function, Arguments... arguments) {
    nys_error err;
    if (function(arguments..., &err) != NYS_OK) throw Error(err.status, err.message);
}

/// The C API's form of a path: UTF-8 on Windows, where `string()` would use the code page, and its bytes elsewhere.
inline std::string encode_path(const std::filesystem::path &path) {
#ifdef _WIN32
    const auto text = path.u8string();
    return {text.begin(), text.end()};
#else
    return path.native();
#endif
}

/// Rejects an embedded NUL, at which C would truncate `text` to a different name or path.
inline const char *to_c_string(const std::string &text, const char *argument_name) {
    if (text.find('\0') != text.npos)
        throw Error(NYS_INVALID_ARGUMENT, std::string(argument_name) + " contains a NUL byte");
    return text.c_str();
}

/// Calls `function` twice, first to query the size of its output and then to read it, and returns the output.
template <class Function, class... Arguments>
std::string read_bytes(Function function, Arguments... arguments) {
    uint64_t byte_count = 0;
    call(function, arguments..., nullptr, uint64_t{0}, &byte_count);
    std::string bytes(byte_count, '\0');
    call(function, arguments..., bytes.data(), byte_count, nullptr);
    return bytes;
}

/// Keeps the exception of a user's callback from unwinding through C, and nests it in the call's Error.
class CallbackGuard {
  public:
    /// Runs `body` and returns the C callback's status: 0, or 1 if `body` threw.
    template <class Body>
    int32_t run(Body body) noexcept {
        try {
            body();
            return 0;
        } catch (...) {
            exception_ = std::current_exception();
            return 1;
        }
    }

    template <class Function, class... Arguments>
    void call(Function function, Arguments... arguments) {
        try {
            detail::call(function, arguments...);
        } catch (const Error &error) {
            if (!exception_) throw;
            try {
                std::rethrow_exception(exception_);
            } catch (const std::exception &cause) {
                std::throw_with_nested(Error(error.status(), std::string(error.what()) + ": " + cause.what()));
            } catch (...) {
                std::throw_with_nested(error);
            }
        }
    }

    bool has_exception() const noexcept { return bool(exception_); }

  private:
    std::exception_ptr exception_;
};

/// Owns a C handle, and saves and loads its checkpoints.
template <class Opaque, auto Destroy, auto Save, auto Load, auto SaveBuffer, auto LoadBuffer>
class Handle {
  public:
    /// The raw handle, for calls to the C API.
    Opaque *get() const noexcept { return handle_.get(); }

    void save(const std::filesystem::path &path) const { call(Save, get(), to_c_string(encode_path(path), "path")); }
    void load(const std::filesystem::path &path) { call(Load, get(), to_c_string(encode_path(path), "path")); }
    std::string save_buffer() const { return read_bytes(SaveBuffer, get()); }
    void load_buffer(const void *data, size_t size) { call(LoadBuffer, get(), data, uint64_t{size}); }

  protected:
    template <class Create, class... Arguments>
    explicit Handle(Create *create, Arguments... arguments) {
        Opaque *created = nullptr;
        call(create, arguments..., &created);
        handle_.reset(created);
    }

  private:
    struct Deleter {
        void operator()(Opaque *handle) const noexcept { Destroy(handle); }
    };
    std::unique_ptr<Opaque, Deleter> handle_;
};

/// The element size in bytes. A DLPack dtype code stores the bit width in its second byte.
constexpr size_t get_element_size(nys_dtype dtype) { return (dtype >> 8 & 0xff) / 8; }

inline const char *get_dtype_name(nys_dtype dtype) {
    return dtype == NYS_F32 ? "f32" : dtype == NYS_F64 ? "f64" : dtype == NYS_F16 ? "f16" : "bf16";
}

/// A non-null address for an empty tensor, since a null gradient means that the parameter has no gradient.
inline void *get_placeholder_address() {
    static double placeholder;
    return &placeholder;
}

inline std::string format_label(const std::string &name) { return "parameter \"" + name + '"'; }

}  // namespace detail

/// Memory that is borrowed for one call: a pointer, or a container with `data()` and `size()`. The call checks
/// the element size and count where the type provides them. A `void *` provides neither.
template <class Void>
struct Borrowed {
    static constexpr size_t unknown = SIZE_MAX;

    Void *data = nullptr;
    size_t count = unknown;
    size_t element_size = 0;

    Borrowed(std::nullptr_t = nullptr) {}
    Borrowed(Void *pointer) : data(pointer) {}

    template <class T, class = std::enable_if_t<std::is_convertible_v<T *, Void *> && !std::is_void_v<T>>>
    Borrowed(T *pointer, size_t element_count = unknown)
        : data(pointer), count(element_count), element_size(sizeof(T)) {
        static_assert(dtype_of<T> != 0 || sizeof(T) == 2, "elements must be float, double or a 16-bit type");
    }

    template <class Container, class Pointer = decltype(std::declval<Container &>().data()),
              class = std::enable_if_t<std::is_convertible_v<Pointer, Void *>>>
    Borrowed(Container &&container) : Borrowed(container.data(), container.size()) {}

    /// An empty container is not null, though its address may be.
    bool is_null() const { return !data && count != 0; }
};

/// One parameter's memory in a step. A null gradient leaves the parameter unchanged.
struct Tensors {
    Borrowed<void> weights;
    Borrowed<const void> grad;
    /// For a parameter with a `copy_dtype`.
    Borrowed<void> copy = nullptr;
};

/// A parameter's description. Each setter sets the `nys_param` field of the same name.
class Param {
  public:
    Param(std::string name, std::vector<int64_t> shape) : name_(std::move(name)), shape_(std::move(shape)) {}

    Param &strides(std::vector<int64_t> strides) { return strides_ = std::move(strides), *this; }
    Param &grad_strides(std::vector<int64_t> strides) { return grad_strides_ = std::move(strides), *this; }
    Param &copy_strides(std::vector<int64_t> strides) { return copy_strides_ = std::move(strides), *this; }
    Param &batch_dims(int32_t count) { return fields_.batch_dims = count, *this; }
    Param &row_dims(int32_t count) { return fields_.row_dims = count, *this; }
    Param &group(uint32_t group) { return fields_.group = group, *this; }
    Param &dtype(nys_dtype dtype) { return fields_.dtype = dtype, *this; }
    Param &grad_dtype(nys_dtype dtype) { return fields_.grad_dtype = dtype, *this; }
    Param &copy_dtype(nys_dtype dtype) { return fields_.copy_dtype = dtype, *this; }
    Param &role(uint32_t role) { return fields_.role = role, *this; }
    Param &shard(int64_t global_rows, int64_t row_offset) {
        return fields_.global_rows = global_rows, fields_.row_offset = row_offset, *this;
    }
    Param &column_shard(int64_t global_columns, int64_t column_offset) {
        return fields_.global_columns = global_columns, fields_.column_offset = column_offset, *this;
    }
    Param &stack_shard(int64_t global_matrices, int64_t matrix_offset) {
        return fields_.global_matrices = global_matrices, fields_.matrix_offset = matrix_offset, *this;
    }
    Param &row_mesh_axes(uint32_t axes) { return fields_.row_mesh_axes = axes, *this; }
    Param &column_mesh_axes(uint32_t axes) { return fields_.column_mesh_axes = axes, *this; }
    Param &replica_count(int64_t count) { return fields_.replica_count = count, *this; }
    Param &row_shard_len(int64_t len) { return fields_.row_shard_len = len, *this; }
    Param &column_shard_len(int64_t len) { return fields_.column_shard_len = len, *this; }
    Param &row_state_range(int64_t start, int64_t end) { return row_state_range_ = {start, end}, *this; }
    Param &column_state_range(int64_t start, int64_t end) { return column_state_range_ = {start, end}, *this; }

  private:
    friend class Optimizer;
    using Strides = std::optional<std::vector<int64_t>>;

    /// The result points into this object.
    nys_param to_c() const {
        nys_param param = fields_;
        param.name = detail::to_c_string(name_, "the parameter name");
        param.shape = shape_.data();
        param.ndim = static_cast<int32_t>(shape_.size());
        param.strides = to_c(strides_, "strides");
        param.grad_strides = to_c(grad_strides_, "grad_strides");
        param.copy_strides = to_c(copy_strides_, "copy_strides");
        param.row_state_range = row_state_range_ ? row_state_range_->data() : nullptr;
        param.column_state_range = column_state_range_ ? column_state_range_->data() : nullptr;
        return param;
    }

    const int64_t *to_c(const Strides &strides, const char *argument_name) const {
        if (strides && strides->size() != shape_.size())
            throw Error(NYS_INVALID_ARGUMENT, detail::format_label(name_) + ": " + argument_name + " has length " +
                                                  std::to_string(strides->size()) + "; expected " +
                                                  std::to_string(shape_.size()) + ", the number of axes");
        return strides ? strides->data() : nullptr;
    }

    /// The number of elements that `strides` span, or `SIZE_MAX` if any element is stored before the first.
    size_t compute_extent(const Strides &strides) const {
        size_t element_count = 1, last_offset = 0;
        bool has_negative_stride = false;
        for (size_t axis = 0; axis < shape_.size(); axis++) {
            element_count *= static_cast<size_t>(shape_[axis]);
            if (!strides) continue;
            last_offset += static_cast<size_t>(shape_[axis] - 1) * static_cast<size_t>((*strides)[axis]);
            has_negative_stride |= shape_[axis] > 1 && (*strides)[axis] < 0;
        }
        return !strides || element_count == 0 ? element_count : has_negative_stride ? SIZE_MAX : last_offset + 1;
    }

    std::string name_;
    std::vector<int64_t> shape_;
    Strides strides_, grad_strides_, copy_strides_;
    std::optional<std::array<int64_t, 2>> row_state_range_, column_state_range_;
    nys_param fields_ = NYS_PARAM_INIT;
};

/// `nys_step_args`, which a learning rate converts to.
struct StepArgs : nys_step_args {
    StepArgs(double learning_rate) : nys_step_args(NYS_STEP_ARGS_INIT) { lr = learning_rate; }

    /// If set, it replaces `all_reduce`. It reports a failure by throwing.
    std::function<void(void *data, int64_t count, nys_dtype dtype, void *stream)> reduce;
    /// The same for `mesh_all_reduce`.
    std::function<void(void *data, int64_t count, nys_dtype dtype, uint32_t mesh_axes, void *stream)> mesh_reduce;
};

/// Statistics for the optimizer, and for each parameter by id.
struct Report : nys_summary {
    std::vector<nys_param_report> params;
};

/// Owns a `nys_optimizer`. A moved-from object has a null handle, and its calls throw.
/// Register parameters through this class and not through `get()`, since the class records their sizes.
class Optimizer
    : public detail::Handle<nys_optimizer, nys_destroy, nys_save, nys_load, nys_save_buffer, nys_load_buffer> {
  public:
    explicit Optimizer(const std::string &options = "") : Handle(nys_create, detail::to_c_string(options, "options")) {}

    uint32_t add_group(const std::string &options) {
        uint32_t group = 0;
        detail::call(nys_add_group, get(), detail::to_c_string(options, "options"), &group);
        return group;
    }

    void add_pattern(const std::string &pattern, const std::string &options) {
        detail::call(nys_add_pattern, get(), detail::to_c_string(pattern, "pattern"),
                     detail::to_c_string(options, "options"));
    }

    void set(uint32_t group, const std::string &options) {
        detail::call(nys_set, get(), group, detail::to_c_string(options, "options"));
    }

    uint32_t add_param(const Param &param) {
        const nys_param fields = param.to_c();
        uint32_t id = 0;
        detail::call(nys_add_param, get(), &fields, &id);
        record_param(param);
        return id;
    }

    /// Partitions unsharded parameters across processes, registers those of `rank`, and returns each one's owner.
    std::vector<int32_t> deal(const std::vector<Param> &params, int32_t rank, int32_t rank_count) {
        std::vector<nys_param> fields;
        for (const Param &param : params) fields.push_back(param.to_c());
        std::vector<int32_t> owners(params.size());
        detail::call(nys_deal, get(), fields.data(), static_cast<int64_t>(fields.size()), rank, rank_count,
                     owners.data());
        for (size_t index = 0; index < params.size(); index++)
            if (owners[index] == rank) record_param(params[index]);
        return owners;
    }

    /// Takes the tensors of every parameter, by id.
    void step(const std::vector<Tensors> &tensors, const StepArgs &args) { step_list(nullptr, tensors, args); }
    void step(std::initializer_list<Tensors> tensors, const StepArgs &args) { step_list(nullptr, tensors, args); }

    /// Takes the tensors of the parameters in `ids`, in that order.
    void step_some(const std::vector<uint32_t> &ids, const std::vector<Tensors> &tensors, const StepArgs &args) {
        if (ids.size() != tensors.size())
            throw Error(NYS_INVALID_ARGUMENT, "tensors has length " + std::to_string(tensors.size()) + "; expected " +
                                                  std::to_string(ids.size()) + ", the length of ids");
        step_list(&ids, tensors, args);
    }

    /// For buffers in which all parameters are stored contiguously, in id order.
    void step_flat(const Tensors &flat, const StepArgs &args) {
        split_flat_buffer(flat.weights, &ParamSpec::weights, weights_);
        split_flat_buffer(flat.grad, &ParamSpec::grad, grads_);
        split_flat_buffer(flat.copy, &ParamSpec::copy, copies_);
        call_step(nullptr, args);
    }

    /// Rounds the weights of every parameter to their copies, as after a resume. It ignores the gradients.
    void write_copies(const std::vector<Tensors> &tensors, void *stream = nullptr) {
        collect_pointers(nullptr, tensors);
        const auto count = static_cast<int64_t>(tensors.size());
        detail::call(nys_write_copies, get(), weights_.data(), copies_.data(), count, stream);
    }

    /// The size of the `StepArgs::workspace` that a step on a GPU needs. It does not wait for the device.
    uint64_t workspace_size() const {
        uint64_t byte_count = 0;
        detail::call(nys_workspace_size, get(), &byte_count);
        return byte_count;
    }

    /// Waits for the last step. If it was skipped, the reason names the parameter.
    std::optional<std::string> skip_reason() const {
        nys_error err;
        if (nys_outcome(get(), &err) == NYS_OK) return std::nullopt;
        if (err.status != NYS_SKIPPED) throw Error(err.status, err.message);
        return err.message;
    }

    Report report() const {
        const nys_param_report empty_report = NYS_PARAM_REPORT_INIT;
        nys_summary summary = NYS_SUMMARY_INIT;
        std::vector<nys_param_report> params(param_specs_.size(), empty_report);
        detail::call(nys_report, get(), &summary, params.data(), static_cast<int64_t>(params.size()));
        return {summary, std::move(params)};
    }

    nys_state_info state_array(uint32_t id, uint32_t index) const {
        nys_state_info info = NYS_STATE_INFO_INIT;
        detail::call(nys_state_array, get(), id, index, &info);
        return info;
    }

    std::string describe() const { return detail::read_bytes(nys_describe, get()).c_str(); }
    std::string options(uint32_t group = 0) const { return detail::read_bytes(nys_options, get(), group).c_str(); }

  private:
    /// The expected dtype and extent of one of a parameter's buffers. `dtype` is 0 if the parameter has no copy.
    struct BufferSpec {
        const char *buffer_name;
        nys_dtype dtype;
        size_t extent;
    };
    struct ParamSpec {
        std::string name;
        BufferSpec weights, grad, copy;
    };

    void record_param(const Param &param) {
        const nys_param &fields = param.fields_;
        const nys_dtype dtype = fields.dtype ? fields.dtype : NYS_F32;
        const size_t extent = param.compute_extent(param.strides_);
        param_specs_.push_back({param.name_.empty() ? "param" + std::to_string(param_specs_.size()) : param.name_,
                                {"weights", dtype, extent},
                                {"gradient", fields.grad_dtype ? fields.grad_dtype : dtype,
                                 param.grad_strides_ ? param.compute_extent(param.grad_strides_) : extent},
                                {"copy", fields.copy_dtype,
                                 param.copy_strides_ ? param.compute_extent(param.copy_strides_) : extent}});
    }

    /// Returns the address of `memory`, or throws if it does not match `spec`.
    template <class Void>
    static Void *get_checked_address(const Borrowed<Void> &memory, const BufferSpec &spec, const std::string &name) {
        if (memory.is_null() || spec.dtype == 0) return memory.data;
        const auto reject = [&](const std::string &cause) {
            throw Error(NYS_INVALID_ARGUMENT,
                        std::string("the ") + spec.buffer_name + " of " + detail::format_label(name) + cause);
        };
        if (memory.element_size != 0 && memory.element_size != detail::get_element_size(spec.dtype))
            reject(" must be " + std::string(detail::get_dtype_name(spec.dtype)) + ", not a type of " +
                   std::to_string(memory.element_size) + " bytes");
        if (memory.count != memory.unknown && spec.extent == SIZE_MAX)
            reject(" must be a pointer to the element at index 0, since a stride is negative");
        if (memory.count < spec.extent)
            reject(" must have " + std::to_string(spec.extent) + " elements, not " + std::to_string(memory.count));
        return memory.data ? memory.data : detail::get_placeholder_address();
    }

    /// Sets `pointers` to each parameter's slice of a flat buffer.
    template <class Void>
    void split_flat_buffer(Borrowed<Void> remaining, BufferSpec ParamSpec::*buffer,
                           std::vector<Void *> &pointers) const {
        using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
        pointers.assign(param_specs_.size(), nullptr);
        if (remaining.is_null()) return;
        for (size_t id = 0; id < param_specs_.size(); id++) {
            const BufferSpec &spec = param_specs_[id].*buffer;
            if (spec.dtype == 0) continue;
            if (spec.extent == SIZE_MAX)
                throw Error(NYS_UNSUPPORTED, detail::format_label(param_specs_[id].name) +
                                                 " has a negative stride, so it cannot be stored in a flat buffer");
            pointers[id] = get_checked_address(remaining, spec, param_specs_[id].name);
            remaining.data = static_cast<Byte *>(remaining.data) + spec.extent * detail::get_element_size(spec.dtype);
            if (remaining.count != remaining.unknown) remaining.count -= spec.extent;
        }
        // Excess elements suggest an unregistered parameter, after which every offset would be wrong.
        if (remaining.count != remaining.unknown && remaining.count != 0)
            throw Error(NYS_INVALID_ARGUMENT, "a flat buffer has " + std::to_string(remaining.count) +
                                                  " more elements than the registered parameters have");
    }

    template <class List>
    void step_list(const std::vector<uint32_t> *ids, const List &list, const StepArgs &args) {
        collect_pointers(ids, list);
        call_step(ids, args);
    }

    template <class List>
    void collect_pointers(const std::vector<uint32_t> *ids, const List &list) {
        weights_.assign(list.size(), nullptr);
        grads_.assign(list.size(), nullptr);
        copies_.assign(list.size(), nullptr);
        // The C API rejects an invalid count or id with its own message.
        for (size_t index = 0; index < list.size() && (ids || list.size() == param_specs_.size()); index++) {
            const size_t id = ids ? (*ids)[index] : index;
            if (id >= param_specs_.size()) continue;
            const Tensors &tensors = std::data(list)[index];
            const ParamSpec &param_spec = param_specs_[id];
            weights_[index] = get_checked_address(tensors.weights, param_spec.weights, param_spec.name);
            grads_[index] = get_checked_address(tensors.grad, param_spec.grad, param_spec.name);
            copies_[index] = get_checked_address(tensors.copy, param_spec.copy, param_spec.name);
        }
    }

    void call_step(const std::vector<uint32_t> *ids, const StepArgs &args) {
        struct Context {
            const StepArgs &args;
            detail::CallbackGuard guard;
        } context{args, {}};
        nys_step_args fields = args;
        if (!fields.copies) fields.copies = copies_.data();
        if (args.reduce) {
            fields.all_reduce_context = &context;
            fields.all_reduce = [](void *opaque, void *data, int64_t count, nys_dtype dtype, void *stream) {
                auto &state = *static_cast<Context *>(opaque);
                return state.guard.run([&] { state.args.reduce(data, count, dtype, stream); });
            };
        }
        if (args.mesh_reduce) {
            fields.all_reduce_context = &context;
            fields.mesh_all_reduce = [](void *opaque, void *data, int64_t count, nys_dtype dtype, uint32_t mesh_axes,
                                        void *stream) {
                auto &state = *static_cast<Context *>(opaque);
                return state.guard.run([&] { state.args.mesh_reduce(data, count, dtype, mesh_axes, stream); });
            };
        }
        const auto count = static_cast<int64_t>(weights_.size());
        if (ids)
            context.guard.call(nys_step_some, get(), ids->data(), weights_.data(), grads_.data(), count, &fields);
        else
            context.guard.call(nys_step, get(), weights_.data(), grads_.data(), count, &fields);
    }

    std::vector<ParamSpec> param_specs_;
    /// The pointer arrays of the current step. They are reused so that later steps do not allocate.
    std::vector<void *> weights_, copies_;
    std::vector<const void *> grads_;
};

}  // namespace nystep

#endif  // NYSTEP_HPP
