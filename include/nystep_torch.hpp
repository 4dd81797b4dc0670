// nystep as a torch::optim::Optimizer, for libtorch. MIT licence.
//
//     nystep::TorchOptimizer opt(model->named_parameters(), {3e-3, "clip_norm=1 weight_decay=0.1"});
//     opt.zero_grad();
//     loss.backward();
//     opt.step();
//
// It includes no CUDA header: the stream comes through libtorch's own device interface.

#ifndef NYSTEP_TORCH_HPP
#define NYSTEP_TORCH_HPP

#include <ATen/DeviceAccelerator.h>
#include <c10/util/strides.h>
#include <torch/optim/optimizer.h>
#include <torch/ordered_dict.h>
#include <torch/serialize/archive.h>
#include <torch/types.h>
#include <torch/version.h>

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 11
#error "nystep_torch.hpp needs libtorch 2.11 or later, for c10::Stream::native_handle"
#endif

#include <algorithm>
#include <array>
#include <locale>
#include <sstream>
#include <unordered_map>

#include "nystep.hpp"

namespace nystep {

/// An optimizer's defaults, or the options of one group. Each step reads them again.
struct TorchOptions : torch::optim::OptimizerCloneableOptions<TorchOptions> {
    /// `lr` has no default value, since a group would use that value instead of its optimizer's learning rate.
    TorchOptions(double lr, std::string options = "") : lr_(lr), options_(std::move(options)) {}

    TORCH_ARG(double, lr);
    /// `name=value` pairs. A group's override the defaults'. If they change, omitted options keep their values.
    TORCH_ARG(std::string, options);
    /// As in `nys_param`, for each tensor of the group.
    TORCH_ARG(int32_t, batch_dims) = 0;
    TORCH_ARG(int32_t, row_dims) = 0;

  public:
    double get_lr() const override { return lr(); }
    void set_lr(const double value) override { lr(value); }
};

namespace detail {

/// A distinct type for the defaults, which identifies the copy that the base class assigns to a group.
struct TorchDefaults final : TorchOptions {
    explicit TorchDefaults(const TorchOptions &options) : TorchOptions(options) {}
    std::unique_ptr<OptimizerOptions> clone() const override { return std::make_unique<TorchDefaults>(*this); }
};

inline nys_dtype get_dtype(const torch::Tensor &tensor, const std::string &label) {
    if (tensor.layout() != torch::kStrided || tensor.is_nested())
        throw Error(NYS_UNSUPPORTED, label + ": sparse tensors, and others without strides, are not supported");
    switch (tensor.scalar_type()) {
        case torch::kFloat:
            return NYS_F32;
        case torch::kDouble:
            return NYS_F64;
        case torch::kHalf:
            return NYS_F16;
        case torch::kBFloat16:
            return NYS_BF16;
        default:
            throw Error(NYS_UNSUPPORTED, c10::str(label, ": ", tensor.scalar_type(), " tensors are not supported"));
    }
}

/// The handle's id for a libtorch group. The handle's group 0 holds the defaults and no parameter.
constexpr uint32_t get_group_id(size_t group) { return static_cast<uint32_t>(group + 1); }

/// A tensor and the metadata with which it was registered.
struct TorchParam {
    TorchParam(torch::Tensor weights, std::string param_name, size_t group_index, const TorchOptions &options)
        : tensor(std::move(weights)),
          name(std::move(param_name)),
          group(group_index),
          batch_dims(options.batch_dims()),
          row_dims(options.row_dims()) {
        const torch::Tensor &grad = tensor.grad();
        dtype = get_dtype(tensor, detail::format_label(name));
        grad_dtype = grad.defined() ? get_dtype(grad, "the gradient of " + detail::format_label(name)) : dtype;
        if (!tensor.is_cpu() && !tensor.is_cuda())
            throw Error(NYS_UNSUPPORTED,
                        c10::str(detail::format_label(name), " is on ", tensor.device(), ", not CPU or CUDA"));
        device = tensor.device();
        type = tensor.scalar_type();
        grad_type = grad.defined() ? grad.scalar_type() : type;
        shape = tensor.sizes().vec();
        strides = tensor.strides().vec();
        // Autograd gives a gradient these strides.
        grad_strides =
            tensor.is_non_overlapping_and_dense() ? strides : c10::IntArrayRef(c10::contiguous_strides(shape)).vec();
    }

