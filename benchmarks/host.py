"""What a call costs on the host: warm, with M changing, and first in a new process."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

import jitkern
from benchmarks.operands import check_product, poisoned
from benchmarks.timing import time_on_host
from jitkern.runtime.plan import compile_missing

Figures = Iterator[tuple[str, dict[str, float]]]

_WIDTH = 1024
_MAX_ROWS = 8192
_BATCH = 300
_BATCHES = 15
_FIRST_SHAPES = ((16, 4096, 7168), (16, 7168, 2048), (4096, 4096, 7168))


def warm_calls() -> Figures:
    """Microseconds per call with `out=`, and torch.mm's over jitkern's."""
    x, w = (torch.randn(rows, _WIDTH, dtype=torch.bfloat16, device="cuda") for rows in (_MAX_ROWS, _WIDTH))
    out = poisoned(x.device, _MAX_ROWS, _WIDTH)
    functions: dict[str, Callable[..., object]] = {"jitkern": jitkern.gemm, "torch.mm": torch.mm}

    def timed(batches: Sequence[Sequence[int]]) -> dict[str, float]:
        times = time_on_host(
            {
                name: [[partial(function, x[:m], w.T, out=out[:m]) for m in batch] for batch in batches]
                for name, function in functions.items()
            }
        )
        return {**times, "ratio": times["torch.mm"] / times["jitkern"]}

    rows = random.Random(0).sample(range(1, _MAX_ROWS), _BATCH * (_BATCHES + 1))
    cycled, *unseen = (rows[start : start + _BATCH] for start in range(0, len(rows), _BATCH))
    # Only the cycled values are planned, so that the others reach jitkern for the first time inside the timing.
    compile_missing(kernel for m in (16, *cycled) for kernel in jitkern.plan(jitkern.gemm, x[:m], w.T).kernels)
    check_product(jitkern.gemm(x[:16], w.T, out=out[:16]), x[:16], w)
    yield "warm call, M=16 (µs)", timed([[16] * _BATCH] * _BATCHES)
    yield f"M cycles over {_BATCH} values (µs)", timed([cycled] * _BATCHES)
    yield "M never seen before (µs)", timed(unseen)


def first_calls() -> Figures:
    """Milliseconds until each new shape's result is ready, in a process that has started CUDA but not jitkern."""
    return in_new_processes(__name__, "first calls")


def in_new_processes(module: str, label: str) -> Figures:
    """The milliseconds that `module` prints as JSON, run on an empty cache and again on what that run left."""
    with tempfile.TemporaryDirectory() as folder:
        for state in ("cold", "warm"):
            printed = subprocess.check_output(
                [sys.executable, "-m", module],
                cwd=Path(__file__).parents[1],
                env={**os.environ, "JITKERN_CACHE_DIR": folder},
            )
            yield f"{label}, {state} cache (ms)", json.loads(printed)


def _first_call(m: int, n: int, k: int) -> float:
    x, w = (torch.randn(rows, k, dtype=torch.bfloat16, device="cuda") for rows in (m, n))
    out = poisoned(x.device, m, n)
    torch.cuda.synchronize()
    start = time.perf_counter()
    jitkern.gemm(x, w.T, out=out)
    torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    check_product(out, x, w)
    return elapsed * 1e3


if __name__ == "__main__":
    print(json.dumps({"x".join(map(str, shape)): _first_call(*shape) for shape in _FIRST_SHAPES}))
