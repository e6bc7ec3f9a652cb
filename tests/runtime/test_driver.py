"""The driver layer, against a stand-in driver."""

import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from jitkern import JitkernError
from jitkern.runtime import cache, compiler, driver
from jitkern.runtime.driver import CudaDevice
from jitkern.runtime.launch import bind
from tests.runtime.mirror import WIDTH, Scalars, mirror_kernel, mirror_launch
from tests.runtime.stand_in import CALLS, FIRST_CONTEXT

KERNEL = mirror_kernel()


def bound(index=0, rows=5, steps=3):
    return bind(mirror_launch(KERNEL, rows, steps), CudaDevice(index))


def addresses(launched):
    x, out, _ = struct.unpack("Q120xQi", launched.parameter)
    return x, out


def test_a_launch_carries_its_shape_addresses_and_scalars(stand_in):
    bound()((2**47 - 16, 2**33))
    (launched,) = stand_in.launches
    assert (launched.blocks, launched.threads, launched.shared_bytes) == (5, WIDTH, KERNEL.shared_bytes)
    assert struct.unpack("6Q80xQi", launched.parameter) == (2**47 - 16, WIDTH, 5, 1, 1, 1, 2**33, 3)


def test_slots_choose_the_addresses(stand_in):
    bind(mirror_launch(KERNEL, 5)._replace(slots=(2, 0)), CudaDevice(0))((16, 32, 48, 64))
    assert addresses(stand_in.launches[0]) == (48, 16)


def test_a_warm_launch_neither_encodes_nor_loads(stand_in):
    device = CudaDevice(0)
    bind(mirror_launch(KERNEL, 5), device)((16, 32))
    stand_in.contexts.append(FIRST_CONTEXT)
    stand_in.calls.clear()
    bind(mirror_launch(mirror_kernel(), 5), device)((48, 64))
    assert stand_in.calls == ["cuCtxGetCurrent", "cuLaunchKernelEx"]
    assert addresses(stand_in.launches[1]) == (48, 64)


def test_each_launch_takes_the_current_stream(stand_in):
    call, streams = bound(), [0, 2**46 + 8, 2**46 + 8, 7, 0]
    for stand_in.streams[0] in streams:
        call((16, 32))
    assert [launched.stream for launched in stand_in.launches] == streams


@pytest.mark.parametrize("current", [[], [FIRST_CONTEXT], [FIRST_CONTEXT + 1]], ids=["none", "first", "second"])
def test_launches_go_to_their_own_device_and_leave_the_context_alone(stand_in, current):
    stand_in.contexts.extend(current)
    stand_in.streams.update({0: 100, 1: 101})
    calls = bound(0), bound(1)
    for index in (1, 0, 1):
        calls[index]((16, 32))
        assert stand_in.contexts == current
    assert [(launched.device, launched.stream) for launched in stand_in.launches] == [(1, 101), (0, 100), (1, 101)]


# Where the current context cannot be read, the launch sets it.
@pytest.mark.parametrize("name", [name for name in CALLS if name != "cuCtxGetCurrent"])
def test_a_failing_driver_call_raises_and_the_next_call_works(stand_in, name):
    devices = []

    def call():
        devices[:] = devices or [CudaDevice(0)]
        bind(mirror_launch(KERNEL, 5), devices[0])((16, 32))

    stand_in.failing = name
    with pytest.raises(JitkernError, match=f"{name} failed with CUDA_ERROR_OUT_OF_MEMORY"):
        call()
    assert not stand_in.launches
    assert not stand_in.contexts or name == "cuCtxPopCurrent"
    stand_in.failing = None
    call()
    assert len(stand_in.launches) == 1


def test_launches_in_flight_together_keep_their_own_arguments(stand_in):
    call, stand_in.before_launch = bound(), threading.Barrier(8, timeout=60).wait
    given = [(16 * i, 1024 + i) for i in range(24)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call, given))
    assert sorted(map(addresses, stand_in.launches)) == given


def test_threads_that_want_one_kernel_compile_and_load_it_once(stand_in, cache_dir, caplog):
    device = CudaDevice(0)
    with caplog.at_level("INFO", "jitkern"), ThreadPoolExecutor(8) as pool:
        list(pool.map(device.load, [KERNEL] * 8))
    assert caplog.text.count("compiled mirror") == stand_in.calls.count("cuModuleLoadData") == 1
    assert cache.lookup(KERNEL)


def test_threads_that_start_together_share_one_device(stand_in, monkeypatch):
    together = threading.Barrier(4, timeout=60)
    monkeypatch.setattr(driver, "_devices", {})
    monkeypatch.setattr(stand_in, "cuDeviceGet", lambda index: together.wait() * 0)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(driver.cuda_device, [0] * 4))) == 1


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (10, 0), (12, 0)])
def test_another_gpu_is_refused_with_the_way_out(stand_in, capability):
    stand_in.gpu.major, stand_in.gpu.minor = capability
    with pytest.raises(JitkernError, match=r"cuda:1 .*\({}\.{}\).*JITKERN_KERNEL=reference".format(*capability)):
        CudaDevice(1)


def test_the_driver_must_be_as_new_as_nvrtcs_major(stand_in, monkeypatch):
    stand_in.version = 12080
    monkeypatch.setattr(compiler, "version", lambda: (12, 9))
    assert CudaDevice(0).sms == 114
    monkeypatch.setattr(compiler, "version", lambda: (13, 0))
    with pytest.raises(JitkernError, match="driver supports CUDA 12, but NVRTC 13"):
        CudaDevice(0)


def test_the_largest_grid_and_scalar_are_launched_and_one_more_is_refused(stand_in):
    device, largest = CudaDevice(0), mirror_launch(KERNEL, 2**31 - 1, steps=2**31 - 1)
    bind(largest, device)((16, 32))
    assert stand_in.launches[0].blocks == 2**31 - 1
    with pytest.raises(JitkernError, match="thread blocks is 2,147,483,648"):
        bind(largest._replace(blocks=2**31), device)
    with pytest.raises(JitkernError, match="steps is 2,147,483,648, which does not fit 32 bits"):
        bind(largest._replace(records=(Scalars(2**31),)), device)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
)
def test_every_element_type_has_a_descriptor(stand_in, dtype):
    (map_,) = mirror_launch(KERNEL, 5).maps
    assert len(CudaDevice(0).encode(map_._replace(dtype=dtype))) == 128