    /// Whether the metadata still matches the tensor. `Module::to` can change it during the optimizer's lifetime.
    bool is_current(const TorchOptions &options) const {
        const torch::Tensor &grad = tensor.grad();
        return tensor.scalar_type() == type && tensor.device() == device && tensor.sizes().equals(shape) &&
               tensor.strides().equals(strides) && options.batch_dims() == batch_dims &&
               options.row_dims() == row_dims &&
               (!grad.defined() || (grad.scalar_type() == grad_type && grad.layout() == torch::kStrided));
    }

    /// The gradient with the registered strides. Only a manually assigned gradient can require a copy.
    torch::Tensor get_gradient() const {
        const torch::Tensor &grad = tensor.grad();
        if (grad.device() != device || !grad.sizes().equals(shape))
            throw Error(NYS_INVALID_ARGUMENT,
                        c10::str("the gradient of ", format_label(name), " is ", grad.sizes(), " on ", grad.device(),
                                 ", not ", tensor.sizes(), " on ", device));
        bool is_usable_in_place = !grad.is_neg() && !grad._is_zerotensor();
        for (size_t axis = 0; axis < shape.size(); axis++)
            is_usable_in_place &= shape[axis] == 1 || grad.strides()[axis] == grad_strides[axis];
        return is_usable_in_place ? grad
                                  : torch::empty_strided(shape, grad_strides, grad.options()).copy_(grad.detach());
    }

    Param to_param() const {
        return Param(name, shape)
            .strides(strides)
            .grad_strides(grad_strides)
            .dtype(dtype)
            .grad_dtype(grad_dtype)
            .batch_dims(batch_dims)
            .row_dims(row_dims)
            .group(get_group_id(group));
    }

    torch::Tensor tensor;
    std::string name;
    size_t group;
    int32_t batch_dims, row_dims;
    nys_dtype dtype, grad_dtype;
    torch::Device device = torch::kCPU;
    torch::ScalarType type, grad_type;
    std::vector<int64_t> shape, strides, grad_strides;
};

/// The current value of a group's floating-point option.
inline double get_float_option(const Optimizer &optimizer, uint32_t group, const char *name) {
    nys_option option = NYS_OPTION_INIT;
    call(nys_get_option, optimizer.get(), group, name, uint32_t{0}, &option);
    return option.number;
}

}  // namespace detail

/// It holds state only for tensors that require a gradient, and updates a tied weight once.
class TorchOptimizer : public torch::optim::Optimizer {
  public:
    using Named = torch::OrderedDict<std::string, torch::Tensor>;

    explicit TorchOptimizer(const Named &named, TorchOptions defaults = {1e-3})
        : TorchOptimizer({torch::optim::OptimizerParamGroup(named.values())}, std::move(defaults), named) {}

    explicit TorchOptimizer(std::vector<torch::Tensor> params, TorchOptions defaults = {1e-3})
        : TorchOptimizer({torch::optim::OptimizerParamGroup(std::move(params))}, std::move(defaults)) {}

    /// `names` are for messages, checkpoints and random numbers. A tensor without one is `group<g>.param<i>`.
    explicit TorchOptimizer(const std::vector<torch::optim::OptimizerParamGroup> &groups,
                            TorchOptions defaults = {1e-3}, const Named &names = Named())
        : torch::optim::Optimizer(std::vector<torch::optim::OptimizerParamGroup>(),
                                  std::make_unique<detail::TorchDefaults>(defaults)),
          initial_options_(defaults.options()) {
        for (const char *reserved_option : {"device", "state", "load_options"})
            if (initial_options_.find(reserved_option) != initial_options_.npos)
                throw Error(NYS_INVALID_OPTION,
                            c10::str("the libtorch optimizer sets the option ", reserved_option, " itself"));
        for (const auto &item : names) names_.try_emplace(item.value().unsafeGetTensorImpl(), item.value(), item.key());
        handle_ = create_handle(torch::kCPU);
        for (const auto &group : groups) append_group(group);
    }

