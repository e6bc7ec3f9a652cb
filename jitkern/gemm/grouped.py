"""jitkern.grouped_gemm on stacked tensors, whose groups are told by a table on the device."""

from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import torch

from jitkern.errors import JitkernError
from jitkern.fp8 import FP8_TYPES, Fp8, Matrix
from jitkern.gemm.call import Call, KernelCall, Product, matrix_signature, reference_call
from jitkern.gemm.config import Config
from jitkern.gemm.cost import rounded
from jitkern.gemm.epilogue import read_epilogue
from jitkern.gemm.lists import listed_gemm, plan_listed
from jitkern.gemm.mixed import needs_quantizing, plan_with_quantize, prepare_with_quantize
from jitkern.gemm.operands import Operand, read_operands, read_output
from jitkern.gemm.problem import ALONG_M, Grouping, Load, Order, Problem, Traits
from jitkern.gemm.slots import by_slot
from jitkern.operators import differentiable, dispatch, intercepted
from jitkern.reference import gemm as reference
from jitkern.runtime.arguments import check_tensor, needs_gradient
from jitkern.runtime.checks import check_offsets, check_range, checks_values
from jitkern.runtime.device import resolve, target_for
from jitkern.runtime.integers import ceil_div, check_limit, power_of_two_above
from jitkern.runtime.memo import Memo, signature
from jitkern.runtime.plan import Plan, declare
from jitkern.runtime.record import record
from jitkern.runtime.settings import warm_key

_calls: Memo[Call] = Memo()


class Options(NamedTuple):
    """The arguments that are no tensors. `name` is that of the table."""

    name: str | None
    expected_rows: Any
    activation: Any
    gate: Any
    accumulate: bool
    out_dtype: Any


# The table's name and the dimensions of a and b, for each form.
_FORMS = {
    ("offsets", 2, 3): Grouping.offsets,
    ("offsets", 2, 2): Grouping.depth,
    ("counts", 3, 3): Grouping.counts,
    ("spans", 2, 3): Grouping.spans,
    (None, 3, 3): Grouping.batch,
}


