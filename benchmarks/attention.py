"""The suites `attention` and `varlen`, other shapes beside cuDNN, and what an attention call costs on the host."""

import json
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import jitkern
from benchmarks import attention_backward, timing
from benchmarks.case import Case, Trial, check_close
from benchmarks.host import Figures, in_new_processes
from jitkern.compat import flash_attn, flash_attn_interface
from jitkern.reference import attention as reference

_SAMPLED_ROWS = 48
_CALLS, _BATCHES = 200, 15

# Shapes that peers.csv does not hold: batch, length, heads, kv_heads, dim, causal, and then v_dim and window.
OTHER_SHAPES = (
    (4, 4096, 16, 16, 72, False),
    (4, 4096, 16, 16, 80, False),
    (4, 4096, 16, 16, 96, True),
    (2, 4096, 32, 32, 192, True, 128),
    (2, 8192, 32, 16, 128, True, None, 1024),
    (2, 8192, 64, 8, 64, True, None, 128),
    (32, 512, 16, 16, 256, True),
    (256, 197, 12, 12, 64, False),
    (64, 512, 12, 12, 64, False),
    (64, 577, 16, 16, 64, False),
    (32, 729, 16, 16, 72, False),
)


def attention(direction: str, **shape: Any) -> Case:
    return (batched if direction == "fwd" else attention_backward.batched)(**shape)


def batched(
    batch: int,
    length: int,
    heads: int,
    kv_heads: int,
    dim: int,
    causal: bool,
    v_dim: int | None = None,
    window: int | None = None,
) -> Case:
    shapes = (heads, dim), (kv_heads, dim), (kv_heads, v_dim or dim)
    options: dict[str, Any] = {"causal": causal, "window": window and (window - 1, 0)}

    def inputs(device: torch.device) -> Any:
        return [torch.randn(batch, length, *shape, dtype=torch.bfloat16, device=device) for shape in shapes]

    def trial(call: Callable[[], Any], operands: Any) -> Trial:
        return Trial(call, lambda out: _check(out[-1], *[x[-1] for x in operands], **options))

    def ours(operands: Any) -> Trial:
        return trial(partial(jitkern.attention, *operands, **options), operands)

    def sdpa(backend: SDPBackend, operands: Any) -> Trial:
        def call() -> torch.Tensor:
            with sdpa_kernel(backend):
                q, k, v = (x.transpose(1, 2) for x in operands)
                return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2)

        return trial(call, operands)

    def flash(operands: Any) -> Trial:
        return trial(lambda: _flash(operands, None, length, causal, window), operands)

    contenders: dict[str, Callable[[Any], Trial]] = {
        "jitkern": ours,
        "cudnn": partial(sdpa, SDPBackend.CUDNN_ATTENTION),
        "fa2": flash,
    }
    if window:
        del contenders["cudnn"]  # torch gives it a window only as a dense mask
    if v_dim:
        del contenders["fa2"]
    return Case(2 * batch * length * (heads + kv_heads) * (dim + (v_dim or dim)), inputs, contenders)


def varlen(direction: str, lengths: Sequence[int], heads: int, kv_heads: int, dim: int, causal: bool) -> Case:
    if direction == "bwd":
        return attention_backward.varlen(lengths, heads, kv_heads, dim, causal)
    edges = [0, *accumulate(lengths)]
    longest = lengths.index(max(lengths))
    rows = slice(edges[longest], edges[longest + 1])

    def inputs(device: torch.device) -> Any:
        operands = [
            torch.randn(edges[-1], h, dim, dtype=torch.bfloat16, device=device) for h in (heads, *[kv_heads] * 2)
        ]
        return *operands, torch.tensor(edges, dtype=torch.int32, device=device)

    def trial(call: Callable[[], Any], operands: Any) -> Trial:
        return Trial(call, lambda out: _check(out[rows], *[x[rows] for x in operands[:3]], causal=causal))

    def ours(operands: Any) -> Trial:
        *qkv, offsets = operands
        return trial(
            partial(jitkern.attention, *qkv, causal=causal, cu_seqlens_q=offsets, cu_seqlens_k=offsets), operands
        )

    def flash(operands: Any) -> Trial:
        return trial(lambda: _flash(operands[:3], operands[3], max(lengths), causal, None), operands)

    return Case(4 * edges[-1] * (heads + kv_heads) * dim, inputs, {"jitkern": ours, "fa2": flash})


