"""The CUDA driver: encoding descriptors, loading cubins and launching, in torch's context and on its stream."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver as cu

from jitkern.errors import JitkernError
from jitkern.runtime import compiler
from jitkern.runtime.cache import cubin_for_launch, entry_name
from jitkern.runtime.kernel import Kernel
from jitkern.runtime.tensor_map import MAP_BYTES, TensorMap

_DATA_TYPES = {
    dtype: getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{name}")
    for dtype, name in {
        torch.float32: "FLOAT32",
        torch.bfloat16: "BFLOAT16",
        torch.float16: "FLOAT16",
        torch.float8_e4m3fn: "UINT8",
        torch.float8_e5m2: "UINT8",
    }.items()
}
_SWIZZLES = {
    span: getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{name}")
    for span, name in {0: "NONE", 32: "32B", 64: "64B", 128: "128B"}.items()
}
_UNIT_STEPS = [cu.cuuint32_t(1)] * 5


def call(function: Any, *arguments: Any) -> Any:
    """Call the driver, raise if it fails, and return its result if it has one."""
    status, *results = function(*arguments)
    if status:
        raise _failure(function, status)
    return results[0] if results else None


def _failure(function: Any, status: Any) -> JitkernError:
    return JitkernError(f"{function.__name__} failed with {status.name}")


class CudaDevice:
    """One Hopper GPU. Kernels are never unloaded, because a captured graph may hold them."""

    def __init__(self, index: int) -> None:
        properties = torch.cuda.get_device_properties(index)
        if (properties.major, properties.minor) != (9, 0):
            raise JitkernError(
                f"jitkern's kernels need a Hopper GPU (compute capability 9.0), but cuda:{index} is {properties.name} "
                f"({properties.major}.{properties.minor}); JITKERN_KERNEL=reference runs plain torch instead"
            )
        driver_major, nvrtc_major = call(cu.cuDriverGetVersion) // 1000, compiler.version()[0]
        if driver_major < nvrtc_major:
            raise JitkernError(
                f"the driver supports CUDA {driver_major}, but NVRTC {nvrtc_major} is loaded. Upgrade the driver "
                f"(580 or newer for CUDA 13), or use a torch built for CUDA {driver_major} and import it first"
            )
        self.index = index
        self.sms: int = properties.multi_processor_count
        self._context = call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, index))
        self._runners: dict[Kernel, Callable[..., None]] = {}
        self._functions: dict[str, Any] = {}
        self._locks: dict[str, threading.Lock] = {}

    def encode(self, map_: TensorMap, address: int = 1024) -> bytes:
        """The default address is a placeholder, which each launch overwrites."""
        with self._current():
            encoded = call(
                cu.cuTensorMapEncodeTiled,
                _DATA_TYPES[map_.dtype],
                len(map_.sizes),
                address,
                list(map(cu.cuuint64_t, map_.sizes)),
                list(map(cu.cuuint64_t, map_.strides)),
                list(map(cu.cuuint32_t, map_.box)),
                _UNIT_STEPS,
                cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                _SWIZZLES[map_.swizzle],
                cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        return ctypes.string_at(encoded.getPtr(), MAP_BYTES)

    def load(self, kernel: Kernel) -> Callable[..., None]:
        if kernel not in self._runners:
            self._runners[kernel] = self._runner(kernel, self._function(kernel))
        return self._runners[kernel]

    @contextmanager
    def _current(self) -> Iterator[None]:
        """A new thread has no context, and the thread's device need not be the tensors'."""
        call(cu.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            call(cu.cuCtxPopCurrent)

    def _function(self, kernel: Kernel) -> Any:
        name = entry_name(kernel)
        with self._locks.setdefault(name, threading.Lock()):  # threads that want the same kernel compile it once
            if name not in self._functions:
                cubin = cubin_for_launch(kernel)
                with self._current():
                    function = call(cu.cuModuleGetFunction, call(cu.cuModuleLoadData, cubin), kernel.name.encode())
                    limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                    call(cu.cuFuncSetAttribute, function, limit, kernel.shared_bytes)
                self._functions[name] = function
        return self._functions[name]

    def _runner(self, kernel: Kernel, function: Any) -> Callable[..., None]:
        index, context = self.index, int(self._context)
        launch, current_context = cu.cuLaunchKernelEx, cu.cuCtxGetCurrent
        current_stream = torch._C._cuda_getCurrentRawStream
        # Launching releases the GIL, so each call in flight takes a frame of its own.
        idle: list[_Frame] = []

        def run(blocks: int, pack_into: Callable[..., None], values: tuple[Any, ...]) -> None:
            try:
                frame = idle.pop()
            except IndexError:
                frame = _Frame(kernel)
            pack_into(frame.parameter, 0, *values)
            config = frame.config
            config.gridDimX = blocks
            if (stream := current_stream(index)) != frame.stream:
                config.hStream = frame.stream = stream
            if int(current_context()[1] or 0) == context:
                (status,) = launch(config, function, frame.arguments, 0)
            else:
                with self._current():
                    (status,) = launch(config, function, frame.arguments, 0)
            idle.append(frame)
            if status:
                raise _failure(launch, status)

        return run


class _Frame:
    """The memory that one launch reads."""

    __slots__ = ("_pointer", "arguments", "config", "parameter", "stream")

    def __init__(self, kernel: Kernel) -> None:
        self.parameter = ctypes.create_string_buffer(kernel.parameters.size)
        self._pointer = ctypes.c_void_p(ctypes.addressof(self.parameter))
        self.arguments = ctypes.addressof(self._pointer)
        self.stream = 0
        overlap = cu.CUlaunchAttribute()
        overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        self.config = config = cu.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.blockDimX, config.sharedMemBytes = kernel.threads, kernel.shared_bytes
        config.attrs, config.numAttrs = [overlap], 1


_devices: dict[int, CudaDevice] = {}


def cuda_device(index: int) -> CudaDevice:
    # Not functools.cache, which gives threads that make the first call together an object each.
    return _devices.get(index) or _devices.setdefault(index, CudaDevice(index))