    /// Hides the base class's method, which is not virtual and drops options of a type that libtorch does not know.
    void add_param_group(const torch::optim::OptimizerParamGroup &group) {
        sync_groups();
        append_group(group);
    }

    torch::Tensor step(LossClosure closure = nullptr) override {
        torch::Tensor loss;
        if (closure) {
            const at::AutoGradMode enabled(true);
            loss = closure();
        }
        sync_groups();
        // Keeps copied gradients alive until the step returns.
        std::vector<torch::Tensor> grads(params_.size());
        tensors_.assign(params_.size(), {});
        for (size_t id = 0; id < params_.size(); id++) {
            if (!params_[id].tensor.grad().defined()) continue;
            grads[id] = params_[id].get_gradient();
            const void *grad = grads[id].numel() ? grads[id].const_data_ptr() : detail::get_placeholder_address();
            tensors_[id] = {params_[id].tensor.mutable_data_ptr(), grad};
        }
        hyperparameter_rows_.assign(1, {0, 0, 0, 1, 0, 1});
        for (size_t index = 0; index < groups_.size(); index++) {
            const auto [lr_scale, beta1, beta2, eps, weight_decay] = groups_[index].hyperparameters;
            hyperparameter_rows_.push_back(
                {get_group_options(index).lr() * lr_scale, beta1, beta2, eps, weight_decay, grad_multiplier_});
        }
        StepArgs args(0);
        args.numbers = hyperparameter_rows_.data();
        args.numbers_count = static_cast<uint32_t>(hyperparameter_rows_.size());
        // Once it is freed, the caching allocator reuses it only for later work on the same stream.
        torch::Tensor workspace;
        if (device_.is_cuda()) {
            args.stream = at::accelerator::getCurrentStream(device_.index()).native_handle();
            args.workspace_bytes = handle_.workspace_size();
            workspace = torch::empty({static_cast<int64_t>(args.workspace_bytes)},
                                     torch::TensorOptions(device_).dtype(torch::kUInt8));
            args.workspace = workspace.mutable_data_ptr();
        }
        handle_.step(tensors_, args);
        has_state_ = true;
        // Autograd does not detect raw writes. Without this, a graph that saved the old weights would use the new ones.
        for (size_t id = 0; id < params_.size(); id++)
            if (grads[id].defined()) params_[id].tensor.unsafeGetTensorImpl()->bump_version();
        return loss;
    }

    void save(torch::serialize::OutputArchive &archive) const override {
        sync_groups();
        std::vector<std::string> names;
        std::vector<double> learning_rates;
        for (const auto &param : params_) names.push_back(param.name);
        for (size_t index = 0; index < groups_.size(); index++) learning_rates.push_back(get_group_options(index).lr());
        uint64_t size = 0;
        detail::call(nys_save_buffer, handle_.get(), nullptr, uint64_t{0}, &size);
        const torch::Tensor bytes = torch::empty({static_cast<int64_t>(size)}, torch::kUInt8);
        detail::call(nys_save_buffer, handle_.get(), bytes.mutable_data_ptr(), size, nullptr);
        archive.write("nystep_names", c10::IValue(names));
        archive.write("nystep_rates", c10::IValue(learning_rates));
        archive.write("nystep_tensors", c10::IValue(static_cast<int64_t>(collect_tensors_by_name().size())));
        archive.write("nystep_state", bytes, /*is_buffer=*/true);
    }

