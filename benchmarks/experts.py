"""The suites `experts` and `experts_fp8`: a block of gated experts, from the router's choices to the weighted sum."""

from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import jitkern
from benchmarks import composed_experts
from benchmarks.case import Case, Trial, check_close
from benchmarks.operands import ITEM_BYTES, exact, library, part, weights

_SAMPLED_TOKENS = 4
_FP8_TOLERANCE = 0.4  # two quantised activations leave an RMS error of about 5%
_MOST_BATCHED_PAIRS = 16  # batched_mm copies an expert's weights for each pair
_MOST_MASKED_TOKENS = 512  # a masked layout has room for every token in every expert


class Block(NamedTuple):
    """Weights are [experts, N, K], as transformers stores them."""

    x: torch.Tensor
    gate_up: Any
    down: Any
    ids: torch.Tensor
    shares: torch.Tensor


def draw_block(device: torch.device, tokens: int, hidden: int, width: int, count: int, top: int, dtype: str) -> Block:
    """Every token picks distinct experts, all equally likely."""
    x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device=device) * hidden**-0.5
    logits, ids = torch.randn(tokens, count, device=device).topk(top)
    gate_up, down = weights(dtype, device, count, 2 * width, hidden), weights(dtype, device, count, hidden, width)
    return Block(x, gate_up, down, ids, logits.softmax(-1).bfloat16())


def experts(tokens: int, hidden: int, width: int, count: int, top: int, dtype: str = "bf16") -> Case:
    def trial(block: Block, function: Callable[..., torch.Tensor], *args: Any) -> Trial:
        return Trial(partial(function, *args), partial(check_block, block))

    def ours(block: Block) -> Trial:
        return trial(block, jitkern.moe, block.x, block.gate_up.mT, block.down.mT, block.ids, block.shares)

    def transformers(implementation: str, block: Block) -> Trial:
        return trial(block, through_transformers, implementation, *block)

    def deep_gemm(masked: bool, block: Block) -> Trial:
        return trial(block, composed_experts.run, library("deep_gemm"), masked, *block)

    contenders: dict[str, Callable[[Any], Trial]] = {"jitkern": ours}
    if dtype == "bf16":
        contenders["grouped_mm"] = partial(transformers, "grouped_mm")
        if tokens * top <= _MOST_BATCHED_PAIRS:
            contenders["batched_mm"] = partial(transformers, "batched_mm")
    else:
        contenders["deepgemm"] = partial(deep_gemm, False)
        if tokens <= _MOST_MASKED_TOKENS:
            contenders["dg_masked"] = partial(deep_gemm, True)
    chosen = count * (1 - (1 - top / count) ** tokens)
    nbytes = int(chosen * 3 * hidden * width * ITEM_BYTES[dtype]) + 4 * tokens * hidden
    return Case(nbytes, lambda device: draw_block(device, tokens, hidden, width, count, top, dtype), contenders)


def through_transformers(implementation: str, *block: Any) -> Any:
    x, gate_up, down, ids, shares = block
    module = _experts_class()(SimpleNamespace(_experts_implementation=implementation), gate_up, down)
    return module(x, ids, shares)


def check_block(block: Block, out: torch.Tensor) -> float:
    """Hold evenly spaced tokens, the last included, against float64."""
    if out.isnan().any():
        raise AssertionError("the output holds NaN")
    tokens = sorted({(len(out) - 1) * (i + 1) // _SAMPLED_TOKENS for i in range(_SAMPLED_TOKENS)})

    def one_expert(token: int, expert: int) -> torch.Tensor:
        gate, up = (exact(part(block.gate_up, expert)) @ block.x[token].double()).chunk(2)
        return exact(part(block.down, expert)) @ (functional.silu(gate) * up)

    rows = [block.shares[t].double() @ torch.stack([one_expert(t, e) for e in block.ids[t].tolist()]) for t in tokens]
    return check_close(out[tokens], torch.stack(rows), _FP8_TOLERANCE if isinstance(block.down, jitkern.Fp8) else 0.04)


@cache
def _experts_class() -> Any:
    from transformers.integrations.moe import use_experts_implementation  # takes seconds, so only when it is used

    class Experts(torch.nn.Module):
        def __init__(self, config: Any, gate_up: torch.Tensor, down: torch.Tensor) -> None:
            super().__init__()
            self.num_experts, self.gate_up_proj, self.down_proj, self.act_fn = len(down), gate_up, down, functional.silu

    return use_experts_implementation(Experts)
