"""The suites `attention` and `varlen`, forward and backward, other shapes beside cuDNN, and what determinism costs."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import jitkern
from benchmarks import timing
from benchmarks.case import OURS, Case, Trial, check_close, workloads
from benchmarks.host import Figures
from jitkern.compat import flash_attn_interface
from jitkern.reference import attention as reference

Tensor = torch.Tensor
Call = Callable[[], Any]

_SAMPLED_ROWS = 48

# Shapes that peers.csv does not hold: batch, length, heads, kv_heads, dim, causal, and then v_dim and window.
FORWARD_SHAPES = (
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
BACKWARD_SHAPES = (
    (4, 4096, 16, 16, 80, False),
    (4, 4096, 16, 16, 96, True),
    (2, 4096, 32, 32, 192, True, 128),
    (16, 1024, 8, 4, 256, True),
    (2, 8192, 32, 16, 128, True, None, 1024),
    (2, 8192, 64, 8, 64, True, None, 128),
    (1, 4096, 8, 1, 128, True),
    (1, 4096, 32, 4, 128, True),
    (1, 1024, 16, 2, 128, False),
    (1, 2048, 8, 1, 256, True),
    (8, 1024, 12, 12, 64, True),
    (256, 197, 12, 12, 64, False),
    (64, 512, 12, 12, 64, False),
    (32, 729, 16, 16, 72, False),
)


class Inputs(NamedTuple):
    qkv: Sequence[Tensor]
    dout: Tensor | None  # for a backward case
    offsets: Tensor | None  # for a packed one
    longest: int
    causal: bool
    window: tuple[int, int] | None


def attention(
    direction: str,
    batch: int,
    length: int,
    heads: int,
    kv_heads: int,
    dim: int,
    causal: bool,
    v_dim: int | None = None,
    window: int | None = None,
) -> Case:
    return _case(direction, False, [length] * batch, heads, kv_heads, dim, v_dim or dim, causal, window)


def varlen(direction: str, lengths: Sequence[int], heads: int, kv_heads: int, dim: int, causal: bool) -> Case:
    return _case(direction, True, lengths, heads, kv_heads, dim, dim, causal, None)


def other_shapes(direction: str) -> Figures:
    """GPU microseconds, and the best peer's over jitkern's."""
    for shape in FORWARD_SHAPES if direction == "fwd" else BACKWARD_SHAPES:
        times = _time(attention(direction, *shape))
        best = min(microseconds for name, microseconds in times.items() if name not in OURS)
        yield f"attention {direction} {shape} (µs)", {**times, "ratio": best / times["jitkern"]}


def determinism() -> Figures:
    """GPU microseconds of the backward with and without `deterministic`, and the first over the second."""
    for workload in (*workloads("attention"), *workloads("varlen")):
        if workload.spec["direction"] == "bwd":
            case = (varlen if workload.suite == "varlen" else attention)(**workload.spec)
            ours = case.contenders["jitkern"]
            times = _time(case._replace(contenders={"jitkern": ours, "deterministic": partial(_deterministic, ours)}))
            yield f"{workload.label} (µs)", {**times, "cost": times["deterministic"] / times["jitkern"]}


def _case(
    direction: str,
    packed: bool,
    lengths: Sequence[int],
    heads: int,
    kv_heads: int,
    dim: int,
    v_dim: int,
    causal: bool,
    window: int | None,
) -> Case:
    backward, edges, longest = direction == "bwd", [0, *accumulate(lengths)], max(lengths)
    rows, index = (edges[-1],) if packed else (len(lengths), longest), lengths.index(longest)
    checked = slice(edges[index], edges[index + 1]) if packed else -1

    def inputs(device: torch.device) -> Inputs:
        randn = partial(torch.randn, *rows, dtype=torch.bfloat16, device=device)
        qkv = randn(heads, dim), randn(kv_heads, dim), randn(kv_heads, v_dim)
        offsets = torch.tensor(edges, dtype=torch.int32, device=device) if packed else None
        sides = (window - 1, 0) if window else None
        return Inputs(qkv, randn(heads, v_dim) if backward else None, offsets, longest, causal, sides)

    def trial(make: Callable[[Inputs], Call], given: Inputs) -> Trial:
        return Trial(make(given), partial(_check_gradients if backward else _check_output, given, checked))

    makers: dict[str, Callable[[Inputs], Call]] = {"jitkern": _ours, "compat": partial(_through_autograd, _compat)}
    if not (packed or window):  # torch gives cuDNN a window only as a dense mask
        makers["cudnn"] = partial(_through_autograd, _cudnn)
    if v_dim == dim:
        makers["fa2"] = _flash
    nbytes = 2 * (1 + backward) * edges[-1] * (heads + kv_heads) * (dim + v_dim)
    return Case(nbytes, inputs, {name: partial(trial, make) for name, make in makers.items()})


def _time(case: Case) -> dict[str, float]:
    with torch.cuda.stream(timing.side_stream()):
        sets = case.input_sets()
        trials = {name: [contender(inputs) for inputs in sets] for name, contender in case.contenders.items()}
        for first, *_ in trials.values():
            first.check(first.call())
        return timing.time_in_turns({name: [trial.call for trial in group] for name, group in trials.items()})


def _ours(given: Inputs) -> Call:
    qkv, dout, offsets, _, causal, window = given
    options: dict[str, Any] = {"causal": causal, "window": window, "cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    forward = partial(jitkern.attention, *qkv, **options)
    if dout is None:
        return forward
    return partial(jitkern.attention_backward, dout, *qkv, *forward(return_lse=True), **options)


def _deterministic(contender: Callable[[Any], Trial], given: Inputs) -> Trial:
    call, check = contender(given)
    return Trial(partial(call, deterministic=True), check)  # type: ignore[call-arg]


def _through_autograd(forward: Callable[..., Any], given: Inputs) -> Call:
    if given.dout is None:
        return partial(forward, given, *given.qkv)
    leaves = [x.detach().requires_grad_() for x in given.qkv]
    return partial(torch.autograd.grad, forward(given, *leaves), leaves, given.dout, retain_graph=True)


def _compat(given: Inputs, q: Tensor, k: Tensor, v: Tensor) -> Any:
    _, _, offsets, longest, causal, window = given
    options: dict[str, Any] = {"causal": causal, "window_size": window or (-1, -1)}
    if offsets is None:
        return flash_attn_interface.flash_attn_func(q, k, v, **options)
    return flash_attn_interface.flash_attn_varlen_func(q, k, v, offsets, offsets, longest, longest, **options)


def _cudnn(given: Inputs, *qkv: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in qkv)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=given.causal, enable_gqa=True).transpose(1, 2)


def _flash(given: Inputs) -> Call:
    """The FlashAttention-2 inside torch."""
    qkv, dout, offsets, longest, causal, window = given
    sides = {"window_size_left": window[0], "window_size_right": window[1]} if window else {}
    common = offsets, offsets, longest, longest, 0.0, causal
    forward = partial(torch.ops.aten._flash_attention_forward, *qkv, *common, False, **sides)
    if dout is None:
        return lambda: forward()[0]
    out, lse, *generator, _ = forward()
    return partial(torch.ops.aten._flash_attention_backward, dout, *qkv, out, lse, *common, *generator, **sides)


def _check_output(given: Inputs, sequence: int | slice, out: Tensor) -> float:
    """Check a run of rows from the middle of one sequence."""
    q, k, v = (x[sequence][None] for x in given.qkv)
    start = given.longest * 5 // 8
    rows = slice(start, start + _SAMPLED_ROWS)
    operands = q[:, rows].double(), k.double(), v.double()
    exact, _ = reference.attention(*operands, q_offset=start, causal=given.causal, window=given.window)
    return check_close(out[sequence][rows], exact[0])


def _check_gradients(given: Inputs, sequence: int | slice, gradients: Sequence[Tensor]) -> float:
    """Check the third quarter of one sequence's rows, for the last KV head."""
    operands: Any = (given.dout, *given.qkv)
    options: dict[str, Any] = {"causal": given.causal, "window": given.window}
    group = operands[1].shape[-2] // operands[2].shape[-2]
    heads = group, group, 1, 1
    dout, q, k, v = (x[sequence][None, :, -count:].double() for x, count in zip(operands, heads, strict=True))
    exact = reference.attention_backward(dout, q, k, v, *reference.attention(q, k, v, **options), **options)
    rows = slice(given.longest // 2, given.longest * 3 // 4)
    return max(
        check_close(ours[sequence][rows, -count:], wanted[0, rows], tolerance=0.05)
        for ours, wanted, count in zip(gradients, exact, heads[1:], strict=True)
    )
