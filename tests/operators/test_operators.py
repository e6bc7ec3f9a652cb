"""The operators themselves, and which eager calls reach them."""

import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only

import jitkern
from jitkern.operators.operation import OPERATIONS
from tests.operators.cases import CASES, Recorder, assert_identical, assert_same_outcome, outcome, tensors_in
from tests.support import randn

QUICK_CHECKS = ("test_schema", "test_autograd_registration", "test_faketensor")

# opcheck copies each argument apart, after which a latent cache's two views are no longer views of one tensor.
CHECKABLE = [name for name in CASES if "latent" not in name]


@pytest.fixture
def allclose_takes_fp8(monkeypatch):
    """opcheck compares arguments before and after a call with torch.allclose, which has no FP8 kernels."""
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **options: allclose(a.double(), b.double(), **options))


def operator_calls(case, where):
    """Each operator's first call in inference, where it is given gradients if it has any, and then in training."""
    for requires_grad in (False, True)[: 1 + bool(case.trained)]:
        with Recorder() as recorder:
            outcome(case.function, case.arguments(11, where, requires_grad=requires_grad))
        for operator, arguments in dict(reversed(recorder.calls)).items():
            arguments = list(tree_map_only(torch.Tensor, torch.detach, arguments))
            if case.trained and not requires_grad and (operation := OPERATIONS[operator._opname]).differentiable:
                for tensor in tensors_in(arguments[: len(operation.operators[-1].schema.plain)]):
                    tensor.requires_grad_(tensor.dtype in (torch.bfloat16, torch.float32))
            yield operator, tuple(arguments)


@pytest.mark.parametrize("name", CHECKABLE)
def test_opcheck(name, where, allclose_takes_fp8):
    for operator, arguments in operator_calls(CASES[name], where):
        torch.library.opcheck(operator, arguments, test_utils=QUICK_CHECKS)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CHECKABLE)
def test_opcheck_of_tracing(name, where):
    for operator, arguments in operator_calls(CASES[name], where):
        torch.library.opcheck(operator, arguments, test_utils="test_aot_dispatch_dynamic")


def test_the_cases_reach_every_operation():
    operators = {operator for case in CASES.values() for operator, _ in operator_calls(case, "cpu")}
    reached = {operator._opname.partition("_with_")[0] for operator in operators}
    assert reached == set(OPERATIONS)


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name != "routing_table"])
def test_a_function_hands_each_argument_on_under_its_own_name(name, monkeypatch):
    operation, seen = OPERATIONS[name], []
    given = {parameter: object() for parameter in operation.parameters}
    given |= {parameter: [object()] for parameter in given.keys() & {"outs", "lses"}}
    if name == "listed_gemm":
        given |= {parameter: [object()] for parameter in ("a", "b", "out")}
    calls = [given]
    if name == "grouped_gemm":  # which takes one table at a time
        tables = dict.fromkeys(("offsets", "counts", "spans"))
        calls = [given | tables | {table: object()} for table in tables]
    monkeypatch.setattr(operation, "call", seen.append)
    with Recorder():
        for arguments in calls:
            operation.function(**arguments)
    assert seen == calls


def test_warm_calls_stay_out_of_the_dispatcher_until_torch_must_see_them(device, monkeypatch):
    x, w, q = randn(16, 64, device=device), randn(64, 32, device=device), randn(1, 9, 2, 64, device=device)
    k, v = q + 1, q + 2

    def both(x, w, q, k, v):
        return jitkern.gemm(x, w), jitkern.attention(q, k, v)

    with monkeypatch.context() as patch:
        for operation in OPERATIONS.values():
            patch.setattr(operation, "call", None)
        expected = [both(x, w, q, k, v) for _ in range(3)][-1]
    graph = make_fx(both)(x, w, q, k, v)
    assert "jitkern.gemm" in graph.code and "jitkern.attention" in graph.code
    assert_identical(graph(x, w, q, k, v), expected)
    with torch.autocast(device.type, torch.float16):
        assert [result.dtype for result in both(x, w, q, k, v)] == [torch.float16] * 2


def test_calls_below_a_mode_do_not_spoil_the_shortcut(device, monkeypatch):
    x, w = randn(16, 64, device=device), randn(64, 32, device=device)
    with Recorder():
        expected = [jitkern.gemm(x, w) for _ in range(3)]
    warm = [jitkern.gemm(x, w) for _ in range(2)]
    monkeypatch.setattr(sys.modules[jitkern.gemm.__module__], "intercepted", None)  # which follows the shortcut
    assert_identical([*warm, jitkern.gemm(x, w)], expected)


def test_fake_tensors_and_wrapper_subclasses_work(where):
    a, other, b = randn(8, 64, device=where), randn(8, 64, device=where), randn(64, 32, device=where)
    pair = jitkern.gemm(TwoTensor(a, other), b)
    assert_identical((pair.a, pair.b), (jitkern.gemm(a, b), jitkern.gemm(other, b)))
    with FakeTensorMode() as mode:
        assert jitkern.gemm(mode.from_tensor(a), mode.from_tensor(b), gate="halves").shape == (8, 16)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("name", "cast"), [("linear", (0, 1)), ("experts", (0, 1)), ("moe", (0, 1, 2)), ("causal_attention", (0, 1, 2))]
)
def test_autocast_casts_the_operands(name, cast, compiled, where):
    case = CASES[name]
    function = torch.compile(case.function, backend="aot_eager", fullgraph=True) if compiled else case.function

    def automatic(*arguments):
        with torch.autocast(where.type, torch.bfloat16):
            return function(*arguments)

    def by_hand(*arguments):
        return case.function(*[x.bfloat16() if position in cast else x for position, x in enumerate(arguments)])

    first, second = (case.arguments(11, where, torch.float32, requires_grad=True) for _ in range(2))
    assert_same_outcome(outcome(automatic, first), outcome(by_hand, second))


@pytest.mark.parametrize("name", ["accumulate", "quantize_every_way", "attention_by_hand", "merge"])
def test_autocast_leaves_other_calls_as_they_are(name, where):
    case = CASES[name]
    with torch.autocast(where.type, torch.bfloat16):
        actual = outcome(case.function, case.arguments(11, where, torch.float16))
    assert_same_outcome(actual, outcome(case.function, case.arguments(11, where, torch.float16)))