    /// Restores the state, the learning rates and the options. On failure the optimizer is unchanged.
    void load(torch::serialize::InputArchive &archive) override {
        sync_groups();
        c10::IValue names, learning_rates, tensor_count;
        torch::Tensor bytes;
        if (!archive.try_read("nystep_names", names) || !archive.try_read("nystep_rates", learning_rates) ||
            !archive.try_read("nystep_tensors", tensor_count) || !archive.try_read("nystep_state", bytes, true))
            throw Error(NYS_BAD_CHECKPOINT, "the archive was not saved from a nystep::TorchOptimizer");
        const auto tensors_by_name = collect_tensors_by_name();
        const std::vector<double> saved_learning_rates = learning_rates.toDoubleVector();
        if (saved_learning_rates.size() != groups_.size() || tensor_count.toInt() != std::ssize(tensors_by_name))
            throw Error(NYS_MISMATCH,
                        c10::str("the archive has ", tensor_count.toInt(), " tensors in ", saved_learning_rates.size(),
                                 " groups, but the optimizer has ", tensors_by_name.size(), " in ", groups_.size()));
        // Registers the tensors that had state when the archive was saved, even if they are frozen now.
        std::vector<detail::TorchParam> params;
        for (const std::string &name : names.to<std::vector<std::string>>()) {
            const auto found = tensors_by_name.find(name);
            if (found == tensors_by_name.end())
                throw Error(NYS_MISMATCH,
                            "the archive holds " + detail::format_label(name) + ", which the optimizer lacks");
            const auto &[tensor, group] = found->second;
            params.emplace_back(tensor, name, group, get_group_options(group));
        }
        bytes = bytes.cpu().contiguous();
        rebuild_handle(std::move(params), {static_cast<const char *>(bytes.const_data_ptr()), bytes.nbytes()});
        has_state_ = true;
        for (size_t index = 0; index < groups_.size(); index++) {
            cache_hyperparameters(index);
            groups_[index].option_string = handle_.options(detail::get_group_id(index));
            static_cast<TorchOptions &>(param_groups_[index].options())
                .lr(saved_learning_rates[index])
                .options(groups_[index].option_string);
        }
    }

    /// Sets a factor for the gradients of all later steps, which undoes loss scaling or accumulation.
    void set_grad_multiplier(double factor) { grad_multiplier_ = factor; }

    void set_clip_norm(double norm) {
        std::ostringstream text;
        text.imbue(std::locale::classic());
        text.precision(17);
        text << "clip_norm=" << norm;
        handle_.set(0, text.str());
        clip_norm_option_ = text.str();
    }

    /// For `skip_reason`, `report`, `describe` and `options`. Its group g + 1 is this optimizer's group g.
    const nystep::Optimizer &handle() const {
        sync_groups();
        return handle_;
    }

  private:
    struct Hyperparameters {
        double lr_scale, beta1, beta2, eps, weight_decay;
    };

    struct Group {
        /// The option string at the last synchronization.
        std::string option_string;
        Hyperparameters hyperparameters;
        std::vector<torch::Tensor> tensors;
    };

    static const TorchOptions &cast_options(const torch::optim::OptimizerOptions &options, size_t group) {
        if (const auto *derived = dynamic_cast<const TorchOptions *>(&options)) return *derived;
        throw Error(NYS_INVALID_OPTION,
                    c10::str("group ", group, " has options of another type; expected nystep::TorchOptions"));
    }

    const TorchOptions &get_group_options(size_t group) const {
        const auto &options = param_groups_[group].options();
        if (typeid(options) == typeid(TorchOptions)) return static_cast<const TorchOptions &>(options);
        if (typeid(options) != typeid(detail::TorchDefaults)) return cast_options(options, group);
        throw Error(NYS_INVALID_OPTION,
                    c10::str("group ", group, " was added through torch::optim::Optimizer, which drops a group's ",
                             "options: call set_options on it, or use TorchOptimizer::add_param_group"));
    }

