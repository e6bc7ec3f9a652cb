"""DeepGEMM's flat layout for FP8 groups along K: each group's [rows, k] matrix, one after another.

This is grouped_gemm's list form. But training brings new sizes at every step, and making and checking five views a
group would take longer than the product. So one problem is checked, and the others are derived from it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate as running_sums
from operator import add

import torch

from jitkern import grouped_gemm
from jitkern.errors import JitkernError, refuse_gradients
from jitkern.fp8 import FP8_TYPES, SCALE_BLOCK, Fp8
from jitkern.gemm.lists import validate_list
from jitkern.gemm.problem import Problem
from jitkern.gemm.slots import NO_BIAS_OR_TABLE
from jitkern.operators import dispatch, intercepted
from jitkern.operators.operation import Operation
from jitkern.runtime.arguments import check_disjoint, check_tensor, check_writable, needs_gradient
from jitkern.runtime.device import resolve
from jitkern.runtime.launch import bind_all
from jitkern.runtime.memo import Memo, signature
from jitkern.runtime.memory import mark_modified
from jitkern.runtime.record import record
from jitkern.runtime.settings import warm_key
from jitkern.runtime.tensor_map import TMA_ALIGNMENT

_Call = Callable[[Fp8, Fp8, torch.Tensor], None]

_calls: Memo[_Call] = Memo(64)


def flat_gemm(a: Fp8, b: Fp8, d: torch.Tensor, ks: tuple[int, ...], accumulate: bool) -> None:
    """d[g] (+)= a's group g @ b's group g.T. The values are flat, and the scales are [rows, ΣK / 128]."""
    if intercepted(d):
        return dispatch("flat_gemm", a, b, d, ks, accumulate)  # type: ignore[no-any-return]
    inputs = {"a[0]": a.values, "a[1]": a.scales, "b[0]": b.values, "b[1]": b.scales}
    key = (*map(signature, inputs.values()), signature(d), ks, accumulate, warm_key())
    call = _calls.find(key) or _calls.remember(key, _prepare(a, b, d, ks, accumulate))
    if needs_gradient(a, b, d):
        raise refuse_gradients("k_grouped_fp8_gemm_nt_contiguous")
    check_disjoint("d", d, inputs)
    call(a, b, d)


def _prepare(a: Fp8, b: Fp8, d: torch.Tensor, ks: tuple[int, ...], accumulate: bool) -> _Call:
    if any(k % SCALE_BLOCK for k in ks):
        raise JitkernError(f"ks_cpu must hold multiples of {SCALE_BLOCK}, got {list(ks)}")
    _, m, n = d.shape
    whole_a, whole_b = _as_one_group("a", a, m, sum(ks)), _as_one_group("b", b, n, sum(ks))
    check_writable("d", d)
    device, target = resolve("grouped_gemm", d.device)
    with_views = partial(_with_views, ks, accumulate)
    if device is None or not d.numel() or d.stride(0) * d.itemsize % TMA_ALIGNMENT:
        return with_views
    listing = validate_list([whole_a], [whole_b.mT], [d[0]], accumulate, None)
    if listing.copies:
        return with_views

    problems = {k: _with_depth(listing.problems[0], k) for k in set(ks)}
    listing = listing._replace(problems=[problems[k] for k in ks])
    record("lists", listing.problems)
    plan = listing.plan(target)
    launch, workspace = bind_all(plan.launches, device), plan.workspace
    d_step, a_step, b_step = d.stride(0) * d.itemsize, 4 * a.scales.stride(1), 4 * b.scales.stride(1)
    byte_offsets: list[int] = []
    for group, start in enumerate(running_sums(ks[:-1], initial=0)):
        blocks = start // SCALE_BLOCK
        byte_offsets += (start * m, start * n, group * d_step, blocks * a_step, blocks * b_step)

    def call(a: Fp8, b: Fp8, d: torch.Tensor) -> None:
        bases = [tensor.data_ptr() for tensor in (a.values, b.values, d, a.scales, b.scales)]
        mark_modified((d,))
        counter = workspace.obtain(d.device) if workspace.regions else None
        launch(
            (*NO_BIAS_OR_TABLE, 0 if counter is None else counter.data_ptr(), *map(add, bases * len(ks), byte_offsets))
        )

    return call


def _as_one_group(name: str, flat: Fp8, rows: int, depth: int) -> Fp8:
    values = check_tensor(f"{name}[0]", flat.values, FP8_TYPES)
    if values.numel() != rows * depth or not values.is_contiguous():
        raise JitkernError(
            f"{name}[0] must be contiguous and hold {rows} x {depth} values, "
            f"got shape {list(values.shape)}, strides {values.stride()}"
        )
    scales = check_tensor(f"{name}[1]", flat.scales, (torch.float32,), shape=(rows, depth // SCALE_BLOCK))
    return Fp8(values.view(rows, depth), scales)


def _with_depth(problem: Problem, k: int) -> Problem:
    return problem._replace(
        load=problem.load._replace(k=k), k=k, a=problem.a._replace(pitch=k), b=problem.b._replace(pitch=k)
    )


def _with_views(ks: Sequence[int], accumulate: bool, a: Fp8, b: Fp8, d: torch.Tensor) -> None:
    """For the reference, and for memory that TMA cannot address in place."""

    def groups(flat: Fp8, rows: int) -> list[Fp8]:
        values = flat.values.view(-1).split([rows * k for k in ks])
        scales = flat.scales.split([k // SCALE_BLOCK for k in ks], 1)
        return [Fp8(v.view(rows, k), s) for v, s, k in zip(values, scales, ks, strict=True)]

    grouped_gemm(groups(a, d.shape[1]), [group.mT for group in groups(b, d.shape[2])], out=d, accumulate=accumulate)


Operation(flat_gemm, lambda: None, results=0, writes={None: ("d",)})
