"""A prepared product: all that is left for a call is to allocate, read addresses and launch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from jitkern.fp8 import Fp8
from jitkern.gemm.cost import choose
from jitkern.gemm.launch import A_SCALES, B_SCALES, BIAS, OUT, TABLE, A, B, describe_launch
from jitkern.gemm.operands import Copy, Matrix, Operand, Output
from jitkern.gemm.problem import Problem
from jitkern.runtime.arguments import check_disjoint, span
from jitkern.runtime.device import Target
from jitkern.runtime.integers import INT64_MAX, check_limit
from jitkern.runtime.launch import Bound
from jitkern.runtime.memo import signature
from jitkern.runtime.plan import Plan
from jitkern.runtime.workspace import NO_WORKSPACE, Workspace

# call(a, b, bias, table, out) -> out
Call = Callable[[Any, Any, torch.Tensor | None, torch.Tensor | None, torch.Tensor | None], torch.Tensor]

_SLOT_NAMES = {A: "a", B: "b", A_SCALES: "a.scales", B_SCALES: "b.scales", BIAS: "bias", TABLE: "the table of groups"}

mark_modified = torch._C._increment_version  # so that autograd notices if it had saved the old contents


class Product(NamedTuple):
    """A validated call. `repeats` has the byte offsets of its addresses for each launch, when one cannot do."""

    problem: Problem
    a: Operand
    b: Operand
    out: Output
    repeats: Sequence[tuple[int, ...]] = ()

    @property
    def copies(self) -> dict[str, Copy]:
        return {name: operand.copy for name, operand in (("a", self.a), ("b", self.b)) if operand.copy}

    def plan(self, target: Target) -> Plan:
        operation, problem = target.selection.operation, self.problem
        elements = self.out.strides[0] * self.out.shape[0]
        check_limit("the size in bytes of the output", elements * self.out.dtype.itemsize, INT64_MAX)
        if target.selection.reference or 0 in self.out.shape:
            return Plan(operation, problem)
        config = choose(problem.traits, problem.load, target)
        launch = describe_launch((problem,), (0,), config, target.sms)
        return Plan(operation, problem, config, (launch,) * (len(self.repeats) or 1), workspace_for(self.copies))


def matrix_signature(matrix: object) -> Any:
    if isinstance(matrix, Fp8):
        block = matrix.block
        return signature(matrix.values), signature(matrix.scales), block if type(block) is tuple else repr(block)
    return signature(matrix)


def workspace_for(copies: dict[str, Copy]) -> Workspace:
    return Workspace({name: copy.size for name, copy in copies.items()}) if copies else NO_WORKSPACE


def staged(
    values: torch.Tensor, name: str, copy: Copy | None, workspace: Workspace, memory: torch.Tensor
) -> torch.Tensor:
    """The operand's values where the kernel reads them."""
    if copy is None:
        return values
    source = values[tuple(map(slice, copy.shape))]
    return workspace.view(memory, name, values.dtype).as_strided(copy.shape, copy.strides).copy_(source)


def by_slot(a: Matrix, b: Matrix, bias: torch.Tensor | None, table: torch.Tensor | None) -> dict[int, torch.Tensor]:
    tensors: dict[int, Any] = {A: a, B: b, BIAS: bias, TABLE: table}
    if isinstance(a, Fp8) and isinstance(b, Fp8):
        tensors |= {A: a.values, B: b.values, A_SCALES: a.scales, B_SCALES: b.scales}
    return {slot: tensor for slot, tensor in tensors.items() if tensor is not None}


def refuse_overlap(out: torch.Tensor, inputs: dict[int, torch.Tensor]) -> None:
    check_disjoint("out", out, {_SLOT_NAMES[slot]: tensor for slot, tensor in inputs.items()})


def reference_call(product: Product, compute: Callable[..., None]) -> Call:
    shape, dtype, where = product.out.shape, product.out.dtype, product.a.device

    def call(
        a: Any, b: Any, bias: torch.Tensor | None, table: torch.Tensor | None, out: torch.Tensor | None
    ) -> torch.Tensor:
        if out is None:
            out = torch.empty(shape, dtype=dtype, device=where)
        refuse_overlap(out, by_slot(a, b, bias, table))
        if out.numel():
            compute(a, b, bias, table, out)
        return out

    return call


def kernel_call(
    product: Product, plan: Plan, run: Bound, inputs: dict[int, torch.Tensor], out: torch.Tensor | None
) -> Call:
    """`inputs` and `out` are examples, read only for their sizes."""
    (shape, strides, dtype, _), where = product.out, product.a.device
    scaled, workspace, repeats = product.problem.traits.scaled, plan.workspace, product.repeats
    a_copy, b_copy = product.a.copy, product.b.copy
    simple = not (a_copy or b_copy or repeats)
    out_span, spans = (0, []) if out is None else (span(out), [(slot, -span(each)) for slot, each in inputs.items()])

    def call(
        a: Any, b: Any, bias: torch.Tensor | None, table: torch.Tensor | None, out: torch.Tensor | None
    ) -> torch.Tensor:
        if out is None:
            out = torch.empty_strided(shape, strides, dtype=dtype, device=where)
        else:
            mark_modified((out,))
        target = out.data_ptr()
        addresses: tuple[int, ...] = (
            0 if bias is None else bias.data_ptr(),
            0 if table is None else table.data_ptr(),
            a.values.data_ptr() if scaled else a.data_ptr(),
            b.values.data_ptr() if scaled else b.data_ptr(),
            target,
            a.scales.data_ptr() if scaled else 0,
            b.scales.data_ptr() if scaled else 0,
        )
        for slot, before in spans:
            if before < addresses[slot] - target < out_span:
                refuse_overlap(out, by_slot(a, b, bias, table))
        if simple:
            run(addresses)
            return out

        memory = workspace.obtain(where)
        a = staged(a.values if scaled else a, "a", a_copy, workspace, memory)
        b = staged(b.values if scaled else b, "b", b_copy, workspace, memory)
        addresses = (*addresses[:A], a.data_ptr(), b.data_ptr(), *addresses[OUT:])
        for offsets in repeats or [(0,) * len(addresses)]:
            run(tuple(map(int.__add__, addresses, offsets)))
        return out

    return call
