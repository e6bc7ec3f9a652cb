"""Runs each of jitkern's operations, and prints its kernels, their compile time and the error against float64.

Without a Hopper GPU the kernels are still compiled into the cache, and the results come from the CPU reference.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import torch

import jitkern

ON_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
TOLERANCE = 0.01  # rounding to BF16 alone costs up to 0.004


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda" if ON_HOPPER else "cpu")


def show(title: str, exact: torch.Tensor, op: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> None:
    # Planning is optional: the first call would compile the same kernels.
    plan = jitkern.plan(op, *args, **kwargs)
    start = time.perf_counter()
    compiled = plan.compile()
    seconds = time.perf_counter() - start

    result = op(*args, **kwargs)

    error = (result.double() - exact).abs().max() / exact.abs().max()
    print(f"\n{title}")
    print(f"  kernel   {', '.join(kernel.name for kernel in plan.kernels) or 'none'}")
    print(f"  compile  {f'{seconds:.2f} s' if compiled else 'nothing to do, all is in the cache'}")
    print(f"  ran on   {'the GPU' if ON_HOPPER and plan.kernels else 'the torch reference'}")
    print(f"  error    {error:.1e} of the largest value")
    if not error <= TOLERANCE:
        sys.exit(f"The error should be under {TOLERANCE}.")


def main() -> None:
    torch.manual_seed(0)
    if ON_HOPPER:
        print(f"Running on {torch.cuda.get_device_name()}.")
    else:
        print("No Hopper GPU: compiling the real kernels for an H100, and computing on the CPU.")

    x, w, bias = randn(256, 512), randn(1024, 512), randn(1024)
    exact = x.double() @ w.double().T
    show("gemm: x @ w.T", exact, jitkern.gemm, x, w.T)

    exact = torch.nn.functional.silu(exact[:4] + bias)
    show("gemm: four rows, with bias and SiLU", exact, jitkern.gemm, x[:4], w.T, bias=bias, activation="silu")

    x8, w8 = jitkern.quantize(x, (1, 128)), jitkern.quantize(w, (128, 128))
    exact = x8.dequantize(torch.float64) @ w8.dequantize(torch.float64).T
    show("gemm: FP8 with block scales", exact, jitkern.gemm, x8, w8.T)

    experts, rows = randn(4, 256, 512), [100, 0, 1, 155]
    ends = torch.tensor(rows, device=x.device).cumsum(0).int()
    exact = torch.cat([part.double() @ expert.double().T for part, expert in zip(x.split(rows), experts, strict=True)])
    show(f"grouped_gemm: four experts with {rows} rows", exact, jitkern.grouped_gemm, x, experts.mT, ends)

    q, k, v = randn(2, 300, 8, 128), randn(2, 300, 2, 128), randn(2, 300, 2, 128)
    q64, k64, v64 = (tensor.double().transpose(1, 2) for tensor in (q, k, v))
    exact = torch.nn.functional.scaled_dot_product_attention(q64, k64, v64, is_causal=True, enable_gqa=True)
    exact = exact.transpose(1, 2)
    show("attention: causal, eight query heads on two KV heads", exact, jitkern.attention, q, k, v, causal=True)


if __name__ == "__main__":
    main()
