"""The backward cases of the suites `attention` and `varlen`, other shapes beside cuDNN, and what determinism costs."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import jitkern
from benchmarks import timing
from benchmarks.case import Case, Trial, check_close, workloads
from benchmarks.host import Figures
from jitkern.reference import attention as reference

# Shapes that peers.csv does not hold: batch, length, heads, kv_heads, dim, causal, and then v_dim and window.
OTHER_SHAPES = (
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
    shapes = (heads, v_dim or dim), (heads, dim), (kv_heads, dim), (kv_heads, v_dim or dim)
    options: dict[str, Any] = {"causal": causal, "window": window and (window - 1, 0)}

    def inputs(device: torch.device) -> Any:
        return [torch.randn(batch, length, *shape, dtype=torch.bfloat16, device=device) for shape in shapes]

    def trial(make: Callable[[Any], Callable[[], Any]], operands: Any) -> Trial:
        return Trial(make(operands), partial(_check, operands, -1, options))

    makers: dict[str, Callable[[Any], Callable[[], Any]]] = {"jitkern": partial(_ours, **options)}
    if not window:  # torch gives cuDNN a window only as a dense mask
        makers["cudnn"] = partial(_cudnn, causal=causal)
    if not v_dim:
        makers["fa2"] = partial(_flash, offsets=None, longest=length, causal=causal, window=window)
    nbytes = 4 * batch * length * (heads + kv_heads) * (dim + (v_dim or dim))
    return Case(nbytes, inputs, {name: partial(trial, make) for name, make in makers.items()})


def varlen(lengths: Sequence[int], heads: int, kv_heads: int, dim: int, causal: bool) -> Case:
    edges, longest = [0, *accumulate(lengths)], lengths.index(max(lengths))
    rows = slice(edges[longest], edges[longest + 1])

    def inputs(device: torch.device) -> Any:
        shapes = [(edges[-1], count, dim) for count in (heads, heads, kv_heads, kv_heads)]
        operands = [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes]
        return operands, torch.tensor(edges, dtype=torch.int32, device=device)

    def trial(ours: bool, given: Any) -> Trial:
        operands, offsets = given
        if ours:
            call = _ours(operands, causal=causal, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
        else:
            call = _flash(operands, offsets, max(lengths), causal, None)
        return Trial(call, partial(_check, operands, rows, {"causal": causal}))

    contenders = {"jitkern": partial(trial, True), "fa2": partial(trial, False)}
    return Case(8 * edges[-1] * (heads + kv_heads) * dim, inputs, contenders)


def other_shapes() -> Figures:
    """GPU microseconds, and the best peer's over jitkern's."""
    for shape in OTHER_SHAPES:
        times = _time(batched(*shape))
        best = min(microseconds for name, microseconds in times.items() if name != "jitkern")
        yield f"attention backward {shape} (µs)", {**times, "ratio": best / times["jitkern"]}


def determinism() -> Figures:
    """GPU microseconds with and without `deterministic`, and the first over the second."""
    for workload in (*workloads("attention"), *workloads("varlen")):
        spec = dict(workload.spec)
        if spec.pop("direction") == "bwd":
            case = (varlen if "lengths" in spec else batched)(**spec)
            ours = case.contenders["jitkern"]
            times = _time(case._replace(contenders={"jitkern": ours, "deterministic": partial(_deterministic, ours)}))
            yield f"{workload.label} (µs)", {**times, "cost": times["deterministic"] / times["jitkern"]}


def _time(case: Case) -> dict[str, float]:
    torch.cuda.empty_cache()  # of earlier cases' graphs, which a capture cannot reclaim
    with torch.cuda.stream(timing.side_stream()):
        sets = [case.inputs(torch.device("cuda")) for _ in range(timing.input_sets(case.nbytes))]
        trials = {name: [contender(inputs) for inputs in sets] for name, contender in case.contenders.items()}
        for first, *_ in trials.values():
            first.check(first.call())
        return timing.time_in_turns({name: [trial.call for trial in group] for name, group in trials.items()})


def _ours(operands: Any, **options: Any) -> Callable[[], Any]:
    results = jitkern.attention(*operands[1:], return_lse=True, **options)
    return partial(jitkern.attention_backward, *operands, *results, **options)


def _deterministic(contender: Callable[[Any], Trial], inputs: Any) -> Trial:
    call, check = contender(inputs)
    return Trial(partial(call, deterministic=True), check)  # type: ignore[call-arg]


def _cudnn(operands: Any, causal: bool) -> Callable[[], Any]:
    q, k, v = leaves = [x.detach().requires_grad_() for x in operands[1:]]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out = scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=True).transpose(1, 2)
    return partial(torch.autograd.grad, out, leaves, operands[0], retain_graph=True)


def _flash(operands: Any, offsets: Any, longest: int, causal: bool, window: int | None) -> Callable[[], Any]:
    """The FlashAttention-2 inside torch."""
    sides = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    common = offsets, offsets, longest, longest, 0.0, causal
    out, lse, *generator, _ = torch.ops.aten._flash_attention_forward(*operands[1:], *common, False, **sides)
    return partial(torch.ops.aten._flash_attention_backward, *operands, out, lse, *common, *generator, **sides)


def _check(operands: Any, sequence: int | slice, options: dict[str, Any], gradients: Any) -> float:
    """Check the third quarter of one sequence's rows, for the last KV head."""
    group = operands[1].shape[-2] // operands[2].shape[-2]
    heads = group, group, 1, 1
    dout, q, k, v = (x[sequence][None, :, -count:].double() for x, count in zip(operands, heads, strict=True))
    exact = reference.attention_backward(dout, q, k, v, *reference.attention(q, k, v, **options), **options)
    rows = slice(q.shape[1] // 2, q.shape[1] * 3 // 4)
    return max(
        check_close(ours[sequence][rows, -count:], wanted[0, rows], tolerance=0.05)
        for ours, wanted, count in zip(gradients, exact, heads[1:], strict=True)
    )