def other_shapes() -> Figures:
    """GPU microseconds, and the best peer's over jitkern's."""
    for shape in OTHER_SHAPES:
        case = batched(*shape)
        sets = [case.inputs(torch.device("cuda")) for _ in range(timing.input_sets(case.nbytes))]
        trials = {name: [contender(inputs) for inputs in sets] for name, contender in case.contenders.items()}
        for first, *_ in trials.values():
            first.check(first.call())
        times = timing.time_in_turns({name: [trial.call for trial in group] for name, group in trials.items()})
        best = min(microseconds for name, microseconds in times.items() if name != "jitkern")
        yield f"attention {shape} (µs)", {**times, "ratio": best / times["jitkern"]}


def host_costs() -> Figures:
    """A warm call beside SDPA's, with one length and with a new one each time, and first calls in a new process."""
    qkv = [torch.randn(1, _CALLS * _BATCHES, 2, 128, dtype=torch.bfloat16, device="cuda") for _ in range(3)]
    warm, ours = [[128] * _CALLS] * _BATCHES, partial(_bound, jitkern.attention)
    unseen = [range(1 + start, 1 + _CALLS * _BATCHES, _BATCHES) for start in range(_BATCHES)]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # cuDNN would build a plan for each length
        yield "attention, length never seen before (µs)", _time_on_host(ours, qkv, unseen)
        yield f"attention, length cycles over {_CALLS} values (µs)", _time_on_host(ours, qkv, unseen[:1] * _BATCHES)
    for backend in SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION:
        with sdpa_kernel(backend):
            yield f"attention, warm call beside {backend.name} (µs)", _time_on_host(ours, qkv, warm)
    calls: dict[str, Callable[..., Callable[[], Any]]] = {
        "attention": ours,
        "attention with out=": lambda *qkv: partial(ours(*qkv), out=torch.empty_like(qkv[0])),
        "attention with LSE": lambda *qkv: partial(ours(*qkv), return_lse=True),
        "FlashAttention-2's flash_attn_func": partial(_bound, flash_attn.flash_attn_func),
        "FlashAttention-3's flash_attn_func": partial(_bound, flash_attn_interface.flash_attn_func),
        "FlashAttention-2's flash_attn_varlen_func": partial(_packed, flash_attn.flash_attn_varlen_func),
        "FlashAttention-3's flash_attn_varlen_func": partial(_packed, flash_attn_interface.flash_attn_varlen_func),
    }
    for name, call in calls.items():
        yield f"{name}, warm call beside the default SDPA (µs)", _time_on_host(call, qkv, warm)
    yield from in_new_processes(__name__, "attention, first calls by head dim")


def _bound(function: Callable[..., Any], *arguments: Any) -> partial[Any]:
    return partial(function, *arguments, causal=True)


def _packed(function: Callable[..., Any], q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> partial[Any]:
    length = q.shape[1]
    offsets = torch.tensor([0, length], dtype=torch.int32, device=q.device)
    return _bound(function, q[0], k[0], v[0], offsets, offsets, length, length)


def _time_on_host(
    call_on: Callable[..., Callable[[], Any]], qkv: Sequence[torch.Tensor], batches: Sequence[Sequence[int]]
) -> dict[str, float]:
    """Views are made beforehand, so SDPA is not charged for its transposes."""
    ours, sdpa = {}, {}
    for length in set().union(*batches):
        q, k, v = (x[:, :length] for x in qkv)
        ours[length] = call_on(q, k, v)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        sdpa[length] = partial(scaled_dot_product_attention, q, k, v, is_causal=True)
    times = timing.time_on_host(
        {name: [[calls[n] for n in batch] for batch in batches] for name, calls in (("jitkern", ours), ("sdpa", sdpa))}
    )
    return {**times, "ratio": times["sdpa"] / times["jitkern"]}


def _flash(qkv: Any, offsets: Any, longest: int, causal: bool, window: int | None) -> Any:
    """The FlashAttention-2 inside torch."""
    sides = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    forward = torch.ops.aten._flash_attention_forward
    return forward(*qkv, offsets, offsets, longest, longest, 0.0, causal, False, **sides)[0]


def _check(out: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> float:
    """Check a run of rows from the middle of one sequence."""
    start = len(q) * 5 // 8
    rows = slice(start, start + _SAMPLED_ROWS)
    exact, _ = reference.attention(*[x[None].double() for x in (q[rows], k, v)], q_offset=start, **options)
    return check_close(out[rows], exact[0])


def _first_call(dim: int) -> float:
    q, k, v = batched(2, 1024, 8, 2, dim, True).inputs(torch.device("cuda"))
    torch.cuda.synchronize()
    start = time.perf_counter()
    out = jitkern.attention(q, k, v, causal=True)
    torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    _check(out[0], q[0], k[0], v[0], causal=True)
    return elapsed * 1e3


if __name__ == "__main__":
    print(json.dumps({dim: _first_call(dim) for dim in (256, 128, 64)}))
