"""Calls that between them launch every kernel, with their tensors as arguments so that a test can replace any."""

import inspect
from typing import NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_leaves_with_path, tree_map_with_path

import jitkern
from jitkern.gemm.activate import activate, activate_backward
from jitkern.runtime.settings import overridden
from tests.gemm.support import E4M3
from tests.operators.cases import CASES, Case, fp8_weight, ints, tensors_in
from tests.support import guarded

SAMPLES = {}


class Sample(NamedTuple):
    case: Case
    tokens: int
    selection: str = ""

    def settings(self):
        """With few SMs, small calls take the paths of large ones."""
        return overridden(JITKERN_KERNEL=self.selection, JITKERN_SMS=8)

    def arguments(self, device, seed=0, tokens=None):
        """By name, each tensor between guard bands."""
        names = inspect.signature(self.case.function).parameters
        arguments = dict(zip(names, self.case.arguments(tokens or self.tokens, seed=seed), strict=True))
        return changed(arguments, lambda _, tensor: guarded(tensor.to(device, non_blocking=True), tensor.stride()))

    def has_tables(self):
        made = self.case.make(lambda *shape: torch.empty(shape, dtype=torch.bfloat16, device="meta"), self.tokens)
        return not all(tensor.is_floating_point() for tensor in tensors_in(made))

    def forward(self, arguments):
        """The results, and the arguments that get gradients."""
        trained = self.case.trained
        given = [x.detach().requires_grad_() if i in trained else x for i, x in enumerate(arguments.values())]
        return tensors_in(self.case.function(*given)), [given[i] for i in trained]

    def outcome(self, arguments, gradient_for=torch.Tensor.detach):
        """The results, the gradients, and the arguments as the call left them."""
        results, trained = self.forward(arguments)
        outputs = [result for result in results if result.requires_grad]
        gradients = torch.autograd.grad(outputs, trained, [*map(gradient_for, outputs)]) if trained else ()
        return [tensor.detach() for tensor in (*results, *gradients, *tensors_in(arguments))]


def _name(path):
    return ".".join([path[0].key, *(key.name for key in path[1:])])


def named(arguments):
    """An Fp8 argument `a` gives `a.values` and `a.scales`."""
    return {_name(path): leaf for path, leaf in tree_leaves_with_path(arguments) if leaf is not None}


def changed(arguments, change):
    """With `change(name, tensor)` in place of each tensor."""
    return tree_map_with_path(lambda path, leaf: leaf if leaf is None else change(_name(path), leaf), arguments)


def with_one(arguments, name, move):
    """A copy of the arguments, in which `move` makes that of one tensor."""
    return changed(arguments, lambda own, tensor: move(tensor) if own == name else tensor.clone())


def copied(arguments):
    return with_one(arguments, None, None)


def sample(make, tokens, trained=(), selection=""):
    def register(function):
        SAMPLES[function.__name__] = Sample(Case(function, make, trained, ()), tokens, selection)
        return function

    return register


@sample(lambda r, t: (r(2, t, 640), r(2, 264, 640), r(264), r(2, t, 264)), 300, selection="gemm=wide,gemm.cluster_m=2")
def product_in_clusters(a, b, bias, out):
    jitkern.gemm(a, b.mT, bias=bias, out=out)


@sample(lambda r, t: (r(t, 1024), r(128, 1024)), 2, selection="gemm=skinny,gemm.split=2")
def split_product(a, b):
    return jitkern.gemm(a, b.T)


@sample(lambda r, t: (jitkern.quantize(r(t, 1280)), fp8_weight(r, 256, 1280), r(t, 256).float()), 300)
def fp8_product(a, b, out):
    jitkern.gemm(a, b.T, out=out, accumulate=True)


@sample(lambda r, t: (r(t, 320), r(2, 136, 320), r(2, 136), ints(3, t - 1), torch.randperm(t).int(), r(t, 136)), 300)
def gathered_groups(a, b, bias, offsets, rows, out):
    jitkern.grouped_gemm(a, b.mT, offsets, rows=rows, bias=bias, out=out)


@sample(lambda r, t: (r(2, t, 1100),), 140)
def quantize_rows_and_matrices(x):
    return jitkern.quantize(x), jitkern.quantize(x, (1, None)), jitkern.quantize(x, (None, None))


@sample(lambda r, t: (r(t, 272), r(t, 136), r(t).float(), ints(t)), 9)
def gate_both_ways(x, grad, weights, count):
    options = {"activation": "silu", "gate": "halves"}
    return activate(x, **options), activate_backward(grad, x, weights=weights, count=count, **options)[2]


@sample(lambda r, t: (r(t, 64), r(2, 128, 64), r(2, 64, 64), torch.randint(2, (t, 2)), r(t, 2)), 1100, (0, 1, 2, 4))
def trained_experts(x, gate_up, down, ids, weights):
    return jitkern.moe(x, gate_up.mT, down.mT, ids, weights)


