"""A CUDA driver that runs nothing. It keeps a context stack for each thread, records launches and fails on request."""

import ctypes
import threading
from types import SimpleNamespace
from typing import NamedTuple

import torch
from cuda.bindings import driver as cu

from jitkern.runtime import device, driver
from jitkern.runtime.tensor_map import MAP_BYTES

CALLS = (
    "cuDriverGetVersion",
    "cuDeviceGet",
    "cuDevicePrimaryCtxRetain",
    "cuCtxPushCurrent",
    "cuCtxPopCurrent",
    "cuCtxGetCurrent",
    "cuTensorMapEncodeTiled",
    "cuModuleLoadData",
    "cuModuleGetFunction",
    "cuFuncSetAttribute",
    "cuLaunchKernelEx",
)
FIRST_CONTEXT = 0x1000


class Launched(NamedTuple):
    device: int
    stream: int
    blocks: int
    threads: int
    shared_bytes: int
    parameter: bytes


class StandInDriver:
    def __init__(self, monkeypatch):
        self.version, self.failing, self.streams = 13000, None, {0: 0, 1: 0}
        self.gpu = SimpleNamespace(name="H100 PCIe", major=9, minor=0, multi_processor_count=114)
        self.calls, self.launches, self.before_launch = [], [], lambda: None
        self._threads = threading.local()
        monkeypatch.setattr(driver, "cu", SimpleNamespace(**{**vars(cu), **{name: self._wrap(name) for name in CALLS}}))
        monkeypatch.setattr(device, "cuda_device", driver.CudaDevice)  # so that no device outlives the stand-in
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: self.gpu)
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", self.streams.__getitem__, raising=False)

    @property
    def contexts(self):
        return vars(self._threads).setdefault("stack", [])

    def _wrap(self, name):
        def call(*arguments):
            self.calls.append(name)
            if name == self.failing:
                return _result(name, cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY)
            return _result(name, cu.CUresult.CUDA_SUCCESS, getattr(self, name)(*arguments))

        call.__name__ = name
        return call

    def _device(self):
        assert self.contexts, "the thread has no context"
        return self.contexts[-1] - FIRST_CONTEXT

    def cuDriverGetVersion(self):
        return self.version

    def cuDeviceGet(self, index):
        return index

    def cuDevicePrimaryCtxRetain(self, index):
        return cu.CUcontext(FIRST_CONTEXT + index)

    def cuCtxPushCurrent(self, context):
        self.contexts.append(int(context))

    def cuCtxPopCurrent(self):
        return cu.CUcontext(self.contexts.pop())

    def cuCtxGetCurrent(self):
        return cu.CUcontext(self.contexts[-1] if self.contexts else 0)

    def cuTensorMapEncodeTiled(self, dtype, rank, address, sizes, *rest):
        self._device()
        encoded = (ctypes.c_uint64 * (MAP_BYTES // 8))(address, *map(int, sizes))
        return SimpleNamespace(getPtr=lambda: ctypes.addressof(encoded))

    def cuModuleLoadData(self, cubin):
        assert cubin.startswith(b"\x7fELF")
        return self._device()

    def cuModuleGetFunction(self, module, name):
        return SimpleNamespace(device=module, shared_limit=0)

    def cuFuncSetAttribute(self, function, attribute, value):
        function.shared_limit = value

    def cuLaunchKernelEx(self, config, function, arguments, extra):
        assert function.device == self._device() and config.sharedMemBytes <= function.shared_limit
        self.before_launch()
        parameter = ctypes.string_at(ctypes.c_void_p.from_address(arguments).value, MAP_BYTES + 12)
        shape = config.gridDimX, config.blockDimX, config.sharedMemBytes
        self.launches.append(Launched(function.device, int(config.hStream), *shape, parameter))


def _result(name, status, value=None):
    return (status,) if name in ("cuCtxPushCurrent", "cuFuncSetAttribute", "cuLaunchKernelEx") else (status, value)
