"""jitkern.grouped_gemm on stacked tensors, whose groups are told by a table on the device."""

from collections.abc import Sequence
from typing import Any, overload

import torch

from jitkern.errors import JitkernError, refuse_gradients
from jitkern.fp8 import SCALE_BLOCK, Fp8
from jitkern.gemm.call import Call, KernelCall, Product, by_slot, matrix_signature, reference_call
from jitkern.gemm.config import Config
from jitkern.gemm.cost import rounded
from jitkern.gemm.lists import listed_gemm, plan_listed
from jitkern.gemm.mixed import needs_quantizing, plan_with_quantize, result_dtype
from jitkern.gemm.operands import Matrix, read_operands, read_output
from jitkern.gemm.problem import Grouping, Load, Order, Problem, Traits
from jitkern.quantize import quantize
from jitkern.reference import gemm as reference
from jitkern.runtime.arguments import check_tensor
from jitkern.runtime.checks import check_offsets, check_range
from jitkern.runtime.device import resolve
from jitkern.runtime.integers import ceil_div
from jitkern.runtime.memo import Memo, signature
from jitkern.runtime.plan import PLANNERS, Plan
from jitkern.runtime.record import record
from jitkern.runtime.selection import declare_operation
from jitkern.runtime.settings import settings, warm_key

_calls: Memo[Call] = Memo()

# The table's name and the dimensions of a and b, for each form.
_FORMS = {
    ("offsets", 2, 3): Grouping.offsets,
    ("offsets", 2, 2): Grouping.depth,
    ("counts", 3, 3): Grouping.counts,
    ("spans", 2, 3): Grouping.spans,
    (None, 3, 3): Grouping.batch,
}


@overload
def grouped_gemm(a: Matrix, b: Matrix, offsets: torch.Tensor | None = None, **options: Any) -> torch.Tensor: ...
@overload
def grouped_gemm(a: Sequence[Matrix], b: Sequence[Matrix], **options: Any) -> Any: ...
def grouped_gemm(  # type: ignore[misc]
    a: Any,
    b: Any,
    offsets: torch.Tensor | None = None,
    *,
    counts: torch.Tensor | None = None,
    spans: torch.Tensor | None = None,
    expected_rows: int | None = None,
    out: Any = None,
    accumulate: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """Many products in one launch. Tables are int32 tensors on the device.

    - a [ΣM, K], b [G, K, N], with end `offsets` along M. Rows past the last offset come back zero.
    - The same with `spans` [S, 3] of (first row, end row, group). Rows outside them are left untouched.
    - a [G, M, K], b [G, K, N], with `counts` valid rows each. The other rows are left untouched.
    - a [M, ΣK], b [ΣK, N], with end `offsets` along K; the result is [G, M, N]. In FP8, each offset is a
      multiple of 128 or all of ΣK.
    - Lists of independent problems; the result is a list, or `out` if that is one [G, M, N] tensor.

    `expected_rows`, the typical rows of a group, is only a hint for choosing tiles.
    """
    name, table = _the_table(a, offsets, counts, spans)
    if isinstance(a, list | tuple):
        return listed_gemm(a, b, out, accumulate, out_dtype)
    key = (
        matrix_signature(a),
        matrix_signature(b),
        name,
        signature(table),
        signature(out),
        expected_rows,
        accumulate,
        out_dtype,
        warm_key(),
    )
    try:
        call = _calls[key]
    except (KeyError, TypeError):
        call = _calls.remember(key, _prepare(a, b, name, table, expected_rows, out, accumulate, out_dtype))
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad or (out is not None and out.requires_grad)):
        raise refuse_gradients("grouped_gemm")
    return call(a, b, None, table, out)