    nystep::Optimizer create_handle(torch::Device device) const {
        // As in libtorch's own optimizers, a load replaces every option.
        return nystep::Optimizer(
            c10::str(initial_options_, " ", clip_norm_option_, " load_options=all device=", device));
    }

    /// Reads the group's hyperparameters from the handle, so that a step does not query them.
    void cache_hyperparameters(size_t group) const {
        const auto get_value = [&](const char *name) {
            return detail::get_float_option(handle_, detail::get_group_id(group), name);
        };
        groups_[group].hyperparameters = {get_value("lr_scale"), get_value("beta1"), get_value("beta2"),
                                          get_value("eps"), get_value("weight_decay")};
    }

    std::string get_tensor_name(size_t group, size_t index) const {
        const auto named = names_.find(param_groups_[group].params()[index].unsafeGetTensorImpl());
        return named != names_.end() ? named->second.second : c10::str("group", group, ".param", index);
    }

    /// Maps each name to its tensor and group index, including frozen tensors.
    std::unordered_map<std::string, std::pair<torch::Tensor, size_t>> collect_tensors_by_name() const {
        std::unordered_map<std::string, std::pair<torch::Tensor, size_t>> tensors_by_name;
        for (size_t group = 0; group < groups_.size(); group++)
            for (size_t index = 0; index < groups_[group].tensors.size(); index++)
                tensors_by_name.try_emplace(get_tensor_name(group, index), groups_[group].tensors[index], group);
        return tensors_by_name;
    }

    void append_group(const torch::optim::OptimizerParamGroup &group) {
        const size_t index = param_groups_.size();
        const TorchOptions options = group.has_options() ? cast_options(group.options(), index)
                                                         : TorchOptions(cast_options(defaults(), index)).options("");
        torch::optim::Optimizer::add_param_group(group);
        param_groups_.back().set_options(std::make_unique<TorchOptions>(options));
        try {
            // Validates every tensor before the handle changes, since nothing can be removed from a handle.
            for (size_t tensor_index = 0; tensor_index < group.params().size(); tensor_index++)
                create_param(index, tensor_index);
            sync_group(index);
        } catch (...) {
            param_groups_.pop_back();
            throw;
        }
        register_new_tensors(index);
    }

    /// Applies changes in the groups, their options and their tensors to the handle.
    void sync_groups() const {
        if (param_groups_.size() < groups_.size())
            throw Error(NYS_UNSUPPORTED, c10::str("a group cannot be removed: param_groups() has size ",
                                                  param_groups_.size(), "; expected at least ", groups_.size()));
        for (size_t index = 0; index < param_groups_.size(); index++) sync_group(index);

        const auto is_current = [&](const auto &param) { return param.is_current(get_group_options(param.group)); };
        if (!std::all_of(params_.begin(), params_.end(), is_current)) {
            std::vector<detail::TorchParam> params;
            for (const auto &param : params_)
                params.emplace_back(param.tensor, param.name, param.group, get_group_options(param.group));
            // A checkpoint transfers state across layouts and devices. Loading rejects another shape or precision.
            try {
                rebuild_handle(std::move(params), has_state_ ? handle_.save_buffer() : "");
            } catch (const Error &error) {
                throw Error(error.status(),
                            c10::str("a tensor changed, and its state cannot be migrated: ", error.what()));
            }
        }
        for (size_t group = 0; group < groups_.size(); group++) register_new_tensors(group);
    }

    void sync_group(size_t index) const {
        const std::string &text = get_group_options(index).options();
        if (index == groups_.size()) {
            handle_.add_group(text);
            groups_.push_back({text, {}, {}});
            cache_hyperparameters(index);
        } else if (text != groups_[index].option_string) {
            handle_.set(detail::get_group_id(index), text);
            groups_[index].option_string = text;
            cache_hyperparameters(index);
        }
        const auto &current = param_groups_[index].params();
        auto &tracked = groups_[index].tensors;
        const auto is_same_tensor = [](const torch::Tensor &a, const torch::Tensor &b) { return a.is_same(b); };
        if (current.size() < tracked.size() ||
            !std::equal(tracked.begin(), tracked.end(), current.begin(), is_same_tensor))
            throw Error(NYS_UNSUPPORTED, c10::str("a tensor of group ", index, " was removed or replaced"));
        tracked.insert(tracked.end(), current.begin() + std::ssize(tracked), current.end());
    }

