"""A handle for the parameters' current memory layouts, with the address tables of its steps.

The optimizer's groups and state hold all persistent data, so a binding can be dropped and recreated at any time.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from nystep._errors import Error, call, create_error
from nystep._handle import Handle, Report
from nystep._library import create_struct, ffi, lib
from nystep._skips import SkipMonitor
from nystep.torch import _groups
from nystep.torch._all_reduce import AllReduce, ProcessGroups
from nystep.torch._arena import Arena
from nystep.torch._cuda import create_device_table, select_cuda_device
from nystep.torch._distributed import DistributedSlot, ZeroContext, infer_batch_dims
from nystep.torch._groups import Group
from nystep.torch._slot import Slot, StaleLayoutError, State, is_aligned
from nystep.torch._sparse import GatheredRows, SparseTable
from nystep.torch._state_dict import check_finite
from nystep.torch._state_names import ELEMENTWISE_RULES, ElementwiseState
from nystep.torch._state_tracker import StateTracker
from nystep.torch._unaligned import substitute_aligned_copies

States = dict[Tensor, State]
FastPathKey = tuple[int, torch.dtype, torch.Size, bool]
"""The address, dtype and shape of contiguous weights, and whether they are on the CPU."""

_EMPTY_GRADIENT_ADDRESS = 64
"""The address passed for an empty gradient. PyTorch's is null, which would mean that there is no gradient."""
_UNKNOWN_SKIP_REASON = (
    "the step was skipped: a gradient was not finite, a hyperparameter was out of range, or the state was modified"
)
_get_handle_options = itemgetter(*_groups.HANDLE_OPTIONS)
_get_axis_options = itemgetter(*_groups.AXES)


def _get_membership_key(groups: Sequence[Group]) -> object:
    return [(_get_axis_options(group), *map(id, group["params"])) for group in groups]


