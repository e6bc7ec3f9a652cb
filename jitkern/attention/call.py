"""What a warm attention call does: copy what TMA cannot read, allocate, and launch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import increment_version

from jitkern.attention.forward import stored_columns
from jitkern.attention.problem import Options, Problem
from jitkern.attention.rows import Strides, dense_strides, strides_in_place
from jitkern.attention.sequences import Bounds
from jitkern.reference import attention as reference
from jitkern.runtime.arguments import check_disjoint
from jitkern.runtime.integers import round_up
from jitkern.runtime.launch import Bound
from jitkern.runtime.memo import guard
from jitkern.runtime.workspace import Workspace

Tensor = torch.Tensor

# Takes q, k, v, out, workspace and the extras, and gives out and LSE. The extras are () if all of them are None.
Call = Callable[[Tensor, Tensor, Tensor, Any, Any, tuple[Any, ...]], tuple[Tensor, Any]]

# Takes q, k and v alone, and gives out, or None for any call in doubt, which the general path then makes or refuses.
Shortcut = Callable[[Any, Any, Any], Tensor | None]

EXTRAS = ("sinks", *Bounds._fields)


class Layout(NamedTuple):
    """The strides of some tensors as a kernel meets them, and which of them go through a copy."""

    strides: tuple[Strides, ...]
    copied: tuple[bool, ...]


def input_layout(*tensors: Tensor) -> Layout:
    strides, copied = [], []
    for tensor in tensors:
        own = None if tensor.dtype == torch.float32 else strides_in_place(tensor)
        strides.append(own or dense_strides(tensor, 2 * stored_columns(tensor.dtype, tensor.shape[-1])))
        copied.append(own is None)
    return Layout(tuple(strides), tuple(copied))


def layout(problem: Problem, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None) -> Layout:
    (strides, copied), v_dim = input_layout(q, k, v), problem.variant.v_dim
    own = None if out is None else strides_in_place(out)
    out_strides = own or dense_strides(q, round_up(v_dim, 8) * q.itemsize)
    return Layout((*strides, out_strides), (*copied, v_dim % 8 > 0 if out is None else own is None))


def reference_call(options: Options) -> Call:
    def call(q: Tensor, k: Tensor, v: Tensor, out: Any, workspace: Any, extras: tuple[Any, ...]) -> tuple[Tensor, Any]:
        if out is not None:
            _check_apart("out", out, None, q, k, v, *extras)
        result, lse = reference.attention(q, k, v, **options._asdict(), **dict(zip(EXTRAS, extras, strict=False)))
        return result if out is None else out.copy_(result), lse

    return call


def shortcut_for(problem: Problem, launch: Bound, q: Tensor, k: Tensor, v: Tensor) -> Shortcut:
    """For the commonest call: one launch, on tensors read in place, and no other tensor in or out."""
    matches, needs_grad = guard(q, k, v), q.requires_grad or k.requires_grad or v.requires_grad
    (shape, strides), dtype, where = _dense_output(problem), q.dtype, q.device

    def shortcut(q: Any, k: Any, v: Any) -> Tensor | None:
        if not matches(q, k, v) or (needs_grad and torch.is_grad_enabled()):
            return None
        queries, keys, values = q.data_ptr(), k.data_ptr(), v.data_ptr()
        if (queries | keys | values) & 15:
            return None
        out = torch.empty_strided(shape, strides, dtype=dtype, device=where)
        launch((queries, keys, values, out.data_ptr(), 0, 0, 0, 0, 0, 0, 0, 0, 0))
        return out

    return shortcut


def kernel_call(
    problem: Problem, launches: list[Bound], needed: Workspace, placed: Layout, where: torch.device, return_lse: bool
) -> Call:
    scratch = needed if needed.size else None
    dtype, v_dim, lse_shape = problem.variant.dtype, problem.variant.v_dim, problem.lse_shape
    shape, strides = _dense_output(problem)
    copied, copies_inputs, copies_out = placed.copied, any(placed.copied[:3]), placed.copied[3]

    def call(q: Tensor, k: Tensor, v: Tensor, out: Any, workspace: Any, extras: tuple[Any, ...]) -> tuple[Tensor, Any]:
        if out is not None:
            _check_apart("out", out, None, q, k, v, *extras)
            increment_version(out)
        counter = scratch.obtain(where, workspace) if scratch else None
        if counter is not None and workspace is not None:
            _check_apart("workspace", counter[: needed.size], out, q, k, v, *extras)
        if copies_inputs:
            q, k, v = [readable(x) if copy else x for x, copy in zip((q, k, v), copied, strict=False)]
        result = torch.empty_strided(shape, strides, dtype=dtype, device=where) if out is None or copies_out else out
        lse = torch.empty(*lse_shape, dtype=torch.float32, device=where) if return_lse else None
        addresses: tuple[int, ...] = (
            q.data_ptr(),
            k.data_ptr(),
            v.data_ptr(),
            result.data_ptr(),
            0 if lse is None else lse.data_ptr(),
            0 if counter is None else counter.data_ptr(),
            0,
        )
        if extras:
            dense = [None if tensor is None else tensor.contiguous() for tensor in extras]
            addresses += tuple([0 if tensor is None else tensor.data_ptr() for tensor in dense])
        else:
            addresses += (0, 0, 0, 0, 0, 0)
        for launch in launches:
            launch(addresses)
        if copies_out:
            result = (result.new_empty(problem.out_shape) if out is None else out).copy_(result[..., :v_dim])
        return result, lse

    return call


def _dense_output(problem: Problem) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and strides of a new output, whose rows are padded to 16 bytes."""
    columns = round_up(problem.variant.v_dim, 8)
    shape, row = (*problem.out_shape[:-1], columns), problem.heads * columns
    return shape, (problem.q_rows * row, row, columns, 1)[-len(shape) :]


def _check_apart(name: str, written: Tensor, *others: Tensor | None) -> None:
    check_disjoint(name, written, dict(zip(("out", "q", "k", "v", *EXTRAS), others, strict=False)))


def readable(tensor: Tensor) -> Tensor:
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
