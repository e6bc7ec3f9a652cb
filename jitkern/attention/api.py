"""`jitkern.attention`: validate and plan a call once, then only allocate and launch."""

from collections.abc import Callable
from typing import Any

import torch

from jitkern.attention.forward import plan_forward, stored_columns
from jitkern.attention.forward_config import Config
from jitkern.attention.mask import Window
from jitkern.attention.problem import Options, Problem, describe
from jitkern.attention.rows import Strides, dense_strides, strides_in_place
from jitkern.attention.sequences import Bounds
from jitkern.errors import JitkernError
from jitkern.reference import attention as reference
from jitkern.runtime.arguments import check_disjoint, check_tensor, check_writable
from jitkern.runtime.device import Device, Target, resolve
from jitkern.runtime.integers import round_up
from jitkern.runtime.launch import bind
from jitkern.runtime.memo import Memo, signature
from jitkern.runtime.plan import PLANNERS, Plan
from jitkern.runtime.selection import declare_operation
from jitkern.runtime.settings import settings, warm_key

Tensor = torch.Tensor

# Takes q, k, v, out, workspace, and (sinks, *bounds) unless all of those are None. Gives out and LSE.
Call = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, tuple[Any, ...]], tuple[Tensor, Any]]

_calls: Memo[Call] = Memo()
_ABSENT = (None,) * 6


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    q_offset: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    q_lengths: Tensor | None = None,
    k_lengths: Tensor | None = None,
    k_starts: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Any:
    """softmax(q k^T * scale) v, or (out, lse) with `return_lse`.

    q, k and v are [batch, length, heads, dim], or [tokens, heads, dim] with `cu_seqlens_q` and `cu_seqlens_k`.
    A sequence's queries are its rows [:q_lengths], and its keys are its rows [k_starts:k_lengths].
    The causal mask and the inclusive `window=(left, right)` align the last query with the last key, unless `q_offset`
    names the key that query 0 aligns with. A query that sees no key gives zeros, and an LSE of -inf.
    The result always repeats bit for bit; `deterministic` concerns gradients.
    """
    extras: tuple[Any, ...] = ()
    if not (sinks is cu_seqlens_q is cu_seqlens_k is q_lengths is k_lengths is k_starts is None):
        extras = (sinks, cu_seqlens_q, cu_seqlens_k, q_lengths, k_lengths, k_starts)
    key = (
        signature(q),
        signature(k),
        signature(v),
        out is None or signature(out),
        extras and tuple([tensor is None or signature(tensor) for tensor in extras]),
        causal,
        scale,
        tuple(window) if isinstance(window, list) else window,
        softcap,
        q_offset,
        return_lse,
        warm_key(),
    )
    try:
        call = _calls[key]
    except (KeyError, TypeError):  # validation explains an argument that cannot be hashed
        options = Options(causal, scale, window, softcap, q_offset)
        call = _calls.remember(key, _prepare(q, k, v, out, extras or _ABSENT, options, return_lse))
    result = call(q, k, v, out, workspace, extras)
    return result if return_lse else result[0]


def _plan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    sinks: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    **others: Any,
) -> Plan:
    bounds = Bounds(*[others.pop(name, None) for name in Bounds._fields])
    problem = _validate(q, k, v, out, sinks, bounds, Options(**others))
    target = resolve("attention", q.device)[1]
    if target.selection.reference:
        return Plan("attention", problem)
    return plan_forward(problem, _layout(problem, q, k, v, out)[0], target)


def _validate(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, sinks: Tensor | None, bounds: Bounds, options: Options
) -> Problem:
    problem = describe(q, k, v, sinks, bounds, options)
    if out is not None:
        check_writable("out", check_tensor("out", out, (q.dtype,), q.device, problem.out_shape))
    return problem


def _layout(
    problem: Problem, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None
) -> tuple[tuple[Strides, ...], tuple[bool, ...]]:
    """The strides of q, k, v and out as the kernel meets them, and which of them go through a copy."""
    dtype, v_dim = problem.variant.dtype, problem.variant.v_dim
    found = [None if dtype == torch.float32 else strides_in_place(tensor) for tensor in (q, k, v)]
    dense = [dense_strides(tensor, 2 * stored_columns(dtype, tensor.shape[-1])) for tensor in (q, k, v)]
    dense.append(dense_strides(q, round_up(v_dim, 8) * dtype.itemsize))
    found.append(strides_in_place(out) if out is not None else None if v_dim % 8 else dense[-1])
    return tuple([own or copy for own, copy in zip(found, dense, strict=True)]), tuple([not own for own in found])


