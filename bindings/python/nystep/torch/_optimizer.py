"""A `torch.optim.Optimizer` whose step is the library's."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from typing import Any, overload

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import ParamsT
from torch.utils.hooks import RemovableHandle

from nystep._handle import Report, resolve_variants
from nystep._options import VARIANTS, PerParam, normalize_options
from nystep._skips import SkipMonitor
from nystep.torch import _adam_import, _groups
from nystep.torch._binding import Binding, States
from nystep.torch._callers import is_called_by_scaling_trainer, is_read_by_distributed_checkpoint
from nystep.torch._distributed import ZeroContext, propagate_load_failure
from nystep.torch._flattening import check_not_flattened, has_matrix
from nystep.torch._module import create_module_groups, describe_group
from nystep.torch._ownership import is_state_exclusively_owned
from nystep.torch._patterns import split_groups
from nystep.torch._slot import StaleLayoutError, check_supported
from nystep.torch._state_dict import check_finite, match_groups
from nystep.torch._state_names import ELEMENTWISE_RULES, ElementwiseState, export_state
from nystep.torch._wrappers import run_on_wrapped


class Optimizer(torch.optim.Optimizer):
    """A drop-in for `torch.optim.AdamW` that runs any of nystep's rules, by default `clean`.

    `params` may be a `torch.nn.Module`. Its parameter names and layer types then determine each matrix's role.
    `module` supplies the same for groups that a trainer builds from unnamed parameters.

    `maximize` is as in AdamW. `fused` and `foreach` have no effect, and `amsgrad` and `differentiable` must be false.

    `options` are nystep's, such as `rule`, `rank` and `clip_norm`, and `batch_dims` and `row_dims`, which define
    a tensor's matrices. A group may override any of them except for `clip_norm`, `nonfinite` and `seed`. An option
    that is omitted, or None, takes its rule's default. `per_param` maps glob patterns to the options of the
    parameters whose names match them, which get groups of their own.

    With `step_in_backward`, each parameter is updated as soon as its gradient is complete, and the gradient is
    freed. `threads` defaults to `torch.get_num_threads()`.

    With `capturable`, `torch.cuda.graph` can capture any step after the first. Replays read the hyperparameters
    that are CUDA tensors, such as `lr`, and keep all other options as captured. Other steps are unaffected.
    """

    def __init__(
        self,
        params: ParamsT | torch.nn.Module,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool = False,
        *,
        per_param: PerParam | None = None,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        step_in_backward: bool = False,
        module: torch.nn.Module | None = None,
        **options: Any,
    ) -> None:
        for key, reason in _UNSUPPORTED_OPTIONS.items():
            if key in options:
                raise ValueError(f"{key} is not an option in PyTorch: {reason}")
        _groups.check_adamw_variants({"amsgrad": amsgrad, "differentiable": differentiable})
        explicit = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, **options}
        self._given = normalize_options(explicit)
        self._init_transient_state(ZeroContext.find_in_call_stack())
        self._module: torch.nn.Module | None = module
        # A ParameterList is also an iterable of unnamed parameters.
        if isinstance(params, torch.nn.Module) and not isinstance(params, torch.nn.ParameterList):
            params = create_module_groups(params)
        if per_param:
            params = split_groups(params, per_param, self._given, module)
        # A key that every group had would be missing from distributed checkpoints that were saved without it.
        super().__init__(params, _groups.resolve_options(self._given) | ({"maximize": True} if maximize else {}))
        _groups.check_variants(self._given, self.param_groups)
        self.step_in_backward = step_in_backward
        self.capturable = capturable

    def _init_transient_state(self, zero: ZeroContext | None) -> None:
        """Initializes the attributes that are not pickled or copied."""
        self._get_self = weakref.ref(self)
        self._module = None
        self._zero = zero
        self._matrix_group_indices: set[int] = set()
        """The groups that held a matrix when they were added."""
        self._skip_monitor = SkipMonitor()
        self._binding: Binding | None = None
        self._steps_in_backward = False
        self._hooks: list[RemovableHandle] = []
        weakref.finalize(self, _remove_hooks, self._hooks)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """If true, a GradScaler leaves the gradients scaled, and sets `grad_scale` and `found_inf` during the step."""
        is_capturing = self.capturable and self._binding is not None and self._binding.is_capturing()
        return self._steps_in_backward or is_capturing or not is_called_by_scaling_trainer()

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        """Each parameter's named arrays. They may be replaced or moved, so the next step checks them all again."""
        if self._binding:
            self._binding.expose_state()
        if is_read_by_distributed_checkpoint():
            return defaultdict(dict, {param: export_state(arrays) for param, arrays in self._state.items()})
        return self._state

    @state.setter
    @run_on_wrapped
    def state(self, state: defaultdict[Tensor, Any]) -> None:
        vars(self)["state"] = state
        self._binding = None

    @property
    def _state(self) -> defaultdict[Tensor, Any]:
        state: defaultdict[Tensor, Any] = vars(self._get_self())["state"]
        return state

    @run_on_wrapped
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group. Options that neither it nor the constructor gave take the defaults of its rule."""
        if isinstance(param_group, dict):
            shared = {key: group[key] for group in self.param_groups[:1] for key in _groups.GLOBAL_OPTIONS}
            completed = _groups.complete_group(param_group, self._given | shared)
            # ZeroRedundancyOptimizer copies the constructor's options into each group.
            overrides = {key: param_group.get(key) for key in VARIANTS if param_group.get(key) != self._given.get(key)}
            _groups.check_variants(overrides, [completed])
            # Callers keep the dict to change it later, so the optimizer must hold the same object.
            param_group.clear()
            param_group.update(completed)
            if self._module is not None:
                param_group.update(describe_group(param_group, self._module))
        super().add_param_group(param_group)
        try:
            _groups.check_shared_options([self.param_groups[0], param_group])
            # The step validates devices and layouts, because a model is often moved after its optimizer is created.
            first_index = sum(len(group["params"]) for group in self.param_groups[:-1])
            for param, name in _groups.map_names([param_group], first_index).items():
                if param.requires_grad:
                    check_supported(param, f"parameter {name!r}")
            self.step_in_backward = self._steps_in_backward
        except Exception:
            self.param_groups.pop()
            raise
        if has_matrix(param_group):
            self._matrix_group_indices.add(len(self.param_groups) - 1)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Updates every parameter that has a gradient, or none if some gradient is not finite."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_all()
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @run_on_wrapped
    def _step_all(self) -> None:
        grad_scale = getattr(self, "grad_scale", None)
        found_inf = getattr(self, "found_inf", None)
        if self._steps_in_backward and found_inf is not None:
            raise RuntimeError("step_in_backward cannot be used with a GradScaler, which needs all gradients")
        if not self._steps_in_backward or any(param.grad is not None for param in self._get_binding().slots_by_param):
            groups = self.param_groups
            self._run_with_binding(lambda binding: binding.step(groups, self._state, grad_scale, found_inf), True)
        if self._binding and not self._binding.is_state_exclusive:
            self._binding.is_state_exclusive = is_state_exclusively_owned(vars(self))

    def _step_one(self, param: Tensor) -> None:
        if param.grad is None:
            raise RuntimeError("step_in_backward found no gradient: another optimizer's hook has already freed it")
        self._check_local_gradient(param)
        is_new = self._binding is None or param not in self._binding.slots_by_param
        self._run_with_binding(lambda binding: binding.step_one(param, self.param_groups, self._state), is_new)
        param.grad = None

    def _run_with_binding(self, action: Callable[[Binding], None], check_members: bool) -> None:
        """Runs `action` on the binding, and again on a new one if the layout of a parameter has changed."""
        with torch.no_grad():
            try:
                binding = self._get_binding() if check_members or self._binding is None else self._binding
                binding.check_capture(self.capturable)
                action(binding)
            except StaleLayoutError:
                self._binding = None
                if self._get_binding().mark_sparse_tables(self._state):
                    self._binding = None
                action(self._get_binding())

    @run_on_wrapped
    def _get_binding(self) -> Binding:
        if self._binding is None or not self._binding.matches_groups(self.param_groups):
            check_not_flattened(self.param_groups, self._matrix_group_indices)
            # Free the old scratch memory first.
            self._binding = None
            self._binding = self._create_binding(self.param_groups, self._state)
        return self._binding

    def _create_binding(self, groups: list[_groups.Group], state: States) -> Binding:
        with torch.no_grad():
            return Binding(groups, state, self._get_process_options(), self._zero, self._skip_monitor)

    def _get_process_options(self) -> dict[str, Any]:
        explicit = {key: value for key, value in self._given.items() if key not in _groups.KEYS}
        return {"threads": torch.get_num_threads(), **explicit}

    @property
    def step_in_backward(self) -> bool:
        """Whether the backward pass updates the parameters. Turn it off for passes that only accumulate."""
        return self._steps_in_backward

    @step_in_backward.setter
    @run_on_wrapped
    def step_in_backward(self, is_enabled: bool) -> None:
        params = (
            [param for group in self.param_groups for param in group["params"] if param.requires_grad]
            if is_enabled
            else []
        )
        if is_enabled and (clip_norm := self.param_groups[0]["clip_norm"]):
            raise ValueError(f"step_in_backward does not support clip_norm={clip_norm}, which needs all gradients")
        for param in params:
            self._check_local_gradient(param)
        _remove_hooks(self._hooks)
        # A weak reference, so that an optimizer that is dropped stops stepping.
        step_one = weakref.WeakMethod(self._step_one)

        def hook(param: Tensor) -> None:
            if method := step_one():
                method(param)

        self._hooks.extend(param.register_post_accumulate_grad_hook(hook) for param in params)
        self._steps_in_backward = is_enabled

    def _check_local_gradient(self, param: Tensor) -> None:
        """DistributedDataParallel averages a gradient only after its hooks have run. FSDP2 does so before."""
        if dist.is_initialized() and dist.get_world_size() > 1 and not isinstance(param, DTensor):
            raise ValueError(
                f"step_in_backward would update parameter {_groups.map_names(self.param_groups)[param]!r} before its "
                "gradient is averaged over the processes; across processes it needs fully_shard"
            )

    @run_on_wrapped
    def state_dict(self) -> dict[str, Any]:
        """The groups and the state, whose arrays have the library's names."""

        def export_names(_: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
            saved["state"] = {key: export_state(arrays) for key, arrays in saved["state"].items()}

        with self.register_state_dict_post_hook(export_names, prepend=True):
            return super().state_dict()

    @run_on_wrapped
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the options and a copy of the state, in its own precision. A mismatch changes nothing.

        Parameters match by name if both sides have the same names, and otherwise by position. AdamW's state
        is converted to that of each parameter's rule.
        """
        loaded: States = {}

        def extract_state(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            # The base class would cast every array to its parameter's dtype.
            matched = match_groups(saved["param_groups"], self.param_groups)
            groups = self._validate_groups(matched)
            loaded.update(self._validate_state(groups, saved["state"], matched))
            return {"state": {}, "param_groups": groups}

        def restore_state(_: torch.optim.Optimizer) -> None:
            self.state.update(loaded)

        # The user's own hooks run before the first of these, and after the second.
        with (
            self.register_load_state_dict_pre_hook(extract_state),
            self.register_load_state_dict_post_hook(restore_state, True),
        ):
            super().load_state_dict(state_dict)

    def _validate_groups(self, saved: list[_groups.Group]) -> list[_groups.Group]:
        saved = [
            _adam_import.convert_group(new, old)
            if _adam_import.is_adam_group(new)
            else _groups.add_implied_options(new)
            for new, old in zip(saved, self.param_groups, strict=True)
        ]
        groups = [_groups.complete_group(new, old) for new, old in zip(saved, self.param_groups, strict=True)]
        _groups.check_shared_options(groups)
        return groups

    def _validate_state(
        self, saved_groups: list[_groups.Group], saved: dict[Any, Any], original_groups: list[_groups.Group]
    ) -> States:
        """`saved_groups` are the result of `_validate_groups` for `original_groups`."""
        keys = chain.from_iterable(group["params"] for group in saved_groups)
        params = chain.from_iterable(group["params"] for group in self.param_groups)
        state = {param: saved[key] for key, param in zip(keys, params, strict=True) if saved.get(key)}
        if not state:
            return {}
        # These are the groups that the base class builds from the saved ones.
        groups = [
            {"param_names": old.get("param_names", ())} | new | {"params": old["params"]}
            for new, old in zip(saved_groups, self.param_groups, strict=True)
        ]
        binding = self._create_binding(groups, state)
        with torch.no_grad(), propagate_load_failure(state):
            for param, arrays in state.items():
                slot = binding.slots_by_param[param]
                group, original = groups[slot.group], original_groups[slot.group]
                if _adam_import.is_adam_group(original):
                    options = self._get_process_options() | _groups.select_handle_options(group)
                    kind = binding.kinds.get(param, "")
                    arrays = _adam_import.convert_state(arrays, original["betas"], slot, options, kind)
                arrays = ElementwiseState(arrays) if group["rule"] in ELEMENTWISE_RULES else dict(arrays)
                arrays.update(slot.validate_state(arrays, reusable=self.state.get(param, {})))
                # After the conversion to the working precision, which can overflow.
                check_finite({array.name: arrays[array.name] for array in slot.arrays}, slot.name)
                state[param] = arrays
        return state

    @property
    def skip_reason(self) -> str | None:
        """The reason that the last step was skipped, or None. On a GPU this waits for the step."""
        return None if self._binding is None else self._binding.get_skip_reason()

    @property
    def state_bytes(self) -> int:
        """The size of this process's state once every trained parameter has had a gradient."""
        return self.report().state_bytes

    def report(self) -> Report:
        """The last gradient norm, the steps applied and skipped, and each parameter's rule, ranks and update."""
        return self._get_binding().get_report()

    def describe(self) -> str:
        """The report as a table."""
        return self._get_binding().describe()

    def __getstate__(self) -> dict[str, Any]:
        overrides = {"_given": self._given, "step_in_backward": self._steps_in_backward, "capturable": self.capturable}
        return super().__getstate__() | overrides

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The base class's `load_state_dict` also calls this, with only the groups and the state."""
        self._get_self = weakref.ref(self)
        super().__setstate__({key: value for key, value in state.items() if key != "step_in_backward"})
        self._binding = None
        if "step_in_backward" in state:
            for param, name in _groups.map_names(self.param_groups).items():
                check_finite(self._state.get(param, {}), name)
            # A pickle of release 0.1.0 lacks some options, and may select a variant that its rule does not implement.
            for group in self.param_groups:
                group.update(_groups.add_implied_options(group) | resolve_variants(group))
            self._init_transient_state(None)
            self.capturable = state.get("capturable", False)
            self.step_in_backward = state["step_in_backward"]


def unwrap(optimizer: object) -> Optimizer:
    """Returns the `Optimizer` inside a trainer's wrappers, such as `Trainer.optimizer`, or `optimizer` itself."""
    inner = optimizer
    while hasattr(inner, "optimizer"):
        inner = inner.optimizer
    if not isinstance(inner, Optimizer):
        raise TypeError(f"optimizer is or wraps a {type(inner).__qualname__}; expected a nystep.torch.Optimizer")
    return inner


_UNSUPPORTED_OPTIONS = {
    "device": "the parameters determine it",
    "state": "the optimizer owns it",
    "load_options": "load_state_dict restores every option",
    "lr_scale": "give the group its own lr",
}


def _remove_hooks(hooks: list[RemovableHandle]) -> None:
    while hooks:
        hooks.pop().remove()
