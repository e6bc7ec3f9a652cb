"""Compiled calls give what eager calls give."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import jitkern
from jitkern import JitkernError
from jitkern.operators.operation import OPERATIONS
from tests.operators.cases import CASES, Case, assert_identical, assert_same_outcome, ints, outcome, tensors_in
from tests.support import randn

compile_whole = partial(torch.compile, backend="aot_eager", fullgraph=True)


def assert_like_eager(function, case, where, tokens=11):
    first, second = (case.arguments(tokens, where, requires_grad=True) for _ in range(2))
    assert_same_outcome(outcome(function, first), outcome(case.function, second))


def with_dynamic_tokens(compiled, case):
    """Marks the sizes that follow the number of tokens."""
    one, other = (tensors_in(case.arguments(tokens)) for tokens in (4, 5))

    def call(*arguments):
        for tensor, first, second in zip(tensors_in(arguments), one, other, strict=True):
            for dim in range(tensor.dim()):
                if first.shape[dim] != second.shape[dim]:
                    torch._dynamo.mark_dynamic(tensor, dim)
        return compiled(*arguments)

    return call


@pytest.mark.parametrize("name", CASES)
def test_one_whole_graph_serves_every_number_of_tokens(name, where):
    case, backend = CASES[name], CompileCounterWithBackend("aot_eager")
    compiled = with_dynamic_tokens(compile_whole(case.function, backend=backend), case)
    for tokens in case.token_counts:
        assert_like_eager(compiled, case, where, tokens)
    assert backend.frame_count == 1


def test_inductor_writes_to_a_view_whose_offset_follows_the_tokens(where):
    def second_half(x, w, halves):
        jitkern.gemm(x, w.T, out=halves[1])

    case = Case(second_half, lambda r, t: (r(t, 64), r(32, 64), r(2, t, 32)), (), ())
    with torch.compiler.config.patch(force_disable_caches=True):
        assert_like_eager(with_dynamic_tokens(torch.compile(second_half, fullgraph=True), case), case, where)


def test_a_public_function_compiles_by_itself(where):
    q = randn(1, 9, 2, 64, device=where)
    assert_identical(compile_whole(jitkern.attention)(q, q, q, causal=True), jitkern.attention(q, q, q, causal=True))


def test_the_number_of_tokens_may_depend_on_data(where):
    def experts(x, w, offsets):
        count = offsets[-1].item()
        torch._check(count >= 0)
        torch._check(count <= x.shape[0])
        return jitkern.grouped_gemm(jitkern.quantize(x[:count]), jitkern.quantize(w, (128, 128)).mT, offsets)

    x, w = randn(20, 128, device=where), randn(2, 128, 128, device=where)
    compiled = compile_whole(experts)
    for offsets in (ints(3, 17), ints(0, 1), ints(0, 0)):
        assert_identical(compiled(x, w, offsets.to(where)), experts(x, w, offsets.to(where)))


@pytest.mark.parametrize(
    ("name", "strict"), [("flash_attn_cache", False), ("fp8_linear", False), ("gated_into_fp8", True)]
)
def test_export_keeps_the_operators(name, strict, where):
    case = CASES[name]
    module = type("Layer", (torch.nn.Module,), {"forward": lambda self, *arguments: case.function(*arguments)})()
    program = torch.export.export(module, tuple(case.arguments(11, where)), strict=strict)
    assert "torch.ops.jitkern." in str(program.graph)
    assert_like_eager(program.module(), case, where)


def test_a_bad_argument_is_explained_when_the_graph_runs(where):
    x = randn(8, 64, device=where)
    with pytest.raises(JitkernError, match="a has 64 columns, so b must have as many rows, got 8"):
        compile_whole(lambda x: jitkern.gemm(x, x))(x)
    with pytest.raises(JitkernError, match=r"q must be \[batch, length, heads, dim\]"):
        compile_whole(lambda x: jitkern.attention(x, x, x, return_lse=True))(x)


@pytest.mark.parametrize("name", ["accumulate", "decode", "quantize_every_way"])
def test_a_gradient_is_never_dropped(name, where):
    case = CASES[name]
    first, *others = case.arguments(11, where)
    with pytest.raises(RuntimeError, match="has no gradient, but an argument requires one"):
        compile_whole(case.function)(first.requires_grad_(), *others)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["linear", "packed_attention"])
def test_checkpointing_recomputes(name, compiled, where):
    case = CASES[name]

    def function(*arguments):
        return checkpoint(case.function, *arguments, use_reentrant=False)

    assert_like_eager(compile_whole(function) if compiled else function, case, where)


@pytest.mark.parametrize("kept", [False, True])
def test_selective_checkpointing_can_keep_attention(kept, where, monkeypatch):
    case, operation, calls = CASES["causal_attention"], OPERATIONS["attention"], []
    monkeypatch.setattr(operation, "function", lambda **given: calls.append(1) or jitkern.attention(**given))
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.jitkern.attention.default] if kept else [])
    assert_like_eager(partial(checkpoint, case.function, use_reentrant=False, context_fn=contexts), case, where)
    assert len(calls) == (1 if kept else 2)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["linear", "moe", "packed_attention", "decode", "deep_gemm_masked"])
def test_inductor_replays_cuda_graphs(name, where):
    case = CASES[name]
    compiled = torch.compile(case.function, fullgraph=True, mode="reduce-overhead")
    arguments = case.arguments(40, where, requires_grad=True)
    for tensor in tensors_in(arguments):
        torch._dynamo.mark_static_address(tensor)  # as a cache must be, for a graph to write to it
    for step in range(4):
        fresh = case.arguments(40, where, requires_grad=True, seed=step)
        for tensor, values in zip(tensors_in(arguments), tensors_in(fresh), strict=True):
            tensor.data.copy_(values)
        torch.compiler.cudagraph_mark_step_begin()
        with pytest.MonkeyPatch.context() as patch:
            if step == 3:  # a replay calls no Python
                for operation in OPERATIONS.values():
                    patch.setattr(operation, "function", None)
            actual = outcome(compiled, arguments)
        assert_same_outcome(actual, outcome(case.function, fresh))