def _prepare(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, extras: tuple[Any, ...], options: Options, return_lse: bool
) -> Call:
    problem = _validate(q, k, v, out, extras[0], Bounds(*extras[1:]), options)
    device, target = resolve("attention", q.device)
    if device is None:
        call = _reference_call(options)
    else:
        call = _kernel_call(problem, *_layout(problem, q, k, v, out), device, target, q.device, return_lse)
    if not settings().check or q.is_meta:
        return call

    def checked(*arguments: Any) -> tuple[Tensor, Any]:
        Bounds(*arguments[-1][1:]).check_values(problem.q_rows, problem.k_rows)
        return call(*arguments)

    return checked


def _check_apart(out: Tensor, q: Tensor, k: Tensor, v: Tensor, extras: tuple[Any, ...]) -> None:
    check_disjoint("out", out, dict(zip(("q", "k", "v", "sinks", *Bounds._fields), (q, k, v, *extras), strict=False)))


def _reference_call(options: Options) -> Call:
    def call(q: Tensor, k: Tensor, v: Tensor, out: Any, workspace: Any, extras: tuple[Any, ...]) -> tuple[Tensor, Any]:
        if out is not None:
            _check_apart(out, q, k, v, extras)
        tensors = dict(zip(("sinks", *Bounds._fields), extras, strict=False))
        result, lse = reference.attention(q, k, v, **options._asdict(), **tensors)
        return result if out is None else out.copy_(result), lse

    return call


def _kernel_call(
    problem: Problem,
    strides: tuple[Strides, ...],
    copied: tuple[bool, ...],
    device: Device,
    target: Target,
    where: torch.device,
    return_lse: bool,
) -> Call:
    plan = plan_forward(problem, strides, target)
    launches = [bind(launch, device) for launch in plan.launches]
    scratch = plan.workspace if plan.workspace.size else None
    dtype, v_dim, lse_shape = problem.variant.dtype, problem.variant.v_dim, problem.lse_shape
    padded_shape = (*problem.out_shape[:-1], round_up(v_dim, 8))
    copies_inputs, copies_out = any(copied[:3]), copied[3]

    def call(q: Tensor, k: Tensor, v: Tensor, out: Any, workspace: Any, extras: tuple[Any, ...]) -> tuple[Tensor, Any]:
        if torch.is_grad_enabled() and (
            q.requires_grad or k.requires_grad or v.requires_grad or _needs_grad(out, extras)
        ):
            raise JitkernError(
                "attention's kernels have no backward pass yet, but an argument requires grad; "
                "use torch.no_grad(), or JITKERN_KERNEL=attention=reference"
            )
        if out is not None:
            _check_apart(out, q, k, v, extras)
        if copies_inputs:
            q, k, v = (_readable(x) if copy else x for x, copy in zip((q, k, v), copied, strict=False))
        result = torch.empty(*padded_shape, dtype=dtype, device=where) if out is None or copies_out else out
        lse = torch.empty(*lse_shape, dtype=torch.float32, device=where) if return_lse else None
        counter = scratch.obtain(where, workspace) if scratch else None
        sinks, *bounds = 0, 0, 0, 0, 0, 0
        if extras:
            dense = [tensor if tensor is None else tensor.contiguous() for tensor in extras]
            sinks, *bounds = (0 if tensor is None else tensor.data_ptr() for tensor in dense)
        addresses = (
            q.data_ptr(),
            k.data_ptr(),
            v.data_ptr(),
            result.data_ptr(),
            0 if lse is None else lse.data_ptr(),
            sinks,
            0 if counter is None else counter.data_ptr(),
            *bounds,
            0,
        )
        for launch in launches:
            launch(addresses)
        if copies_out:
            result = result[..., :v_dim].contiguous() if out is None else out.copy_(result[..., :v_dim])
        return result, lse

    return call


def _needs_grad(out: Tensor | None, extras: tuple[Any, ...]) -> bool:
    return (out is not None and out.requires_grad) or (
        bool(extras) and extras[0] is not None and extras[0].requires_grad
    )


def _readable(tensor: Tensor) -> Tensor:
    """A dense copy that TMA can read, padded with zeros. float32 becomes its bfloat16 rounding beside the rest."""
    *outer, dim = tensor.shape
    columns = stored_columns(tensor.dtype, dim)
    if not tensor.numel():  # never read, but a tensor map needs an address
        return tensor.new_empty(columns)
    if tensor.dtype != torch.float32:
        copy = tensor.new_zeros(*outer, columns) if columns > dim else tensor.new_empty(*outer, columns)
        copy[..., :dim] = tensor
        return copy
    halves = tensor.new_zeros(*outer, 2, columns // 2, dtype=torch.bfloat16)
    high, low = halves[..., :dim].unbind(-2)
    torch.sub(tensor, high.copy_(tensor), out=low)
    return halves


declare_operation("attention", config=Config)
PLANNERS[attention] = _plan
