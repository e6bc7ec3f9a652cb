"""Training a mixture of experts: a forward pass that keeps the first product, and the backward pass.

A pair's weight scales the small side of the second product in the backward pass, and its gradient is a sum along that
side too. So the experts' results, the largest tensor of the forward pass, are never kept.
"""

from collections.abc import Sequence
from typing import Any

import torch

from jitkern.activate import activate, activate_backward
from jitkern.fp8 import Fp8
from jitkern.gemm.autograd import refuse_second_order, refuse_unreachable, save, saved
from jitkern.gemm.dense import gemm
from jitkern.gemm.gradients import Gradients, bias_gradient, input_gradient, quantize_weight, weight_gradient
from jitkern.gemm.grouped import grouped_gemm
from jitkern.moe.combine import combine
from jitkern.moe.routing import route
from jitkern.quantize.both_ways import quantize_both_ways
from jitkern.reference.moe import Routing

Tensor = torch.Tensor


def differentiable_moe(
    x: Tensor,
    gate_up: Any,
    down: Any,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str | None,
    gate: str,
    expected_rows: int | None,
    fp8: bool,
) -> Tensor:
    refuse_unreachable("moe", (gate_up, down))
    tensors = (x, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias)
    options = {
        "activation": activation,
        "gate": gate,
        "expected_rows": expected_rows,
        "fp8": fp8 and not isinstance(down, Fp8),
    }
    empty = 0 in (*x.shape, *expert_ids.shape, down.shape[0])
    result: Tensor = _NoExperts.apply(*tensors) if empty else _Moe.apply(*tensors, options)
    return result


def moe_forward(
    block: Sequence[Any], *, activation: str | None, gate: str, expected_rows: int | None, fp8: bool
) -> tuple[Tensor, Tensor, Routing]:
    """The result for `moe`'s seven tensors, then what the backward pass needs: the first product and the routing."""
    x, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias = block
    routing = route(expert_ids, down.shape[0])

    def product(a: Tensor, b: Any, **options: Any) -> Any:
        weight = quantize_weight(b) if fp8 else b
        return grouped_gemm(a, weight, spans=routing.spans, expected_rows=expected_rows, **options)

    projected = product(x, gate_up, bias=gate_up_bias, rows=routing.tokens)
    y = product(activate(projected, activation=activation, gate=gate, count=routing.offsets[-1:]), down, bias=down_bias)
    return combine(y, routing.rows, expert_weights, expert_ids.shape[1]), projected, routing


def moe_backward(
    grad: Tensor,
    block: Sequence[Any],
    projected: Tensor,
    routing: Routing,
    *,
    activation: str | None,
    gate: str,
    expected_rows: int | None,
    fp8: bool,
    needs: Sequence[bool],
) -> Gradients:
    """Those of the seven tensors that `needs` asks for. Each large temporary is dropped as soon as it has been read."""
    x, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias = block
    needs_x, needs_gate_up, needs_down, _, needs_weights, needs_gate_up_bias, needs_down_bias = needs
    grad, offsets, groups = grad.contiguous(), routing.offsets, {"spans": routing.spans, "expected_rows": expected_rows}
    grad_x = grad_gate_up = grad_down = grad_weights = grad_gate_up_bias = grad_down_bias = None

    def operands(matrix: Tensor, rows: Tensor | None, by_rows: bool, by_columns: bool) -> tuple[Any, Any]:
        """The sorted rows, for an input's gradient and for a weight's."""
        if fp8 and (by_rows or by_columns):
            return quantize_both_ways(matrix, rows=rows, offsets=offsets, by_rows=by_rows, by_columns=by_columns)
        return (matrix if rows is None else matrix.index_select(0, rows),) * 2

    weights = expert_weights.flatten().index_select(0, routing.pairs).float()
    by_rows, by_columns = operands(grad, routing.tokens, True, needs_down)
    grad_projected, hidden, sums = activate_backward(
        input_gradient(by_rows, down, x.dtype, **groups),
        projected,
        activation=activation,
        gate=gate,
        weights=weights,
        count=offsets[-1:],
    )
    if needs_down_bias:
        by_rows = grad.index_select(0, routing.tokens) if fp8 else by_rows
        grad_down_bias = bias_gradient(by_rows, down_bias.dtype, offsets, weights)
    del by_rows
    if needs_down:
        grad_down = weight_gradient(operands(hidden, None, False, True)[1], by_columns, down, offsets)
    del by_columns, hidden
    if needs_weights:
        grad_weights = _weights_gradient(grad, sums, routing.rows, expert_ids, down_bias).to(expert_weights.dtype)

    if needs_gate_up_bias:
        grad_gate_up_bias = bias_gradient(grad_projected, gate_up_bias.dtype, offsets)
    by_rows, by_columns = operands(grad_projected, None, needs_x, needs_gate_up)
    del grad_projected
    if needs_x:
        grad_x = combine(input_gradient(by_rows, gate_up, x.dtype, **groups), routing.rows, None, expert_ids.shape[1])
    del by_rows
    if needs_gate_up:
        grad_gate_up = weight_gradient(operands(x, routing.tokens, False, True)[1], by_columns, gate_up, offsets)
    return grad_x, grad_gate_up, grad_down, None, grad_weights, grad_gate_up_bias, grad_down_bias


def _weights_gradient(grad: Tensor, sums: Tensor, rows: Tensor, expert_ids: Tensor, down_bias: Tensor | None) -> Tensor:
    """Each token's gradient times each of its experts' results. `sums` holds that for each row, but for the bias."""
    rows = rows.view(expert_ids.shape)
    total = sums[rows]
    if down_bias is not None:
        with_each_bias = gemm(grad, down_bias.to(grad.dtype).mT, out_dtype=torch.float32)
        total = total + with_each_bias.gather(1, expert_ids.long().clamp(0, down_bias.shape[0] - 1))
    return total.masked_fill(rows < 0, 0)


class _Moe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *block, ctx.options = arguments
        out, projected, routing = moe_forward(block, **ctx.options)
        save(ctx, *block, projected, *routing)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        refuse_second_order("moe")
        tensors, needs = saved(ctx), ctx.needs_input_grad[:7]
        return *moe_backward(grad, tensors[:7], tensors[7], Routing(*tensors[8:]), **ctx.options, needs=needs), None


class _NoExperts(torch.autograd.Function):
    """An empty call still gives every parameter a gradient, which data-parallel training waits for."""

    @staticmethod
    def forward(ctx: Any, *block: Any) -> Any:
        save(ctx, *block)
        return block[0].new_zeros(block[0].shape)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Gradients:
        pairs = zip(saved(ctx), ctx.needs_input_grad, strict=True)
        return tuple(torch.zeros_like(tensor) if needed else None for tensor, needed in pairs)
