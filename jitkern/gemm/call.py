"""A prepared product: all that is left for a call is to allocate, read addresses and launch."""

from collections.abc import Callable, Sequence
from operator import add
from typing import Any, NamedTuple

import torch

from jitkern.fp8 import Fp8, Matrix
from jitkern.gemm.cost import choose
from jitkern.gemm.launch import describe_launches
from jitkern.gemm.operands import Copy, Operand, Output
from jitkern.gemm.problem import Problem
from jitkern.gemm.slots import A_SCALES, OUT, ROWS, A, by_slot, refuse_overlap
from jitkern.quantize.api import quantize
from jitkern.runtime.arguments import span
from jitkern.runtime.counter import COUNTER_REGION
from jitkern.runtime.device import Device, Target
from jitkern.runtime.integers import INT64_MAX, check_limit
from jitkern.runtime.launch import NULL_SLOT, bind_all
from jitkern.runtime.memo import signature
from jitkern.runtime.memory import mark_modified, new_tensor
from jitkern.runtime.plan import Plan
from jitkern.runtime.workspace import NO_WORKSPACE, Workspace

# call(a, b, bias, table, out, rows=None) -> out, which is an Fp8 if the output is quantised
Call = Callable[..., Any]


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
        launches = describe_launches((problem,), (0,), config, target.sms) * (len(self.repeats) or 1)
        return Plan(operation, problem, config, launches, workspace_for(self.copies, config.dealt))


def matrix_signature(matrix: object) -> Any:
    if isinstance(matrix, Fp8):
        block = matrix.block
        return signature(matrix.values), signature(matrix.scales), block if type(block) is tuple else repr(block)
    return signature(matrix)


def workspace_for(copies: dict[str, Copy], dealt: bool) -> Workspace:
    """A counter lies at its start."""
    if not (copies or dealt):
        return NO_WORKSPACE
    return Workspace({**(COUNTER_REGION if dealt else {}), **{name: copy.size for name, copy in copies.items()}})


def staged(
    values: torch.Tensor, name: str, copy: Copy | None, workspace: Workspace, memory: torch.Tensor
) -> torch.Tensor:
    """The operand's values where the kernel reads them."""
    if copy is None:
        return values
    source = values[tuple(map(slice, copy.shape))]
    return workspace.view(memory, name, values.dtype).as_strided(copy.shape, copy.strides).copy_(source)


def reference_call(product: Product, compute: Callable[..., None]) -> Call:
    shape, dtype, where = product.out.shape, product.out.dtype, product.a.device
    quantized = product.out.quantized is not None

    def call(a: Any, b: Any, bias: Any, table: Any, out: torch.Tensor | None, rows: Any = None) -> Matrix:
        if out is None:
            out = torch.empty(shape, dtype=torch.float32 if quantized else dtype, device=where)
        refuse_overlap(out, by_slot(a, b, bias, table, rows))
        if out.numel():
            compute(a, b, bias, table, out, rows)
        return quantize(out, dtype=dtype) if quantized else out

    return call


class KernelCall:
    """A Call that launches. Not a closure, whose cells would give the garbage collector ten times the objects."""

    __slots__ = ("out_span", "output", "product", "run", "scaled", "spans", "where", "workspace")

    def __init__(self, product: Product, plan: Plan, device: Device, inputs: dict[int, torch.Tensor], out: Any) -> None:
        """`inputs` and `out` are examples, read only for their sizes."""
        given = NULL_SLOT if product.problem.traits.scaled or product.out.quantized or ROWS in inputs else A_SCALES
        once = plan.launches[: len(plan.launches) // (len(product.repeats) or 1)]
        self.run, self.workspace = bind_all(once, device, given), plan.workspace
        self.output, self.where, self.scaled = product.out, product.a.device, product.problem.traits.scaled
        # Kept only where one launch on the caller's own memory will not do.
        self.product = product if product.a.copy or product.b.copy or product.repeats else None
        self.out_span = 0 if out is None else span(out)
        self.spans = () if out is None else tuple([(slot, span(tensor)) for slot, tensor in inputs.items()])

    def new_output(self) -> torch.Tensor:
        shape, strides, dtype, _, _ = self.output
        return new_tensor(shape, strides, dtype, self.where)

    def __call__(self, a: Any, b: Any, bias: Any, table: Any, out: Any, rows: Any = None) -> Matrix:
        result: Any = out
        if out is not None:
            mark_modified((out,))
        elif self.output.quantized is None:
            result = out = self.new_output()
        else:
            result = self.output.quantized.allocate(self.where)
            out = result.values
        target, scaled = out.data_ptr(), self.scaled
        a_values, b_values = (a.values, b.values) if scaled else (a, b)
        memory: Any = self.workspace.obtain(self.where) if self.workspace.regions else None
        addresses: tuple[int, ...] = (
            0 if bias is None else bias.data_ptr(),
            0 if table is None else table.data_ptr(),
            0 if memory is None else memory.data_ptr(),
            a_values.data_ptr(),
            b_values.data_ptr(),
            target,
            a.scales.data_ptr() if scaled else 0,
            b.scales.data_ptr() if scaled else 0,
        )
        if rows is not None or result is not out:
            addresses += (0 if rows is None else rows.data_ptr(), 0 if result is out else result.scales.data_ptr())
        for slot, size in self.spans:
            if -size < addresses[slot] - target < self.out_span:
                refuse_overlap(out, by_slot(a, b, bias, table, rows))
        if self.product is None:
            self.run(addresses)
            return result  # type: ignore[no-any-return]

        a_values = staged(a_values, "a", self.product.a.copy, self.workspace, memory)
        b_values = staged(b_values, "b", self.product.b.copy, self.workspace, memory)
        addresses = (*addresses[:A], a_values.data_ptr(), b_values.data_ptr(), *addresses[OUT:])
        for offsets in self.product.repeats or [(0,) * len(addresses)]:
            scales_offset = offsets[OUT] // self.output.strides[-2] * 4 if result is not out else 0
            self.run(tuple(map(add, addresses, (*offsets[:ROWS], 0, scales_offset))))
        return result  # type: ignore[no-any-return]