def _plan(
    a: Any,
    b: Any,
    offsets: torch.Tensor | None = None,
    *,
    counts: torch.Tensor | None = None,
    spans: torch.Tensor | None = None,
    expected_rows: int | None = None,
    out: Any = None,
    accumulate: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Plan:
    name, table = _the_table(a, offsets, counts, spans)
    if isinstance(a, list | tuple):
        return plan_listed(a, b, out, accumulate, out_dtype)
    if needs_quantizing(a, b) and len(b.shape) == 3:
        options = {"expected_rows": expected_rows, "out": out, "accumulate": accumulate, "out_dtype": out_dtype}
        return plan_with_quantize(_plan, a, b, offsets=offsets, counts=counts, spans=spans, **options)
    product = _validate(a, b, name, table, expected_rows, out, accumulate, out_dtype)
    return product.plan(resolve("grouped_gemm", product.a.device)[1])


def _the_table(a: object, offsets: Any, counts: Any, spans: Any) -> tuple[str | None, Any]:
    if (offsets is not None) + (counts is not None) + (spans is not None) + isinstance(a, list | tuple) > 1:
        raise JitkernError("grouped_gemm takes only one of offsets, counts, spans, and lists of operands")
    if offsets is not None:
        return "offsets", offsets
    if counts is not None:
        return "counts", counts
    return (None, None) if spans is None else ("spans", spans)


def _prepare(
    a: Any, b: Any, name: str | None, table: Any, expected_rows: Any, out: Any, accumulate: bool, out_dtype: Any
) -> Call:
    if needs_quantizing(a, b) and len(b.shape) == 3:
        options = {
            "expected_rows": expected_rows,
            "accumulate": accumulate,
            "out_dtype": result_dtype(a, out, out_dtype),
        }
        return lambda a, b, _, table, out: grouped_gemm(
            quantize(a), b, out=out, **options, **{name or "offsets": table}
        )
    product = _validate(a, b, name, table, expected_rows, out, accumulate, out_dtype)
    record("grouped_gemm", product.problem)
    device, target = resolve("grouped_gemm", product.a.device)

    def in_torch(a: Matrix, b: Matrix, _: None, table: torch.Tensor, out: torch.Tensor) -> None:
        if name is None:
            reference.gemm(a, b, out, accumulate=accumulate)
        else:
            reference.grouped_gemm(a, b, out, **{name: table}, accumulate=accumulate)

    if device is not None and (plan := product.plan(target)).launches:
        call: Call = KernelCall(product, plan, device, by_slot(a, b, None, table), out)
    else:
        call = reference_call(product, in_torch)
    checked = settings().check and name is not None and not table.is_meta
    if name is None or (table.is_contiguous() and not checked):
        return call
    problem = product.problem

    def careful_call(a: Matrix, b: Matrix, _: Any, table: Any, out: torch.Tensor | None) -> torch.Tensor:
        if checked:
            _check_table(problem, table)
        return call(a, b, None, table.contiguous(), out)

    return careful_call


def _check_table(problem: Problem, table: torch.Tensor) -> None:
    match problem.traits.grouping:
        case Grouping.offsets:
            check_offsets("offsets", table, problem.m)
        case Grouping.depth:
            check_offsets("offsets", table, problem.k, SCALE_BLOCK if problem.traits.scaled else 1)
        case Grouping.counts:
            check_range("counts", table, 0, problem.m)
        case Grouping.spans:
            check_range("spans", table[:, :2], 0, problem.m)
            check_range("the groups of spans", table[:, 2] * (table[:, 1] > table[:, 0]), 0, problem.b.batches - 1)


def _validate(
    a: Any, b: Any, name: str | None, table: Any, expected_rows: Any, out: Any, accumulate: bool, out_dtype: Any
) -> Product:
    ranks = [len(x.shape) if isinstance(x, torch.Tensor | Fp8) else type(x).__name__ for x in (a, b)]
    grouping = _FORMS.get((name, *ranks))  # type: ignore[arg-type]
    if grouping is None:
        raise JitkernError(
            "grouped_gemm takes a and b of 2 and 3 dimensions with offsets or spans, 2 and 2 with offsets, 3 and 3 "
            f"with counts, or two lists; got {ranks[0]} and {ranks[1]} with {name or 'no table'}"
        )
    if expected_rows is not None and not (isinstance(expected_rows, int) and expected_rows >= 0):
        raise JitkernError(f"expected_rows must be a non-negative int, got {expected_rows!r}")
    along_m, along_k = grouping in (Grouping.offsets, Grouping.spans), grouping == Grouping.depth
    left, right = read_operands(a, b, tokens_k_major=along_m, mn_major=along_k)
    m, n, k = left.extent, right.extent, left.depth

    groups = right.batch_shape[0] if right.batch_shape else 0
    if left.batch_shape not in ((), (groups,)):
        raise JitkernError(f"a must have {groups} groups like b, got {left.batch_shape[0]}")
    entries = groups
    if name is not None:
        table = check_tensor(name, table, (torch.int32,), left.device)
        if along_k or grouping == Grouping.spans:
            entries = len(table) if table.dim() else 0
        check_tensor(name, table, (torch.int32,), shape=(entries, 3) if grouping == Grouping.spans else (entries,))
    if along_k:
        groups = entries
    elif along_m and groups == 0 and m:
        raise JitkernError(f"b must have at least one group for a's {m} rows, got shape {list(b.shape)}")

    output = read_output("out", out, (m, n) if along_m else (groups, m, n), left, out_dtype, accumulate)
    # TMA can stop a store at a group's last row only if rows are its outer dimension.
    order = Order.strided if output.order == Order.column_major and not along_k else output.order
    traits = Traits(
        left.form, right.form, output.dtype, order, grouping, *((m, n, 0) if along_k else (0, n, k)), bool(accumulate)
    )
    out_strides = (output.strides[-2], output.strides[-1], 0 if along_m else output.strides[0])
    if along_k:
        load = Load(m, n, rounded(ceil_div(k, groups or 1)), groups)
    else:
        typical = ceil_div(m, groups or 1) if along_m else m
        rows = typical if expected_rows is None or grouping == Grouping.batch else min(expected_rows, m)
        load = Load(rounded(rows), n, max(k, 1), groups)
    # With offsets, one more group stands for the rows past the last.
    problem = Problem(
        traits, load, m, n, k, entries + (grouping == Grouping.offsets), left.stacked(), right.stacked(), out_strides
    )

    return Product(problem, left, right, output)


declare_operation("grouped_gemm", ("wide", "skinny"), Config)
PLANNERS[grouped_gemm] = _plan
