"""The measuring helpers that scripts written for DeepGEMM import."""

from collections.abc import Callable

import torch

from jitkern.errors import JitkernError

_FLUSH_BYTES = 256 << 20  # five times the H100's L2 cache


def calc_diff(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor | float:
    """The squared distance between two tensors over the sum of their squared norms: 0 if equal, 2 if opposite."""
    x, y = x.double(), y.double()
    norms = (x.square() + y.square()).sum()
    return (x - y).square().sum() / norms if norms != 0 else 0.0


def count_bytes(*tensors: object) -> int:
    """Of tensors and of tuples or lists of them. None counts as nothing."""
    nested = sum(count_bytes(*item) for item in tensors if isinstance(item, tuple | list))
    return nested + sum(item.nbytes for item in tensors if isinstance(item, torch.Tensor))


def bench_kineto(
    fn: Callable[[], object],
    kernel_names: str | tuple[str, ...],
    num_tests: int = 30,
    suppress_kineto_output: bool = False,
    trace_path: str | None = None,
    flush_l2: bool = True,
    with_multiple_kernels: bool = False,
    barrier: Callable[[], object] | None = None,
) -> float | tuple[float, ...]:
    """The mean seconds on the GPU of the kernels whose names contain each string. One that matches none raises."""
    flushed = torch.empty(_FLUSH_BYTES if flush_l2 else 0, dtype=torch.uint8, device="cuda")
    fn()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        for _ in range(num_tests):
            flushed.zero_()
            if barrier is not None:
                barrier()
            fn()
        torch.cuda.synchronize()
    if trace_path is not None:
        profile.export_chrome_trace(trace_path)
    kernels = [event for event in profile.key_averages() if event.device_time_total]

    def seconds(name: str) -> float:
        matches = [event for event in kernels if name in event.key]
        if not matches or (len(matches) > 1 and not with_multiple_kernels):
            raise JitkernError(f"kernel_names must match one of {[event.key for event in kernels]}, got {name!r}")
        return float(sum(event.device_time_total for event in matches) / sum(event.count for event in matches)) / 1e6

    return seconds(kernel_names) if isinstance(kernel_names, str) else tuple(map(seconds, kernel_names))
