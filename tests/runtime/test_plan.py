"""jitkern.plan, and what a public call keeps between calls."""

import gc
import weakref

import pytest
import torch

import jitkern
from jitkern import CacheMissError, JitkernError
from jitkern.runtime import cache, device
from jitkern.runtime.driver import CudaDevice
from tests.emulator import forget_warm_calls


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


@pytest.fixture
def launches(stand_in, monkeypatch):
    """CPU tensors take the path of CUDA tensors, down to the stand-in driver."""
    gpu = CudaDevice(0)
    monkeypatch.setattr(device, "device_for", lambda where: gpu if where.type == "cpu" else None)
    monkeypatch.setenv("JITKERN_SMS", str(gpu.sms))
    forget_warm_calls()
    yield stand_in.launches
    forget_warm_calls()


def test_a_plan_describes_the_call_and_compiles_only_on_request(cache_dir):
    plan = jitkern.plan(jitkern.gemm, meta(16, 128), meta(64, 128).T)
    (kernel,) = plan.kernels
    assert kernel.name in repr(plan) and plan.workspace_bytes == 0 and not cache_dir.exists()
    assert jitkern.plan("gemm", meta(16, 128), meta(64, 128).T).kernels == (kernel,)
    assert (plan.compile(), plan.compile()) == (1, 0) and cache.lookup(kernel)


def test_empty_calls_and_the_reference_plan_no_kernel(monkeypatch):
    assert jitkern.plan(jitkern.gemm, meta(0, 128), meta(128, 64)).kernels == ()
    monkeypatch.setenv("JITKERN_KERNEL", "reference")
    assert jitkern.plan(jitkern.gemm, meta(16, 128), meta(128, 64)).kernels == ()


def test_only_jitkerns_operations_can_be_planned():
    with pytest.raises(JitkernError, match=r"op must be one of .*gemm.*, got 'matmul'"):
        jitkern.plan("matmul")


def test_every_token_count_is_served_by_a_bounded_set_of_kernels():
    x, w = meta(16384, 7168), meta(4096, 7168).T
    sources = {kernel.source for m in range(1, 16385) for kernel in jitkern.plan(jitkern.gemm, x[:m], w).kernels}
    assert 1 < len(sources) <= 64


def test_a_call_launches_what_was_planned_and_compiles_nothing_more(launches, cache_dir, monkeypatch):
    monkeypatch.setenv("JITKERN_ON_MISS", "error")
    x, w = torch.ones(16, 128, dtype=torch.bfloat16), torch.ones(72, 128, dtype=torch.bfloat16)
    with pytest.raises(CacheMissError):
        jitkern.gemm(x, w.T)
    plan = jitkern.plan(jitkern.gemm, x.to("meta"), w.to("meta").T)
    plan.compile()
    jitkern.gemm(x, w.T)
    planned = [(launch.blocks, launch.kernel.threads, launch.kernel.shared_bytes) for launch in plan.launches]
    assert [(launched.blocks, launched.threads, launched.shared_bytes) for launched in launches] == planned


CALLS = {
    "gemm": lambda new: jitkern.gemm(new(8, 128), new(64, 128).T, bias=new(64), out=new(8, 64)),
    "copied operand": lambda new: jitkern.gemm(new(8, 129)[:, 1:], new(64, 128).T, bias=new(64)),
    "quantized on the way": lambda new: jitkern.gemm(new(8, 128), jitkern.quantize(new(128, 128), (128, 128)).T),
    "offsets": lambda new: jitkern.grouped_gemm(new(8, 128), new(2, 64, 128).mT, new(2, dtype=torch.int32)),
    "lists": lambda new: jitkern.grouped_gemm([new(8, 128), new(3, 128)], [new(64, 128).T, new(64, 128).T]),
}


@pytest.mark.parametrize("through", ["kernels", "reference"])
@pytest.mark.parametrize("name", CALLS)
def test_no_tensor_outlives_its_call(request, name, through):
    launches = request.getfixturevalue("launches") if through == "kernels" else None
    storages = []

    def new(*shape, dtype=torch.bfloat16):
        tensor = torch.ones(shape, dtype=dtype)
        storages.append(weakref.ref(tensor.untyped_storage()))
        assert storages[-1]() is not None
        return tensor

    gc.disable()  # a cycle would hold GPU memory until the next collection
    try:
        for _ in ("cold", "warm"):
            result = CALLS[name](new)
            storages.append(weakref.ref(result[0].untyped_storage()))
            del result
        assert [storage() for storage in storages] == [None] * len(storages)
    finally:
        gc.enable()
    assert launches is None or len(launches) >= 2