    /// Returns `std::nullopt` if the tensor is already registered or cannot have a gradient yet.
    std::optional<detail::TorchParam> create_param(size_t group, size_t index) const {
        const torch::Tensor &tensor = param_groups_[group].params()[index];
        if (const auto id = ids_.find(tensor.unsafeGetTensorImpl()); id != ids_.end()) {
            const detail::TorchParam &param = params_[id->second];
            if (param.group == group) return std::nullopt;
            throw Error(NYS_OVERLAP,
                        c10::str(detail::format_label(param.name), " is in groups ", param.group, " and ", group));
        }
        if (!tensor.requires_grad() && !tensor.grad().defined()) return std::nullopt;
        detail::TorchParam param(tensor, get_tensor_name(group, index), group, get_group_options(group));
        if (!params_.empty()) check_device(param, params_[0]);
        return param;
    }

    /// Registers the group's unregistered tensors that now require state.
    void register_new_tensors(size_t group) const {
        for (size_t index = 0; index < groups_[group].tensors.size(); index++) {
            std::optional<detail::TorchParam> param = create_param(group, index);
            if (!param) continue;
            if (params_.empty()) {
                // The first tensor determines the device.
                rebuild_handle({*param}, "");
            } else {
                ids_.emplace(param->tensor.unsafeGetTensorImpl(), handle_.add_param(param->to_param()));
                params_.push_back(std::move(*param));
            }
        }
    }

    static void check_device(const detail::TorchParam &param, const detail::TorchParam &first) {
        if (param.device != first.device)
            throw Error(NYS_UNSUPPORTED, c10::str(detail::format_label(param.name), " is on ", param.device, " and ",
                                                  detail::format_label(first.name), " on ", first.device,
                                                  "; use one optimizer for each device"));
    }

    /// Replaces the handle by one with the same options, these parameters, and this checkpoint unless it is empty.
    void rebuild_handle(std::vector<detail::TorchParam> params, std::string_view checkpoint) const {
        const torch::Device device = params.empty() ? torch::kCPU : params[0].device;
        nystep::Optimizer handle = create_handle(device);
        for (uint32_t group = 1; group <= groups_.size(); group++) handle.add_group(handle_.options(group));
        decltype(ids_) ids;
        for (const auto &param : params) {
            check_device(param, params[0]);
            ids.emplace(param.tensor.unsafeGetTensorImpl(), handle.add_param(param.to_param()));
        }
        if (!checkpoint.empty()) handle.load_buffer(checkpoint.data(), checkpoint.size());
        handle_ = std::move(handle), params_ = std::move(params), ids_ = std::move(ids), device_ = device;
    }

    std::string initial_options_, clip_norm_option_;
    /// Each entry keeps its tensor alive, so that no other tensor can reuse the address that is its key.
    std::unordered_map<const void *, std::pair<torch::Tensor, std::string>> names_;
    double grad_multiplier_ = 1;
    bool has_state_ = false;
    std::vector<Tensors> tensors_;
    std::vector<std::array<double, NYS_NUMBERS_PER_GROUP>> hyperparameter_rows_;

    // These mirror `param_groups_`, and `save`, which is const, must bring them up to date.
    mutable nystep::Optimizer handle_;
    mutable torch::Device device_ = torch::kCPU;
    mutable std::vector<Group> groups_;
    mutable std::vector<detail::TorchParam> params_;
    mutable std::unordered_map<const void *, uint32_t> ids_;
};

}  // namespace nystep

#endif  // NYSTEP_TORCH_HPP