@overload
def grouped_gemm(a: Matrix, b: Matrix, offsets: torch.Tensor | None = None, **options: Any) -> Any: ...
@overload
def grouped_gemm(a: Sequence[Matrix], b: Sequence[Matrix], **options: Any) -> Any: ...
def grouped_gemm(  # type: ignore[misc]
    a: Any,
    b: Any,
    offsets: torch.Tensor | None = None,
    *,
    counts: torch.Tensor | None = None,
    spans: torch.Tensor | None = None,
    rows: torch.Tensor | None = None,
    expected_rows: int | None = None,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    gate: str | None = None,
    out: Any = None,
    accumulate: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """Many products in one launch. Tables are int32 tensors on the device.

    - a [ΣM, K], b [G, K, N], with end `offsets` along M. Rows past the last offset come back zero.
    - The same with `spans` [S, 3] of (first row, end row, group). Rows outside them are left untouched,
      but a fourth column has the rows from a non-empty span's end up to it set to zero.
    - a [G, M, K], b [G, K, N], with `counts` valid rows each. The other rows are left untouched.
    - a [M, ΣK], b [ΣK, N], with end `offsets` along K; the result is [G, M, N].
    - Lists of independent problems; the result is a list, or `out` if that is one [G, M, N] tensor.

    With groups along M, `rows` [ΣM] names the row of `a` behind each row of the result, so `a` needs no sorted copy.
    Stacked operands take `gemm`'s `activation`, `gate` and FP8 `out_dtype`, and a `bias` [G, N].
    `expected_rows`, the typical rows of a group, is only a hint for choosing tiles.
    """
    name, table = _the_table(a, offsets, counts, spans)
    if isinstance(a, list | tuple):
        _refuse_for_lists(rows=rows, bias=bias, activation=activation, gate=gate)
        return listed_gemm(a, b, out, accumulate, out_dtype)
    if intercepted(a, b):
        tables = (offsets, counts, spans, rows, expected_rows)
        return dispatch("grouped_gemm", a, b, *tables, bias, activation, gate, out, accumulate, out_dtype)
    options = (name, expected_rows, activation, gate, accumulate, out_dtype)
    extras = bias is rows is None or (signature(bias), signature(rows))
    key = (matrix_signature(a), matrix_signature(b), signature(table), signature(out), extras, options, warm_key())
    call = _calls.find(key) or _calls.remember(key, prepare(a, b, bias, table, out, rows, Options(*options)))
    if needs_gradient(a, b, bias, out):
        groups = {"offsets": offsets, "counts": counts, "spans": spans, "rows": rows, "expected_rows": expected_rows}
        epilogue = {"bias": bias, "activation": activation, "gate": gate}
        return differentiable("grouped_gemm")(a, b, **groups, **epilogue, out=out, out_dtype=out_dtype)
    return call(a, b, bias, table, out, rows)


def _plan(a: Any, b: Any, offsets: Any, counts: Any, spans: Any, rows: Any, bias: Any, out: Any, **others: Any) -> Plan:
    name, table = _the_table(a, offsets, counts, spans)
    options = Options(name, **others)
    if isinstance(a, list | tuple):
        _refuse_for_lists(rows=rows, bias=bias, activation=options.activation, gate=options.gate)
        return plan_listed(a, b, out, options.accumulate, options.out_dtype)
    return plan_stacked(a, b, bias, table, out, rows, options)


def plan_stacked(a: Any, b: Any, bias: Any, table: Any, out: Any, rows: Any, options: Options) -> Plan:
    def plan_on_fp8(a: Fp8, out_dtype: Any) -> Plan:
        return plan_stacked(a, b, bias, table, out, rows, options._replace(out_dtype=out_dtype))

    if needs_quantizing(a, b) and len(b.shape) == 3:
        return plan_with_quantize(plan_on_fp8, a, out, options.out_dtype)
    product = _validate(a, b, bias, table, out, rows, options)
    return product.plan(target_for("grouped_gemm", product.a.device))


def _refuse_for_lists(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise JitkernError(f"grouped_gemm takes {name} only with stacked operands, got lists")


def _the_table(a: object, offsets: Any, counts: Any, spans: Any) -> tuple[str | None, Any]:
    if (offsets is not None) + (counts is not None) + (spans is not None) + isinstance(a, list | tuple) > 1:
        raise JitkernError("grouped_gemm takes only one of offsets, counts, spans, and lists of operands")
    if offsets is not None:
        return "offsets", offsets
    if counts is not None:
        return "counts", counts
    return (None, None) if spans is None else ("spans", spans)


def prepare(a: Any, b: Any, bias: Any, table: Any, out: Any, rows: Any, options: Options) -> Call:
    """The call for tensors like these. It checks nothing that validation read."""

    def prepare_on_fp8(a: Fp8, out_dtype: Any) -> Call:
        return prepare(a, b, bias, table, out, rows, options._replace(out_dtype=out_dtype))

    if needs_quantizing(a, b) and len(b.shape) == 3:
        return prepare_with_quantize(prepare_on_fp8, a, out, options.out_dtype)
    product = _validate(a, b, bias, table, out, rows, options)
    record("grouped_gemm", product.problem)
    device, target = resolve("grouped_gemm", product.a.device)
    name, _, activation, gate, accumulate, _ = options

    def in_torch(a: Matrix, b: Matrix, bias: Any, table: torch.Tensor, out: torch.Tensor, rows: Any) -> None:
        tables = {} if name is None else {name: table}
        reference.grouped_gemm(
            a, b, out, **tables, rows=rows, bias=bias, activation=activation, gate=gate, accumulate=accumulate
        )

    if device is not None and (plan := product.plan(target)).launches:
        call: Call = KernelCall(product, plan, device, by_slot(a, b, bias, table, rows), out)
    else:
        call = reference_call(product, in_torch)
    checked = checks_values(product.a.device)
    if name is None or (table.is_contiguous() and (rows is None or rows.is_contiguous()) and not checked):
        return call
    problem = product.problem

    def careful_call(a: Matrix, b: Matrix, bias: Any, table: Any, out: torch.Tensor | None, rows: Any) -> Any:
        if checked:
            _check_tables(problem, table, rows)
        return call(a, b, bias, table.contiguous(), out, None if rows is None else rows.contiguous())

    return careful_call


def _check_tables(problem: Problem, table: torch.Tensor, rows: torch.Tensor | None) -> None:
    if rows is not None:
        check_range("rows", rows, 0, problem.source_rows - 1)
    match problem.traits.grouping:
        case Grouping.offsets:
            check_offsets("offsets", table, problem.m)
        case Grouping.depth:
            check_offsets("offsets", table, problem.k)
        case Grouping.counts:
            check_range("counts", table, 0, problem.m)
        case Grouping.spans:
            check_range("spans", table[:, :2], 0, problem.m)
            check_range("the padded ends of spans", table[:, 3:], 0, problem.m)
            check_range("the groups of spans", table[:, 2] * (table[:, 1] > table[:, 0]), 0, problem.b.batches - 1)


def _count_rows(rows: Any, a: Operand, along_m: bool) -> int:
    if not along_m:
        raise JitkernError("grouped_gemm takes rows only with groups along M, by offsets or spans")
    if check_tensor("rows", rows, (torch.int32,), a.device).dim() != 1:
        raise JitkernError(f"rows must have one dimension, got shape {list(rows.shape)}")
    if len(rows) and not a.extent:
        raise JitkernError(f"a must have a row for the {len(rows)} entries of rows to name, got none")
    check_limit("the size in bytes of a, where rows are gathered,", a.extent * a.pitch * a.dtype.itemsize, 2**36)
    return len(rows)


def _validate(a: Any, b: Any, bias: Any, table: Any, out: Any, rows: Any, options: Options) -> Product:
    name, expected_rows, activation, gate, accumulate, out_dtype = options
    ranks = [len(x.shape) if isinstance(x, torch.Tensor | Fp8) else type(x).__name__ for x in (a, b)]
    grouping = _FORMS.get((name, *ranks))  # type: ignore[arg-type]
    if grouping is None:
        raise JitkernError(
            "grouped_gemm takes a and b of 2 and 3 dimensions with offsets or spans, 2 and 2 with offsets, 3 and 3 "
            f"with counts, or two lists; got {ranks[0]} and {ranks[1]} with {name or 'no table'}"
        )
    if grouping == Grouping.depth and (bias is not None or activation or gate):
        raise JitkernError("groups along K take no bias, activation or gate")
    if expected_rows is not None and not (isinstance(expected_rows, int) and expected_rows >= 0):
        raise JitkernError(f"expected_rows must be a non-negative int, got {expected_rows!r}")
    along_m, along_k = grouping in ALONG_M, grouping == Grouping.depth
    left, right = read_operands(
        a, b, tokens_k_major=along_m, mn_major=along_k, halved=gate == "halves", gathered=rows is not None
    )
    m, k = left.extent if rows is None else _count_rows(rows, left, along_m), left.depth

    groups = right.batch_shape[0] if right.batch_shape else 0
    if left.batch_shape not in ((), (groups,)):
        raise JitkernError(f"a must have {groups} groups like b, got {left.batch_shape[0]}")
    entries, width = groups, 3
    if name is not None:
        table = check_tensor(name, table, (torch.int32,), left.device)
        if along_k or grouping == Grouping.spans:
            entries = len(table) if table.dim() else 0
        width = 4 if grouping == Grouping.spans and table.shape[1:] == (4,) else 3
        if width == 4 and out_dtype in FP8_TYPES:
            raise JitkernError("an FP8 output has no padding cleared, so spans must have three columns, got four")
        check_tensor(name, table, (torch.int32,), shape=(entries, width) if grouping == Grouping.spans else (entries,))
    if along_k:
        groups = entries
    elif along_m and groups == 0 and m:
        raise JitkernError(f"b must have at least one group for a's {m} rows, got shape {list(b.shape)}")

    epilogue = read_epilogue(right, bias, activation, gate, (groups,))
    n = epilogue.columns
    output = read_output("out", out, (m, n) if along_m else (groups, m, n), left, out_dtype, accumulate)
    # TMA can stop a store at a group's last row only if rows are its outer dimension.
    order = Order.strided if output.order == Order.column_major and not along_k else output.order
    traits = Traits(
        left.form,
        right.form,
        output.dtype,
        order,
        grouping,
        *((m, n, 0) if along_k else (0, n, k)),
        bool(accumulate),
        *epilogue.traits,
        rows is not None,
    )
    out_strides = (output.strides[-2], output.strides[-1], 0 if along_m else output.strides[0])
    if along_k:
        load = Load(m, n, rounded(ceil_div(k, groups or 1)), groups)
    else:
        # Few spans reach few groups. In powers of two, so that warm-up has few counts to try.
        active = min(groups, power_of_two_above(entries)) if grouping == Grouping.spans else groups
        typical = ceil_div(m, active or 1) if along_m else m
        if width == 4:  # some of those rows are padding, most likely to DeepGEMM's 128
            typical -= min(typical, 128) * 3 // 8
        each = typical if expected_rows is None or grouping == Grouping.batch else min(expected_rows, m)
        load = Load(rounded(each), n, max(k, 1), active)
    # With offsets, one more group stands for the rows past the last.
    problem = Problem(
        traits,
        load,
        m,
        n,
        k,
        entries + (grouping == Grouping.offsets),
        left.stacked(),
        right.stacked(),
        out_strides,
        epilogue.bias_strides,
        0 if rows is None else left.extent,
        output.scales_stride,
        width,
    )
    return Product(problem, left, right, output)


declare(grouped_gemm, _plan, ("wide", "skinny"), Config)