class Binding:
    def __init__(
        self,
        groups: Sequence[Group],
        state: States,
        process_options: dict[str, Any],
        zero: ZeroContext | None,
        skip_monitor: SkipMonitor,
    ) -> None:
        self._skip_monitor = skip_monitor
        self._has_seen_scaler = False
        _groups.check_shared_options(groups)
        self._membership_key = _get_membership_key(groups)
        names = _groups.map_names(groups) | (zero.names if zero else {})
        random_keys = names if zero else _groups.map_names(groups, key=_groups.RANDOM_KEYS)
        self.kinds = _groups.map_kinds(groups)
        self.slots: list[Slot] = []
        self._frozen_params: list[Tensor] = []
        """Parameters that are not registered until they have a gradient. They may have any dtype and device."""
        for index, group in enumerate(groups):
            for param in group["params"]:
                is_trainable = param.requires_grad and not torch.nn.parameter.is_lazy(param)
                if is_trainable or param.grad is not None or state.get(param):
                    self.slots.append(self._create_slot(param, names[param], random_keys[param], index, group))
                else:
                    self._frozen_params.append(param)
        self.slots_by_param = {slot.param: slot for slot in self.slots}
        self.device = self._select_device(zero)
        self._cuda = select_cuda_device(self.device)
        self._is_capturing = False
        """Whether a CUDA graph is capturing the current step."""
        if self._cuda:
            self._cuda.reject_capture("registers its parameters")
            self._cuda.reserve_driver_memory()
        self._groups = groups
        sparse_slots = [slot for slot in self.slots if self.kinds.get(slot.param) == _groups.SPARSE and slot.shape]
        self._create_handle(groups, process_options, sparse_slots)
        self._user_names = {random_keys[slot.param]: slot.name for slot in self.slots}
        """Maps each handle name, which keys a parameter's random numbers, to the user's name, in id order."""
        shards = [slot for slot in self.slots if isinstance(slot, DistributedSlot) and slot.mesh_axes]
        shard_fields: dict[Slot, dict[str, Any]] = {}
        self.all_reduce = None
        if shards or zero:
            submeshes = {(slot.mesh, slot.mesh_axes): slot.label for slot in shards}
            process_groups = ProcessGroups(submeshes, zero.process_group if zero else None)
            shard_fields = {slot: slot.get_shard_fields(process_groups) for slot in shards}
            self.all_reduce = AllReduce(process_groups, self.device)
        self._register_params(sparse_slots, shard_fields, is_exclusive=zero is not None)
        self._gathered: list[GatheredRows] = []
        """The active rows of the current step's sparse gradients."""
        self._unaligned: dict[Slot, Tensor] = {}
        """The unaligned weights of the current step."""
        self._tracker = StateTracker()
        self.is_state_exclusive = False
        """Set by the optimizer while no other object references the state."""
        self._fast_path_keys: list[FastPathKey | None] = [None] * len(self.slots)
        """Indexed by id. Set if the state was validated, and is exclusively owned or tracked by `detect_change`."""

    def _create_slot(self, param: Tensor, name: str, handle_name: str, group_index: int, group: Group) -> Slot:
        if not isinstance(param, DTensor):
            return Slot(param, name, group_index, *_get_axis_options(group))
        batch_dims = infer_batch_dims(param, handle_name, group, self.kinds.get(param, ""))
        return DistributedSlot(param, name, group_index, batch_dims, group["row_dims"], group["rule"])

    def expose_state(self) -> None:
        # A write through `.data` does not change a tensor's version.
        self._tracker.is_unchanged = False
        if self.is_state_exclusive:
            self.is_state_exclusive = False
            self._fast_path_keys = [None] * len(self.slots)

    def _select_device(self, zero: ZeroContext | None) -> torch.device:
        if not self.slots:
            return next(iter(zero.names)).device if zero else torch.device("cpu")
        first = self.slots[0]
        for slot in self.slots:
            if slot.device != first.device:
                raise ValueError(
                    f"{slot.label} is on device {slot.device}, but {first.label} is on {first.device}: "
                    "use a separate optimizer for each device"
                )
        return first.device

    def _create_handle(
        self, groups: Sequence[Group], process_options: dict[str, Any], sparse_slots: list[Slot]
    ) -> None:
        self._applied_options = [_get_handle_options(group) for group in groups]
        device = self._cuda.name if self._cuda else "cpu"
        self.handle = Handle({**process_options, "device": device, "state": "host", **self._select_options(groups, 0)})
        for index in range(1, len(groups)):
            self.handle.add_group(self._select_options(groups, index))
        self._adamw_groups = {
            index: self.handle.add_group({"rule": "adamw"})
            for index in sorted({slot.group for slot in sparse_slots})
            if groups[index]["rule"] not in ELEMENTWISE_RULES
        }
        """For a group with a matrix rule, the handle's group for its sparse tables, with the same hyperparameters."""
        row_count = len(groups) + len(self._adamw_groups)
        self._hyperparameters = ffi.new(f"double[][{lib.NYS_NUMBERS_PER_GROUP}]", row_count)
        self._sync_groups(groups, range(len(groups)))

    @staticmethod
    def _select_options(groups: Sequence[Group], index: int) -> dict[str, Any]:
        return {key: groups[index][key] for key in (_groups.PER_GROUP_OPTIONS if index else _groups.HANDLE_OPTIONS)}

    def _register_params(
        self, sparse_slots: list[Slot], shard_fields: dict[Slot, dict[str, Any]], is_exclusive: bool
    ) -> None:
        sparse_groups = {slot: self._adamw_groups.get(slot.group, slot.group) for slot in sparse_slots}
        for slot, name in zip(self.slots, self._user_names, strict=True):
            fields = slot.get_param_fields(self.kinds.get(slot.param, "")) | shard_fields.get(slot, {})
            fields["group"] = sparse_groups.get(slot, slot.group)
            self.handle.add_param(name, **fields, is_exclusive=is_exclusive)
        count = 0
        report = self.handle.get_report()
        for slot, param_report in zip(self.slots, report.params.values(), strict=True):
            slot.rule = param_report.rule
        arena = Arena(self.device, report.state_bytes)
        for index, (slot, arrays) in enumerate(zip(self.slots, self.handle.list_state_arrays(), strict=True)):
            slot.assign_state(index, count, arrays, arena)
            count += len(arrays)
        self._sparse_tables: dict[Slot, SparseTable] = {}
        for slot, group in sparse_groups.items():
            table = self._sparse_tables[slot] = SparseTable(slot, self.handle, group, count, is_exclusive)
            self._user_names |= dict.fromkeys(table.handle_names, slot.name)
            count += table.array_count
        self.handle.names[: len(self.slots)] = [slot.name for slot in self.slots]
        self._weights = ffi.new("uintptr_t[]", len(self.handle.names))
        self._state = ffi.new("uintptr_t[]", count)

    def _translate_names(self, message: str) -> str:
        """Replaces the quoted parameter names in the library's `message` with the user's names."""
        return re.sub('"([^"]*)"', lambda quoted: f'"{self._user_names.get(quoted[1], quoted[1])}"', message)

    def get_skip_reason(self) -> str | None:
        reason = self.handle.get_skip_reason()
        return reason and self._translate_names(reason)

    def get_report(self) -> Report:
        """The handle's report, in which each sparse table replaces the parameters that step its active rows."""
        report = self.handle.get_report()
        if not self._sparse_tables:
            return report
        reports = list(report.params.values())
        params = {slot.name: reports[slot.id] for slot in self.slots}
        for slot, table in self._sparse_tables.items():
            update_rms = table.rescale_update_rms(reports[table.last_id].update_rms)
            params[slot.name] = replace(params[slot.name], update_rms=update_rms, group=slot.group)
        return replace(report, params=params, state_bytes=sum(param.state_bytes for param in params.values()))

    def describe(self) -> str:
        table = self.handle.describe()
        if all(key == name for key, name in self._user_names.items()):
            return table
        # The first column has the names.
        lines = table.splitlines(keepends=True)
        if self._sparse_tables:
            del lines[1 + len(self.slots) : 1 + len(self.handle.names)]
            report = self.get_report()
            lines[-2] = re.sub(r"\d+", str(report.state_bytes), lines[-2], count=1)
            for slot in self._sparse_tables:
                for title, value in [
                    ("group", slot.group),
                    ("update rms", f"{report.params[slot.name].update_rms:.3f}"),
                ]:
                    start, line = lines[0].index(title), lines[1 + slot.id]
                    lines[1 + slot.id] = line[:start] + str(value).ljust(len(title)) + line[start + len(title) :]
        names = ["parameter", *(slot.name for slot in self.slots)]
        old_width = lines[0].index("shape")
        width = max(map(len, names)) + 2
        lines[: len(names)] = [name.ljust(width) + line[old_width:] for name, line in zip(names, lines, strict=False)]
        return "".join(lines)

    def matches_groups(self, groups: Sequence[Group]) -> bool:
        """Whether this binding has the same parameters as `groups`. The step detects a change of layout."""
        self._groups = groups
        has_same_params = _get_membership_key(groups) == self._membership_key
        return has_same_params and all(param.grad is None for param in self._frozen_params)

    def _sync_groups(self, groups: Sequence[Group], indices: Iterable[int]) -> list[tuple[int, int, Tensor]]:
        """Applies the options of the groups at `indices`. Returns (row, column, tensor) for tensor hyperparameters."""
        tensors = []
        for index in indices:
            options = _get_handle_options(groups[index])
            if options != self._applied_options[index]:
                _groups.check_shared_options(groups)
                self.handle.set_options(index, self._select_options(groups, index))
                self._applied_options[index] = options
            row = _groups.get_hyperparameters(groups[index])
            row_indices = (index, self._adamw_groups[index]) if index in self._adamw_groups else (index,)
            for column, value in enumerate(row):
                if type(value) is float or not isinstance(value, Tensor):
                    continue
                if value.is_cpu and self.device.type == "cuda":
                    if self._is_capturing:
                        raise RuntimeError(
                            f"group {index} has a CPU tensor for lr, betas, eps or weight_decay, which the replays of "
                            f"a CUDA graph would not read: move it to {self.device}"
                        )
                    # Copying it to the device would wait for the stream.
                    row[column] = float(value)
                else:
                    tensors += [(row_index, column, value) for row_index in row_indices]
                    # In range for every column, since the rows of other groups are checked too.
                    row[column] = 0.5
            for row_index in row_indices:
                self._hyperparameters[row_index] = row
        return tensors

    def _collect_gradients(
        self, params: Iterable[Tensor], fast_path_keys: Iterable[FastPathKey | None], state: States
    ) -> tuple[list[int], list[Tensor], list[Tensor]]:
        """Returns the gradients' addresses, those gradients, and their parameters."""
        addresses = []
        retained = []
        updated = []
        self._unaligned = {}
        self._gathered = []
        maximized_groups = {index for index, group in enumerate(self._groups) if group.get("maximize")}
        for param, key in zip(params, fast_path_keys, strict=True):
            grad = param.grad
            if grad is None:
                addresses.append(0)
                continue
            if maximized_groups and self.slots_by_param[param].group in maximized_groups:
                grad = grad.neg()
            # This runs for every tensor on every step. A change of the weights' dtype or shape shows in the gradient.
            try:
                address = (
                    key is not None
                    and param.data_ptr() == key[0]
                    and param.is_contiguous()
                    and grad.dtype is key[1]
                    and grad.shape == key[2]
                    and grad.is_contiguous()
                    and grad.is_cpu is key[3]
                    and grad.data_ptr()
                )
            except RuntimeError:
                address = 0
            if not address:
                slot = self.slots_by_param[param]
                if slot.is_row_sparse(grad):
                    grad = self._prepare_sparse_gradient(slot, grad, state)
                if slot.is_row_sparse(grad):
                    grad = self._gather_rows(slot, grad, state)
                else:
                    grad = self._validate_if_changed(slot, grad, state)
                    address = grad.data_ptr() or _EMPTY_GRADIENT_ADDRESS
            addresses.append(address)
            retained.append(grad)
            updated.append(param)
        return addresses, retained, updated

    def _prepare_sparse_gradient(self, slot: Slot, grad: Tensor, state: States) -> Tensor:
        """Returns `grad` for a sparse table, and a dense copy for a parameter that has a matrix rule's state."""
        if slot in self._sparse_tables:
            return grad
        if self._can_become_sparse_table(slot, state):
            raise StaleLayoutError
        return grad.to_dense()

    def _can_become_sparse_table(self, slot: Slot, state: States) -> bool:
        return slot not in self._sparse_tables and (slot.rule in ELEMENTWISE_RULES or not state.get(slot.param))

    def mark_sparse_tables(self, state: States) -> bool:
        """Records in the groups which parameters have their first sparse gradient. Returns whether there is one."""
        slots = [
            slot
            for slot in self.slots
            if slot.param.grad is not None
            and slot.is_row_sparse(slot.param.grad)
            and self._can_become_sparse_table(slot, state)
        ]
        for slot in slots:
            _groups.set_kind(self._groups[slot.group], slot.param, _groups.SPARSE)
        return bool(slots)

    def _gather_rows(self, slot: Slot, grad: Tensor, state: States) -> Tensor:
        """Validates a sparse table, and records its active rows for this step. Returns their gradient."""
        self._fast_path_keys[slot.id] = None
        self._validate_tensors(slot, grad, state)
        self._unaligned.pop(slot, None)
        self._track_state(slot, state)
        rows = self._sparse_tables[slot].gather_rows(grad, state[slot.param])
        self._weights[rows.id] = rows.weights.data_ptr()
        for index, array in enumerate(rows.state, rows.first_array_index):
            self._state[index] = array.data_ptr()
        self._gathered.append(rows)
        return rows.grad

    def _scan_sparse_tables(self, state: States) -> None:
        """The library scans only the rows that it is given."""
        if self._gathered and not self._tracker.is_unchanged:
            try:
                for slot in self._sparse_tables:
                    check_finite(state.get(slot.param, {}), slot.name)
            except ValueError as cause:
                raise create_error(lib.NYS_NONFINITE, str(cause)) from None

    def _track_state(self, slot: Slot, state: States) -> None:
        addresses = ffi.unpack(self._state + slot.first_array_index, len(slot.arrays))
        self._tracker.track_arrays(slot.id, slot.list_versioned_tensors(state[slot.param]), addresses)

    def _validate_if_changed(self, slot: Slot, grad: Tensor, state: States) -> Tensor:
        """Validates a parameter's tensors, unless their layout key is unchanged. Returns the gradient to read."""
        param = slot.param
        grad = slot.get_local(grad)
        try:
            layout_key = slot.get_layout_key(param, grad, slot.get_state_tensors(state[param]))
            is_unchanged = layout_key == slot.layout_key and grad.data_ptr()
        except (AttributeError, KeyError, RuntimeError, TypeError):
            # There is no state yet, or a tensor has a type that validation will report.
            is_unchanged = False
        self._fast_path_keys[slot.id] = None
        if not is_unchanged:
            grad = self._validate_tensors(slot, grad, state)
        self._track_state(slot, state)
        if slot in self._sparse_tables:
            self._sparse_tables[slot].record_dense_step()
        is_tracked = self._cuda is not None or self.is_state_exclusive
        is_plain = type(slot) is Slot and slot not in self._sparse_tables
        if is_unchanged and is_tracked and is_plain and param.is_contiguous() and grad.dtype is param.dtype:
            self._fast_path_keys[slot.id] = (param.data_ptr(), grad.dtype, grad.shape, param.is_cpu)
        return grad

    def _validate_tensors(self, slot: Slot, grad: Tensor, state: States) -> Tensor:
        """Validates a parameter's tensors and records their addresses. Returns the gradient to read."""
        slot.layout_key = None
        weights = slot.validate_weights()
        usable_grad = slot.validate_gradient(grad)
        param_state = state[slot.param]
        if self._groups[slot.group]["rule"] in ELEMENTWISE_RULES and not isinstance(param_state, ElementwiseState):
            param_state = state[slot.param] = ElementwiseState(param_state)
        validated = slot.validate_state(param_state, reusable=param_state)
        if self._cuda and any(array is not param_state.get(name) for name, array in validated.items()):
            self._cuda.reject_capture(f"initializes the state of {slot.label}")
        param_state.update(validated)
        self._weights[slot.id] = weights.data_ptr()
        for index, array in enumerate(slot.arrays, slot.first_array_index):
            self._state[index] = slot.unwrap(array, param_state[array.name], slot.label)[0].data_ptr()
        if weights.numel() and not is_aligned(weights):
            # `layout_key` stays None, so every step validates again.
            self._unaligned[slot] = weights
        elif usable_grad is grad and not grad.is_sparse:
            slot.layout_key = slot.get_layout_key(slot.param, grad, slot.get_state_tensors(param_state))
        return usable_grad

    def is_capturing(self) -> bool:
        return self._cuda is not None and self._cuda.is_capturing()

    def check_capture(self, capturable: bool) -> None:
        """Records whether a CUDA graph is capturing. It must be called before each step."""
        self._is_capturing = self.is_capturing()
        if self._is_capturing and not capturable:
            raise RuntimeError("a CUDA graph can capture a step only with capturable=True, but capturable is False")

    def step(self, groups: Sequence[Group], state: States, grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
        """Updates every parameter that has a gradient. The last two arguments are a GradScaler's."""
        if self._cuda and self._tracker.detect_change(state):
            self._fast_path_keys = [None] * len(self.slots)
        addresses, retained, updated = self._collect_gradients(self.slots_by_param, self._fast_path_keys, state)
        if not updated and not self.all_reduce:
            return
        tensors = self._sync_groups(groups, range(len(groups)))
        if found_inf is not None:
            _inject_nan(retained, found_inf)
        self._scan_sparse_tables(state)
        addresses += [0] * (len(self._weights) - len(addresses))
        for rows in self._gathered:
            addresses[rows.id] = rows.grad.data_ptr() or _EMPTY_GRADIENT_ADDRESS
        tables = (self._weights, ffi.new("uintptr_t[]", addresses), self._state)
        with self._guard_step(found_inf):
            self._call_step(None, tables, len(self._state), tensors, grad_scale, updated)

    def step_one(self, param: Tensor, groups: Sequence[Group], state: States) -> None:
        slot = self.slots_by_param[param]
        if self._cuda:
            # Comparing all of the state for each parameter would take quadratic time.
            self._tracker.invalidate()
            self._fast_path_keys[slot.id] = None
        addresses, retained, updated = self._collect_gradients([param], [self._fast_path_keys[slot.id]], state)
        tensors = self._sync_groups(groups, [slot.group])
        self._scan_sparse_tables(state)
        target = self._gathered[0] if self._gathered else slot
        addresses = [address or retained[0].data_ptr() or _EMPTY_GRADIENT_ADDRESS for address in addresses]
        tables = (self._weights + target.id, ffi.new("uintptr_t[]", addresses), self._state + target.first_array_index)
        with self._guard_step(None):
            self._call_step(target.id, tables, len(slot.arrays), tensors, None, updated)

    @contextmanager
    def _guard_step(self, found_inf: Tensor | None) -> Iterator[None]:
        """Wraps the library's step: aligns the weights, and warns of a skip that no GradScaler caused."""
        monitor = self._skip_monitor
        self._has_seen_scaler |= found_inf is not None
        # This precedes the step, so that a warning that is raised as an error changes no weight.
        may_warn = self._cuda and not (self._has_seen_scaler or self._is_capturing or monitor.has_warned)
        if may_warn and self.handle.poll_skip_count():
            # This blocks, once. Only the last step's reason is known.
            reason = self.get_skip_reason() or _UNKNOWN_SKIP_REASON
            monitor.warn_once(reason.replace("the step", "an earlier step", 1))
        with ExitStack() as stack:
            if self._unaligned:
                stack.enter_context(substitute_aligned_copies(self._unaligned, self._weights))
                self._unaligned = {}
            yield
        while self._gathered:
            self._gathered.pop().scatter()
        if not self._cuda and not monitor.has_warned and (found_inf is None or not found_inf.item()):
            # Another thread may be reading a report, which must not fail a step that has been applied.
            with suppress(Error):
                monitor.record_step(self.get_skip_reason(), 1)

    def _call_step(
        self,
        param_id: int | None,
        tables: tuple[Any, Any, Any],
        state_count: int,
        tensors: list[tuple[int, int, Tensor]],
        grad_scale: Tensor | None,
        updated: list[Tensor],
    ) -> None:
        weights, grads, state = (ffi.cast("void **", table) for table in tables)
        args = create_struct(
            "nys_step_args",
            state=state,
            state_count=state_count,
            numbers=self._hyperparameters,
            numbers_count=len(self._hyperparameters),
            state_unchanged=self._tracker.is_unchanged,
        )
        _workspace = self._cuda and self._cuda.fill_args(args, self.handle)
        if tensors or grad_scale is not None:
            table = self._create_hyperparameter_table(tensors, grad_scale)
            args.numbers = ffi.cast("void *", table.data_ptr())
            args.numbers_device = lib.NYS_DEVICE_CUDA if self._cuda else lib.NYS_DEVICE_CPU
        if self.all_reduce:
            args.mesh_all_reduce = self.all_reduce.callback
        # Otherwise a backward pass through a graph that saved the old weights would silently use the new ones.
        torch.autograd.graph.increment_version(updated)
        try:
            if param_id is None:
                call(lib.nys_step, self.handle.pointer, weights, grads, len(self._weights), args)
            else:
                call(lib.nys_step_some, self.handle.pointer, [param_id], weights, grads, 1, args)
        except Error as error:
            if not (self.all_reduce and self.all_reduce.exceptions):
                error.args = (self._translate_names(str(error)),)
                raise
            cause = self.all_reduce.exceptions.pop()
            if isinstance(cause, Exception):
                raise error from cause
            raise cause from None
        self._tracker.is_unchanged = True

    def _create_hyperparameter_table(self, tensors: list[tuple[int, int, Tensor]], grad_scale: Tensor | None) -> Tensor:
        """Returns the hyperparameter table on the handle's device, so that reading tensor values does not block."""
        if self._is_capturing:
            table = create_device_table([list(row) for row in self._hyperparameters], self.device)
        else:
            table = torch.frombuffer(ffi.buffer(self._hyperparameters), dtype=torch.float64)
            table = table.view(len(self._hyperparameters), -1).to(self.device, non_blocking=True, copy=True)
        for group, column, value in tensors:
            table[group, column].copy_(value.reshape(()))
        if grad_scale is not None:
            table[:, -1].div_(grad_scale.to(self.device))
        return table


def _inject_nan(grads: list[Tensor], found_inf: Tensor) -> None:
    """Forces a skip, without blocking, if a GradScaler detected an overflow, even one that was later clamped.

    The NaN is written to the last gradient, so that the library still reports the first gradient that overflowed.
    """
    for grad in reversed(grads):
        if grad.numel():
            grad[(0,) * grad.dim()].masked_fill_(found_inf.to(grad.device).reshape(()) != 0, float("nan"))
            return
