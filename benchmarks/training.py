"""The suites `linear_training` and `experts_training`: both passes, beside torch's and transformers'."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch.nn import functional

import jitkern
from benchmarks import timing
from benchmarks.case import check_close
from benchmarks.experts import draw_block, through_transformers

Tensor = torch.Tensor
Figures = Iterator[tuple[str, dict[str, float]]]
Forward = Callable[[], Tensor]

# Tokens, N, K, and whether there is a bias and the parameters are float32 under autocast.
LINEARS = [(8192, 7168, 4096, False), (8192, 4096, 7168, False), (8192, 7168, 4096, True), (2048, 2048, 2048, False)]

# Tokens, hidden, width, experts and top.
BLOCKS = [(8192, 2048, 768, 128, 8), (8192, 4096, 1536, 32, 4), (8192, 7168, 2048, 8, 4)]

_GRAPH_MICROSECONDS = 5000
_SAMPLES = 4096


def linear_training() -> Figures:
    for tokens, n, k, mixed in LINEARS:
        label = f"linear {tokens} x {n} x {k}{', float32 parameters and bias under autocast' if mixed else ''}"
        yield label, _measure_linear(tokens, n, k, mixed)


def experts_training() -> Figures:
    for sizes in BLOCKS:
        yield "experts tokens={} hidden={} width={} count={} top={}".format(*sizes), _measure_experts(*sizes)


def _measure_linear(tokens: int, n: int, k: int, mixed: bool) -> dict[str, float]:
    layer = torch.nn.Linear(k, n, mixed, "cuda", torch.float32 if mixed else torch.bfloat16)
    x = torch.randn(tokens, k, dtype=torch.bfloat16, device="cuda", requires_grad=True)

    def forward(linear: Callable[..., Tensor]) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, mixed, cache_enabled=False):
            return linear(x, layer.weight, layer.bias)

    linears: dict[str, Callable[..., Tensor]] = {
        "torch": functional.linear,
        "bf16": jitkern.nn.linear,
        "fp8": partial(jitkern.nn.linear, fp8=True),
    }
    return _measure({name: partial(forward, linear) for name, linear in linears.items()}, [x, *layer.parameters()])


def _measure_experts(tokens: int, hidden: int, width: int, count: int, top: int) -> dict[str, float]:
    x, gate_up, down, ids, shares = block = draw_block(torch.device("cuda"), tokens, hidden, width, count, top, "bf16")

    def ours(fp8: bool) -> Tensor:
        return jitkern.moe(x, gate_up.mT, down.mT, ids, shares, fp8=fp8)

    # Of transformers' implementations, batched_mm would copy an expert for each pair and eager synchronises.
    theirs = partial(through_transformers, "grouped_mm", *block)
    leaves = [tensor.requires_grad_() for tensor in (x, gate_up, down, shares)]
    return _measure({"transformers": theirs, "bf16": partial(ours, False), "fp8": partial(ours, True)}, leaves)


def _measure(forwards: Mapping[str, Forward], leaves: Sequence[Tensor]) -> dict[str, float]:
    """Microseconds, speed-ups over the first contender, and peak megabytes beyond the inputs.

    The others' results are checked against the first's.
    """
    torch.cuda.synchronize()
    peer, peaks, samples, graphs = next(iter(forwards)), {}, {}, {}
    with torch.cuda.stream(timing.side_stream()):
        grad = torch.randn_like(forwards[peer]())

        def step(forward: Forward) -> tuple[Tensor, ...]:
            out = forward()
            return out.detach(), *torch.autograd.grad(out, leaves, grad)

        for name, forward in forwards.items():
            samples[name] = [_sampled(result) for result in step(forward)]
            for actual, expected in zip(samples[name], samples[peer], strict=True):
                check_close(actual, expected, 0.8 if name == "fp8" else 0.08)
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            step(forward)
            peaks[f"{name} peak MB"] = (torch.cuda.max_memory_allocated() - before) / 1e6
            graphs[name] = timing.capture([partial(step, forward)], _GRAPH_MICROSECONDS)
    times = timing.replay_in_turns(graphs)
    del graphs
    torch.cuda.empty_cache()
    ratios = {f"{name} ratio": times[peer] / time for name, time in times.items() if name != peer}
    return {f"{name} µs": time for name, time in times.items()} | ratios | peaks


def _sampled(result: Tensor) -> Tensor:
    return result.flatten()[:: result.numel() // _SAMPLES | 1].double()
