"""jitkern.grouped_gemm on lists: each problem has descriptors of its own, which travel as kernel parameters."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from jitkern.errors import JitkernError
from jitkern.fp8 import FP8_TYPES, Matrix
from jitkern.gemm.call import matrix_signature, staged, workspace_for
from jitkern.gemm.cost import choose, rounded
from jitkern.gemm.launch import LIST_CAPACITY, describe_launches
from jitkern.gemm.operands import Copy, Output, read_operands, read_output
from jitkern.gemm.problem import Grouping, Load, Problem, Traits
from jitkern.gemm.slots import COUNTER, SLOTS_PER_PROBLEM, A, listed_by_slot, listed_name, refuse_listed_overlap
from jitkern.operators import differentiable, dispatch, intercepted
from jitkern.reference import gemm as reference
from jitkern.runtime.arguments import FLOAT_TYPES, check_tensor, needs_gradient, span
from jitkern.runtime.device import Target, target_for
from jitkern.runtime.integers import ceil_div
from jitkern.runtime.launch import Launch
from jitkern.runtime.memo import Memo, signature
from jitkern.runtime.memory import addresses_of, mark_modified, new_tensor
from jitkern.runtime.plan import Plan
from jitkern.runtime.record import record
from jitkern.runtime.settings import warm_key

_Call = Callable[[Sequence[Any], Sequence[Any], Sequence[torch.Tensor] | None], Sequence[torch.Tensor]]

_calls: Memo[_Call] = Memo(256)  # few, because a key and its descriptors grow with the list


class Listing(NamedTuple):
    problems: list[Problem]
    outputs: list[Output]
    copies: dict[str, Copy]
    device: torch.device

    def plan(self, target: Target) -> Plan:
        alike = {} if target.selection.reference else positions_by_traits(self.problems)
        launches: list[Launch] = []
        configs = []
        for traits, positions in alike.items():
            configs.append(choose(traits, list_load([self.problems[i] for i in positions]), target))
            positions.sort(key=lambda position: -self.problems[position].k)  # long tiles first
            count = ceil_div(len(positions), LIST_CAPACITY)
            for share in (positions[first::count] for first in range(count)):
                launches += describe_launches([self.problems[i] for i in share], share, configs[-1], target.sms)
        config = configs[0] if len(configs) == 1 else configs
        workspace = workspace_for(self.copies, any(each.dealt for each in configs))
        return Plan("grouped_gemm", f"a list of {len(self.problems)}", config, tuple(launches), workspace)


def positions_by_traits(problems: Sequence[Problem]) -> dict[Traits, list[int]]:
    """The problems that share each kernel. Those with no output are left out."""
    alike = defaultdict(list)
    for position, problem in enumerate(problems):
        if problem.m and problem.n:
            alike[problem.traits].append(position)
    return alike


def list_load(problems: Sequence[Problem]) -> Load:
    """What the cost model sees of problems that share a kernel."""
    sizes = zip(*(problem.load[:3] for problem in problems), strict=True)
    m, n, k = (rounded(ceil_div(sum(size), len(problems))) for size in sizes)
    return Load(m, n, k, min(len(problems), LIST_CAPACITY))


def listed_gemm(a: Sequence[Matrix], b: Any, out: Any, accumulate: bool, out_dtype: torch.dtype | None) -> Any:
    outs = _outputs(a, b, out)
    if not a:
        return [] if out is None else out
    if intercepted(a[0], b[0]):
        products = dispatch("listed_gemm", a, b, outs, accumulate, out_dtype)
        return products if out is None else out
    signatures = (*map(matrix_signature, a), *map(matrix_signature, b), *map(signature, outs or ()))
    key = (signatures, len(a), accumulate, out_dtype, warm_key())
    call = _calls.find(key) or _calls.remember(key, _prepare(a, b, outs, accumulate, out_dtype))
    if needs_gradient(*a, *b, *(outs or ())):
        return differentiable("listed_gemm")(a, b, out=out, out_dtype=out_dtype)
    results = call(a, b, outs)
    return results if out is None else out


def plan_listed(a: Sequence[Matrix], b: Any, out: Any, accumulate: bool, out_dtype: torch.dtype | None) -> Plan:
    listing = validate_list(a, b, _outputs(a, b, out), accumulate, out_dtype)
    return listing.plan(target_for("grouped_gemm", listing.device))


def _outputs(a: Sequence[Matrix], b: object, out: object) -> Sequence[torch.Tensor] | None:
    outs: Any = out.unbind() if isinstance(out, torch.Tensor) and out.dim() == 3 else out
    for name, value in (("b", b), ("out", a if out is None else outs)):
        if not isinstance(value, list | tuple) or len(value) != len(a):
            got = f"{len(value)}" if isinstance(value, list | tuple) else f"a {type(value).__name__}"
            raise JitkernError(f"{name} must be a list of {len(a)} like a, got {got}")
    return None if out is None else list(outs)


def validate_list(
    a: Sequence[Any], b: Sequence[Any], outs: Sequence[Any] | None, accumulate: bool, out_dtype: Any
) -> Listing:
    if out_dtype in FP8_TYPES:
        raise JitkernError(f"lists of operands have no output in FP8, got out_dtype={out_dtype}")
    problems, outputs, devices = [], [], []
    copies: dict[str, Copy] = {}
    for i, pair in enumerate(zip(a, b, strict=True)):
        names = (f"a[{i}]", f"b[{i}]")
        left, right = read_operands(*pair, names=names)
        devices.append(left.device)
        if left.batch_shape or right.batch_shape or left.device != devices[0]:
            got = f"{list(pair[0].shape)} and {list(pair[1].shape)} on {left.device}"
            raise JitkernError(f"a[{i}] and b[{i}] must be matrices on {devices[0]}, got {got}")
        out = None if outs is None else check_tensor(f"out[{i}]", outs[i], FLOAT_TYPES)
        output = read_output(f"out[{i}]", out, (left.extent, right.extent), left, out_dtype, accumulate)
        traits = Traits(left.form, right.form, output.dtype, output.order, Grouping.list, 0, 0, 0, bool(accumulate))
        sizes = (left.extent, right.extent, left.depth, 1)
        strides = (output.strides[0], output.strides[1], 0)
        problems.append(Problem(traits, Load(*sizes), *sizes, left.strides(), right.strides(), strides))
        outputs.append(output)
        copies |= {name: operand.copy for name, operand in zip(names, (left, right), strict=True) if operand.copy}
    return Listing(problems, outputs, copies, devices[0] if devices else torch.device("meta"))


def _prepare(a: Sequence[Any], b: Sequence[Any], outs: Sequence[Any] | None, accumulate: bool, out_dtype: Any) -> _Call:
    listing = validate_list(a, b, outs, accumulate, out_dtype)
    _, outputs, copies, where = listing
    record("lists", listing.problems)
    plan = listing.plan(target_for("grouped_gemm", where))
    launch, workspace = plan.bind(where), plan.workspace
    spans = [0 if tensor is None else span(tensor) for tensor in listed_by_slot(a, b, outs)] if outs else []
    slots = range(A, A + SLOTS_PER_PROBLEM * len(a)) if copies else ()
    copied = {slot: name for slot in slots if (name := listed_name(slot)) in copies}

    def call(a: Sequence[Any], b: Sequence[Any], outs: Sequence[torch.Tensor] | None) -> Sequence[torch.Tensor]:
        if outs is None:
            outs = [new_tensor(output.shape, output.strides, output.dtype, where) for output in outputs]
        tensors = listed_by_slot(a, b, outs)
        addresses = addresses_of(tensors)
        if spans:
            refuse_listed_overlap(tensors, addresses, spans)
            mark_modified(outs)
        if launch is None:
            for operands in zip(a, b, outs, strict=True):
                reference.gemm(*operands, accumulate=accumulate)
            return outs
        if workspace.regions:
            tensors[COUNTER] = memory = workspace.obtain(where)
            for slot, name in copied.items():
                tensors[slot] = staged(tensors[slot], name, copies[name], workspace, memory)
            addresses = addresses_of(tensors)
        launch(addresses)
        return outs

    return call
