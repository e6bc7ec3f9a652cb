"""What a call costs on the host when torch has a say in it, beside torch's own operation."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

import jitkern
from benchmarks.host import Figures
from benchmarks.timing import time_on_host
from jitkern.compat import scaled_dot_product_attention

Step = Callable[[torch.Tensor], torch.Tensor]

_CHAIN = 9


def host_costs() -> Figures:
    """Microseconds per call, with the allocation of the result."""
    x, w = (torch.randn(rows, 1024, dtype=torch.bfloat16, device="cuda") / 32 for rows in (16, 1024))
    q, k, v = (torch.randn(1, 8, 128, 128, dtype=torch.bfloat16, device="cuda") for _ in range(3))
    products: dict[str, Step] = {"jitkern": lambda x: jitkern.gemm(x, w), "torch": lambda x: torch.mm(x, w)}
    attentions: dict[str, Step] = {
        "jitkern": lambda q: scaled_dot_product_attention(q, k, v, is_causal=True),
        "torch": lambda q: functional.scaled_dot_product_attention(q, k, v, is_causal=True),
    }
    for name, steps, first in (("gemm", products, x), ("scaled_dot_product_attention", attentions, q)):
        yield f"{name}, eager (µs)", _timed(steps, first)
        with torch.autocast("cuda", torch.bfloat16):
            under_autocast = _timed(steps, first)
        yield f"{name}, under autocast (µs)", under_autocast
        one, many = (_timed({who: _compiled(step, n) for who, step in steps.items()}, first) for n in (1, _CHAIN))
        yield f"{name}, a compiled graph of one (µs)", one
        yield f"{name}, each further one in it (µs)", {who: (many[who] - one[who]) / (_CHAIN - 1) for who in steps}


def _compiled(step: Step, count: int) -> Step:
    def chain(x: torch.Tensor) -> torch.Tensor:
        for _ in range(count):
            x = step(x)
        return x

    # A code object of its own, or each graph's guards would be tried before the next one's.
    chain.__code__ = chain.__code__.replace()
    return torch.compile(chain, fullgraph=True, dynamic=False)


def _timed(steps: dict[str, Step], first: torch.Tensor) -> dict[str, float]:
    for step in [*steps.values()] * 3:
        step(first)
    return time_on_host({who: [[partial(step, first)] * 50] * 25 for who, step in steps.items()})
