"""The C API on a CUDA device, real or emulated, with the interface of `capi.Optimizer`.

Tensors stay on the host: each step copies them to the device, with their strides and overlaps, and back.
"""

import contextlib
import ctypes
import os
import weakref

import torch

import capi
from capi import ffi

# The emulator is only named libcuda.so, and a real driver guarantees only libcuda.so.1.
IS_EMULATED = os.environ.get("NYSTEP_TEST_DEVICE") == "emulated"
_driver = ctypes.CDLL("libcuda.so" if IS_EMULATED else "libcuda.so.1")
if IS_EMULATED:
    # Otherwise the library would use the cuBLAS that PyTorch has loaded.
    os.environ.setdefault("NYSTEP_CUDA_LIBRARY_PATH", os.environ["LD_LIBRARY_PATH"])


def call_driver(name, *arguments):
    """Calls the driver. A plain int is passed in 64 bits."""
    status = getattr(_driver, name)(*(ctypes.c_uint64(x) if isinstance(x, int) else x for x in arguments))
    assert status == 0, f"{name} returned {status}"


def create_handle(name, *arguments):
    """Calls the driver function `name`, and returns the handle that it writes to its first argument."""
    handle = ctypes.c_uint64()
    call_driver(name, ctypes.byref(handle), *arguments)
    return handle.value


call_driver("cuInit", 0)
_contexts = {}


@contextlib.contextmanager
def use_device(ordinal=0):
    """Makes a device's primary context current. Tests call the library without a current context, which is valid."""
    if ordinal not in _contexts:
        _contexts[ordinal] = create_handle("cuDevicePrimaryCtxRetain", ordinal)
    call_driver("cuCtxPushCurrent_v2", _contexts[ordinal])
    try:
        yield
    finally:
        create_handle("cuCtxPopCurrent_v2")


class Stream:
    """A non-blocking stream, which does not synchronize with the default stream."""

    def __init__(self, ordinal=0):
        self.ordinal = ordinal
        with use_device(ordinal):
            self.handle = create_handle("cuStreamCreate", 1)
        self.pointer = ffi.cast("void *", self.handle)

    def __call__(self, name, *arguments):
        with use_device(self.ordinal):
            call_driver(name, *arguments, self.handle)

    def synchronize(self):
        self("cuStreamSynchronize")

    def upload(self, address, host, size):
        self("cuMemcpyHtoDAsync_v2", address, host, size)

    def download(self, host, address, size):
        self("cuMemcpyDtoHAsync_v2", host, address, size)

    def capture(self, record):
        """Captures the work that `record` enqueues, and returns a function that replays it."""
        graph = ctypes.c_uint64()
        with use_device(self.ordinal):
            call_driver("cuStreamBeginCapture_v2", self.handle, 0)
        try:
            record()
        finally:
            with use_device(self.ordinal):
                call_driver("cuStreamEndCapture", self.handle, ctypes.byref(graph))
        with use_device(self.ordinal):
            executable = create_handle("cuGraphInstantiateWithFlags", graph.value, 0)
        return lambda: self("cuGraphLaunch", executable)


def _free_memory(address, ordinal):
    with use_device(ordinal):
        call_driver("cuMemFree_v2", address)


class Mirror:
    """A device copy of a tensor's entire storage, which replaces the tensor in a step's arguments."""

    def __init__(self, tensor, stream, sharing=None):
        self.tensor, self.stream, self.storage, self.sharing = tensor, stream, tensor.untyped_storage(), sharing
        if sharing:
            self.address = sharing.address
            return
        with use_device(stream.ordinal):
            self.address = create_handle("cuMemAlloc_v2", max(self.storage.nbytes(), 1))
        weakref.finalize(self, _free_memory, self.address, stream.ordinal).atexit = False
        self.upload()

    def data_ptr(self):
        return self.address + self.tensor.storage_offset() * self.tensor.itemsize

    def upload(self):
        self.stream.upload(self.address, self.storage.data_ptr(), self.storage.nbytes())

    def download(self):
        self.stream.download(self.storage.data_ptr(), self.address, self.storage.nbytes())


def wrap_host_all_reduce(all_reduce, stream):
    """Wraps `all_reduce`, a callback of either kind for host memory, in a callback for device memory."""

    @ffi.callback(ffi.typeof(all_reduce), error=1)
    def staged_all_reduce(context, data, count, dtype, *arguments):
        *mesh_axes, given_stream = arguments
        assert given_stream == stream.pointer
        sums, address = torch.empty(count, dtype=capi.DTYPES[dtype]), int(ffi.cast("uintptr_t", data))
        stream.download(sums.data_ptr(), address, sums.nbytes)
        stream.synchronize()
        status = all_reduce(context, ffi.cast("void *", sums.data_ptr()), count, dtype, *mesh_axes, ffi.NULL)
        stream.upload(address, sums.data_ptr(), sums.nbytes)
        stream.synchronize()
        return status

    return staged_all_reduce


HostOptimizer = capi.Optimizer


class Optimizer(HostOptimizer):
    def __init__(self, weights=(), **options):
        super().__init__(weights, **{"device": "cuda", "tf32": "off"} | options)
        self.stream = Stream()

    def read(self, address, count, code):
        copy = torch.empty(count, dtype=capi.DTYPES[code])
        self.stream.download(copy.data_ptr(), int(ffi.cast("uintptr_t", address)), copy.nbytes)
        self.stream.synchronize()
        return copy

    def _wrap_all_reduces(self, fields):
        names = [name for name in ("all_reduce", "mesh_all_reduce") if fields.get(name)]
        return {name: wrap_host_all_reduce(fields[name], self.stream) for name in names}

    def compute_grad_norm(self, grads, ids=None, **fields):
        fields |= self._wrap_all_reduces(fields)
        mirrors = [None if grad is None else Mirror(grad, self.stream) for grad in grads]
        try:
            return super().compute_grad_norm(mirrors, ids, stream=self.stream.pointer, **fields)
        finally:
            # A rejected call does not wait, and its uploads would later write to freed memory.
            self.stream.synchronize()

    @contextlib.contextmanager
    def _mirror_tensors(self):
        """Yields a function from a list of tensors to their mirrors, which are downloaded at the end."""
        mirrors = {}

        def create_mirror(tensor):
            if tensor is None:
                return None
            key = tensor.untyped_storage().data_ptr()
            mirror = Mirror(tensor, self.stream, mirrors.get(key))
            mirrors.setdefault(key, mirror)
            return mirror

        try:
            yield lambda tensors: list(map(create_mirror, tensors))
        finally:
            for mirror in mirrors.values():
                mirror.download()
            self.stream.synchronize()

    def write_copies(self, copies):
        with self._mirror_tensors() as mirror:
            super().write_copies(mirror(copies), mirror(self.weights), self.stream.pointer)

    def step(self, grads, lr, ids=None, **fields):
        fields.setdefault("weights", self.weights if ids is None else [self.weights[index] for index in ids])
        with self._mirror_tensors() as mirror:
            fields = {key: mirror(value) if isinstance(value, list) else value for key, value in fields.items()}
            fields |= self._wrap_all_reduces(fields)
            super().step(mirror(grads), lr, ids, stream=self.stream.pointer, **fields)


def get_emulator_counts():
    names = ["launches", "waits", "allocations", "copies", "live"]
    return dict(zip(names, (ctypes.c_uint64 * len(names)).in_dll(_driver, "emulator_counts"), strict=True))


def sum_allocated_bytes() -> int:
    """Returns the total size of all the emulator's device allocations, including freed ones."""
    return ctypes.c_uint64.in_dll(_driver, "emulator_allocated_bytes").value