@sample(lambda r, t: (r(t, 4, 256), r(t, 2, 256), r(t, 2, 256), r(4).float(), ints(0, 3, t)), 150, (0, 1, 2, 3))
def wide_heads(q, k, v, sinks, offsets):
    bounds = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    return jitkern.attention(q, k, v, sinks=sinks, causal=True, deterministic=True, return_lse=True, **bounds)


@sample(lambda r, t: (*r(3, t, 6, 64), ints(0, 3, t), ints(0, 9, t), ints(2, t), ints(9, t - 20), ints(1, 7)), 800)
def tiles_from_a_counter(q, k, v, cu_seqlens_q, cu_seqlens_k, q_lengths, k_lengths, k_starts):
    bounds = {"q_lengths": q_lengths, "k_lengths": k_lengths, "k_starts": k_starts}
    return jitkern.attention(q, k, v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, window=(99, 0), **bounds)


@sample(
    lambda r, t: (*[r(2, t, 2, 64) for _ in range(5)], r(2, 2, t).float() + 6, r(2, 2, t).float(), ints(t, t - 9)),
    300,
    selection="attention_backward.splits=2",
)
def split_backward(dout, q, k, v, out, lse, dlse, lengths):
    return jitkern.attention_backward(dout, q, k, v, out, lse, dlse=dlse, k_lengths=lengths, deterministic=True)


SAMPLES["joined_backward"] = SAMPLES["split_backward"]._replace(selection="attention_backward.splits=5")


def _paged(heads, page, dim=64, dtype=torch.bfloat16, keys=640):
    """Two sequences, with their new keys and values."""

    def make(r, t):
        pages = -(-keys // page)
        caches = [r(2 * pages, page, 2, dim).to(dtype) for _ in range(2)]
        table, scales = torch.randperm(2 * pages).int().view(2, -1), [r(2, 2).float().exp() for _ in range(2)]
        new = [r(2, t, 2, dim) for _ in range(2)]
        return r(2, t, heads, dim), *caches, ints(keys - t, 5), table, *new, ints(3, 0), *scales, r(2, t, heads, dim)

    return make


def _attend(q, k_cache, v_cache, lengths, table, new_k, new_v, starts, k_scale, v_scale, out):
    options = {"new_k": new_k, "new_v": new_v, "k_starts": starts, "causal": True, "return_lse": True, "out": out}
    scales = {"k_scale": k_scale, "v_scale": v_scale} if k_cache.dtype == E4M3 else {}
    return jitkern.paged_attention(q, k_cache, v_cache, lengths, table, **options, **scales)[1]


for _kind, _make, _tokens, _selection in [
    ("decode_in_teams", _paged(4, 16, dtype=E4M3), 2, "paged_attention.cluster=1"),
    ("decode_in_clusters", _paged(4, 320), 2, "paged_attention.cluster=2"),
    ("prefill_by_rows", _paged(4, 5), 100, "paged_attention.cluster=1"),
    ("prefill_of_gathered_keys", _paged(32, 16, dtype=E4M3, keys=256), 96, "paged_attention.cluster=1"),
]:
    SAMPLES[_kind] = Sample(Case(_attend, _make, (), ()), _tokens, _selection)


@sample(
    lambda r, t: (r(t, 4, 64), *r(2, 4, 128, 2, 64), ints(256, 99), ints(3, 0, 1, 2).view(2, 2), ints(0, t - 1, t)), 200
)
def prefill_from_pages(q, k_cache, v_cache, lengths, table, offsets):
    return jitkern.paged_attention(q, k_cache, v_cache, lengths, table, cu_seqlens_q=offsets, causal=True)


for _case, _tokens in {
    **dict.fromkeys(["fp8_weight_gradient", "masked_experts", "lists", "moe_trained_in_fp8", "merge"], 200),
    **dict.fromkeys(["causal_attention", "latent_decode", "deep_gemm_contiguous"], 300),
}.items():
    SAMPLES[_case] = Sample(CASES[_case], _tokens)

SAMPLES["decode_of_many_sequences"] = Sample(CASES["decode"], 200, "paged_attention.cluster=1")

# These reach every template. The other calls of the operators' tests add the remaining options and the adapters.
CORE = [*SAMPLES]
SAMPLES |= {name: Sample(case, 11) for name, case in CASES.items() if name not in SAMPLES}


def over(names, emulated=()):
    """Parametrises the `sample` fixture. Only the GPU runs those that are not `emulated`."""
    marked = [pytest.param(name, marks=() if name in emulated else pytest.mark.gpu) for name in names]
    return pytest.mark.parametrize("sample", marked, indirect=True)
