"""`jitkern.paged_attention`: validate and plan a call once, then only allocate and launch."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import increment_version

from jitkern.attention.decode_config import DecodeConfig
from jitkern.attention.mask import Window
from jitkern.attention.paged_plan import paged_layout, plan_paged
from jitkern.attention.paged_problem import ADDRESSES, PagedProblem, Tensors, check_values, describe_paged
from jitkern.attention.problem import Options
from jitkern.errors import JitkernError
from jitkern.reference import paged as reference
from jitkern.runtime.arguments import check_disjoint, span
from jitkern.runtime.device import Device, Target, resolve
from jitkern.runtime.launch import bind
from jitkern.runtime.memo import Memo, signature
from jitkern.runtime.plan import PLANNERS, Plan
from jitkern.runtime.record import record
from jitkern.runtime.selection import declare_operation
from jitkern.runtime.settings import settings, warm_key

Tensor = torch.Tensor

# Takes the fields of Tensors, out and workspace, and gives out and LSE.
Call = Callable[[tuple[Any, ...], Any, Any], tuple[Tensor, Any]]

_NEW_OFFSETS, _Q_OFFSETS = ADDRESSES.index("cu_seqlens_new"), ADDRESSES.index("cu_seqlens_q")

_calls: Memo[Call] = Memo()


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    page_table: Tensor | None = None,
    *,
    new_k: Tensor | None = None,
    new_v: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_new: Tensor | None = None,
    k_starts: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Any:
    """`attention` over the keys and values in a cache, or (out, lse) with `return_lse`.

    q is [batch, length, heads, dim], or [tokens, heads, dim] with `cu_seqlens_q`. The caches are
    [pages, page_size, kv_heads, dim], and key j of sequence i lies in page `page_table[i, j // page_size]`. Without a
    table they are [batch, capacity, kv_heads, dim]. `lengths` count the cached keys. `new_k` and `new_v` are first
    written after those, and `lengths` is left as it was. An FP8 cache holds keys divided by `k_scale`, and values
    divided by `v_scale`.
    """
    tensors = (
        *(q, k_cache, v_cache, lengths, page_table, new_k, new_v),
        *(cu_seqlens_q, cu_seqlens_new, k_starts, k_scale, v_scale, sinks),
    )
    key = (
        *[tensor is None or signature(tensor) for tensor in tensors],
        out is None or signature(out),
        causal,
        scale,
        tuple(window) if isinstance(window, list) else window,
        softcap,
        return_lse,
        warm_key(),
    )
    try:
        call = _calls[key]
    except (KeyError, TypeError):  # validation explains an argument that cannot be hashed
        call = _calls.remember(
            key, _prepare(Tensors(*tensors), out, Options(causal, scale, window, softcap), return_lse)
        )
    result = call(tensors, out, workspace)
    return result if return_lse else result[0]


def _plan(
    *tensors: Tensor,
    return_lse: bool = False,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    **others: Any,
) -> Plan:
    given = Tensors(*tensors, **{name: others.pop(name) for name in Tensors._fields if name in others})
    problem = describe_paged(given, out, Options(**others))
    target = resolve("paged_attention", given.q.device)[1]
    if target.selection.reference:
        return Plan("paged_attention", problem)
    return plan_paged(problem, paged_layout(problem, given, out), target)


def _prepare(given: Tensors, out: Tensor | None, options: Options, return_lse: bool) -> Call:
    problem = describe_paged(given, out, options)
    record("paged_attention", problem)
    device, target = resolve("paged_attention", given.q.device)
    call = _reference_call(options) if device is None else _kernel_call(problem, given, out, device, target, return_lse)
    if not settings().check or given.q.is_meta:
        return call

    def checked(tensors: tuple[Any, ...], out: Any, workspace: Any) -> tuple[Tensor, Any]:
        check_values(Tensors(*tensors), problem)
        return call(tensors, out, workspace)

    return checked


def _reference_call(options: Options) -> Call:
    def call(tensors: tuple[Any, ...], out: Any, workspace: Any) -> tuple[Tensor, Any]:
        given = Tensors(*tensors)
        _check_addresses(given, out)
        causal, scale, window, softcap, _ = options
        result, lse = reference.paged_attention(
            **given._asdict(), causal=causal, scale=scale, window=window, softcap=softcap
        )
        return result if out is None else out.copy_(result), lse

    return call


def _kernel_call(
    problem: PagedProblem, given: Tensors, out: Tensor | None, device: Device, target: Target, return_lse: bool
) -> Call:
    layout = paged_layout(problem, given, out)
    plan = plan_paged(problem, layout, target)
    launches = [bind(launch, device) for launch in plan.launches]
    scratch = plan.workspace if plan.workspace.size else None
    where, dtype, latent = given.q.device, given.q.dtype, problem.variant.latent
    out_shape, lse_shape = problem.out_shape, problem.lse_shape
    out_strides = torch.empty(out_shape, device="meta").stride()
    copies_out, appends = "out" in layout.copied, given.new_k is not None
    copied = [name in layout.copied for name in Tensors._fields] if layout.copied - {"out"} else None
    shares_offsets = appends and given.cu_seqlens_new is None
    present = [index for index, tensor in enumerate(given) if tensor is not None]

    # Pairs of a tensor that is written and another, with the distances between their starts at which they may touch.
    spans = {index: span(tensor) for index, tensor in enumerate((*given, out)) if tensor is not None}
    pairs = [(len(given), index) for index in present if out is not None]
    if appends:
        pairs += [(cache, index) for cache in (1, 2) for index in present if index not in (1, 2)]
    reaches = [(written, other, -spans[other], spans[written]) for written, other in pairs]
    # The caches may interleave, so the distance between them that passed the check is remembered.
    _check_addresses(given, out)
    passed = given.v_cache.data_ptr() - given.k_cache.data_ptr()

    def call(tensors: tuple[Any, ...], out: Any, workspace: Any) -> tuple[Tensor, Any]:
        if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in (*tensors, out)):
            raise JitkernError(
                "paged_attention's kernels have no backward pass, but an argument requires grad; "
                "use torch.no_grad(), or JITKERN_KERNEL=paged_attention=reference"
            )
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (*tensors, out)]
        distance = addresses[2] - addresses[1]
        if (distance != passed and (latent or (appends and -spans[2] < distance < spans[1]))) or any(
            low < addresses[other] - addresses[written] < high for written, other, low, high in reaches
        ):
            _check_addresses(Tensors(*tensors), out)
        memory = scratch.obtain(where, workspace) if scratch else None
        if memory is not None and workspace is not None:
            start = memory.data_ptr()
            if any(-size < addresses[index] - start < plan.workspace.size for index, size in spans.items()):
                others = Tensors(*tensors)._asdict() | {"out": out}
                check_disjoint("workspace", memory[: plan.workspace.size], others)
        if copied:
            tensors = tuple([_dense(tensor) if copy else tensor for tensor, copy in zip(tensors, copied, strict=True)])
            addresses[:-1] = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        if shares_offsets:
            addresses[_NEW_OFFSETS] = addresses[_Q_OFFSETS]
        result = out
        if out is None or copies_out:
            result = torch.empty_strided(out_shape, out_strides, dtype=dtype, device=where)
            addresses[-1] = result.data_ptr()
        else:
            increment_version(out)
        if appends:
            increment_version(tensors[1:3])
        lse = torch.empty(*lse_shape, dtype=torch.float32, device=where) if return_lse else None
        complete = (*addresses, 0 if lse is None else lse.data_ptr(), 0 if memory is None else memory.data_ptr(), 0)
        for launch in launches:
            launch(complete)
        return out.copy_(result) if copies_out else result, lse

    return call


def _check_addresses(given: Tensors, out: Tensor | None) -> None:
    """What may differ between two calls whose tensors look alike."""
    latent = describe_paged(given, out, Options()).variant.latent
    inputs = given._asdict()
    if out is not None:
        check_disjoint("out", out, inputs)
    if given.new_k is not None:
        k_cache, v_cache = inputs.pop("k_cache"), inputs.pop("v_cache")
        check_disjoint("k_cache", k_cache, inputs if latent else inputs | {"v_cache": v_cache})
        check_disjoint("v_cache", v_cache, inputs)


def _dense(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


declare_operation("paged_attention", config=DecodeConfig)
PLANNERS[paged_attention] = _plan
