"""The machine code of each kind of kernel, at its largest tile, and what is compiled in."""

import pytest
import torch

import jitkern
from jitkern import gemm, grouped_gemm, quantize
from tests.gemm.support import BF16, F32
from tests.sass import clean_sass


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


X, W, EXPERTS, TABLE = meta(4096, 4096), meta(4096, 4096), meta(8, 4096, 4096), meta(8, dtype=torch.int32)
FEW, SUMS = meta(16, 4096), {"out": meta(8, 4096, 4096, dtype=F32), "accumulate": True}


def blocks(weight):
    return quantize(weight, (128, 128)).mT


KINDS = {
    "deferred": ("family=wide block_n=256 schedule=deferred cluster_m=2", lambda: (gemm, X, W.T), {}),
    "epilogue": ("block_n=256", lambda: (gemm, X, W), {"bias": meta(4096), "activation": "gelu"}),
    "pingpong": ("block_n=160 schedule=pingpong", lambda: (gemm, X, W.T), {}),
    "three consumers": ("consumers=3 block_n=192", lambda: (gemm, X, W.T), {}),
    "weight gradient": ("block_n=256", lambda: (gemm, X.T, W), {"out": meta(4096, 4096), "accumulate": True}),
    "strided output": ("block_n=256", lambda: (gemm, X, W[:4095].T), {}),
    "skinny": ("family=skinny split=2", lambda: (gemm, FEW, W.T), {}),
    "fp8": ("family=wide block_m=256 block_n=128", lambda: (gemm, quantize(X), blocks(W)), {}),
    "fp8 skinny": ("family=skinny split=2", lambda: (gemm, quantize(FEW), blocks(W)), {}),
    "along m": ("family=skinny block_n=256", lambda: (grouped_gemm, X, EXPERTS.mT, TABLE), {}),
    "dealt": (
        "block_m=192 block_n=192 cluster_m=2 dealt=1",
        lambda: (grouped_gemm, X, EXPERTS.mT, TABLE),
        {},
    ),
    "fp8 along m": ("family=wide block_n=192", lambda: (grouped_gemm, quantize(X), blocks(EXPERTS), TABLE), {}),
    "along k": ("block_n=192 schedule=pingpong", lambda: (grouped_gemm, X.T, W, TABLE), SUMS),
    "fp8 along k": ("block_n=128", lambda: (grouped_gemm, quantize(X), quantize(W).mT, TABLE), SUMS),
    "fp8 list": ("block_n=128", lambda: (grouped_gemm, [quantize(X)] * 8, [quantize(W).mT] * 8), SUMS),
}


@pytest.mark.parametrize("kind", KINDS)
def test_machine_code(kind, monkeypatch, tmp_path):
    fields, call, options = KINDS[kind]
    operation, *arguments = call()
    name = operation.__name__
    monkeypatch.setenv("JITKERN_KERNEL", ",".join(f"{name}.{field}".replace(".family", "") for field in fields.split()))
    kernel = jitkern.plan(operation, *arguments, **options).kernels[-1]
    assert ("QGMMA" if "fp8" in kind else "HGMMA") in clean_sass(kernel, tmp_path)


def source(a, b, **options):
    return jitkern.plan(gemm, a, b, **options).kernels[0].source


def test_what_a_model_fixes_is_compiled_in_and_tokens_are_not(monkeypatch):
    monkeypatch.setenv("JITKERN_KERNEL", "gemm=wide,gemm.block_m=128,gemm.block_n=256,gemm.cluster_m=2")
    forward = source(X, W.T)
    assert source(X[:1], W.T) == source(meta(7, 999, 4096), W.T) == forward
    assert source(X[:1].T, W[:1]) == source(X.T, W)
    changes = [source(X, W[:2048].T), source(X[:, :2048], W[:, :2048].T), source(X, W), source(X.half(), W.half().T)]
    assert len({forward, *changes, source(X, W.T, activation="relu"), source(X, W.T, out_dtype=F32)}) == 7
