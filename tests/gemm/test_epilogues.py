"""Gates, outputs in FP8, gathered rows and biases for each group."""

import random
from dataclasses import astuple, replace
from functools import cache
from itertools import accumulate, pairwise

import pytest

import jitkern
from jitkern import Fp8, JitkernError
from jitkern.gemm.enumeration import legal_configs
from jitkern.runtime.selection import force
from tests.gemm.support import BF16, E4M3, E5M2, F16, F32, assert_product, exact, int32, matrix, operands, padded
from tests.support import assert_guards_intact, poisoned, randn

SIZES = [0, 1, 131, 0, 64, 200, 17]


def gathered_call(device, dtype, n, k, layout="nt", **options):
    """70 tokens, which the groups name in any order."""
    ends, columns = list(accumulate(SIZES)), n * (2 if options.get("gate") else 1)
    a = matrix(70, k, device=device, dtype=dtype)
    b = operands(1, columns, k, device=device, dtype=dtype, batch=(len(SIZES),), layout=layout)[1]
    rows = int32([random.randrange(70) for _ in range(ends[-1] + 5)], device)
    return (a, b, int32(ends, device)), {"rows": rows, "bias": randn(len(SIZES), columns, device=device), **options}


def assert_gathered(out, arguments, options):
    (a, b, offsets), gating = arguments, {name: options.get(name) for name in ("activation", "gate")}
    left, ends = exact(a)[options["rows"]], offsets.tolist()
    for group, (begin, end) in enumerate(pairwise([0, *ends])):
        own = Fp8(out.values[begin:end], out.scales[begin:end]) if isinstance(out, Fp8) else out[begin:end]
        bias = options["bias"][group]
        assert_product(own, left[begin:end], exact(b)[group], bias=bias, **gating, fp8=isinstance(b, Fp8))
    assert not exact(out)[ends[-1] :].any()


KINDS = {
    "bf16": (BF16, {"gate": "halves", "activation": "silu"}),
    "interleaved": (BF16, {"gate": "interleaved", "activation": "clamped_silu"}),
    "fp8": (E4M3, {"gate": "halves", "activation": "gelu"}),
    "requantised": (E4M3, {"gate": "halves", "activation": "silu", "out_dtype": E4M3}),
    "ungated": (BF16, {"out_dtype": E4M3}),
}


@cache
def config_cases():
    """Every legal config on the GPU. The emulator takes one of each family, cluster and order."""
    cases = []
    for kind, (dtype, options) in KINDS.items():
        arguments, options = gathered_call("meta", dtype, 272, 400, **options)
        problem = jitkern.plan(jitkern.grouped_gemm, *arguments, **options).problem
        every = list({replace(c, stages=0): c for c in legal_configs(problem.traits, problem.load, 2)}.values())
        sample = {(c.family, c.cluster, c.dealt): c for c in random.Random(0).sample(every, len(every))}.values()
        for config in every:
            name = "-".join(map(str, (kind, *astuple(config))))
            cases.append(pytest.param(kind, config, id=name, marks=() if config in sample else pytest.mark.gpu))
    return cases


@pytest.mark.parametrize(("kind", "config"), config_cases())
def test_gathered_configs(device, monkeypatch, use_sms, kind, config):
    monkeypatch.setenv("JITKERN_KERNEL", force("grouped_gemm", config))
    use_sms(2)
    arguments, options = gathered_call(device, KINDS[kind][0], 272, 400, **KINDS[kind][1])
    assert_gathered(jitkern.grouped_gemm(*arguments, **options), arguments, options)


@pytest.mark.parametrize(
    ("dtype", "n", "k", "layout", "options"),
    [
        (F16, 72, 37, "nn", {"gate": "interleaved", "activation": "gelu_tanh"}),
        (BF16, 136, 64, "nn", {"gate": "halves", "activation": "relu", "out_dtype": F32}),
        (BF16, 21, 130, "nn", {"gate": "halves", "out_dtype": E5M2}),
        (E4M3, 150, 135, "nt", {"gate": "halves", "activation": "silu"}),
        (E4M3, 150, 135, "nt", {"gate": "interleaved", "activation": "clamped_silu", "out_dtype": E4M3}),
    ],
)
@pytest.mark.parametrize("kernels", [True, False])
def test_odd_sizes_and_layouts(device, monkeypatch, kernels, dtype, n, k, layout, options):
    if not kernels:
        monkeypatch.setenv("JITKERN_KERNEL", "reference")
    arguments, options = gathered_call(device, dtype, n, k, layout, **options)
    assert_gathered(jitkern.grouped_gemm(*arguments, **options), arguments, options)


@pytest.mark.parametrize(
    ("dtype", "layout", "gate", "selection"),
    [
        (BF16, "nt", "halves", "gemm=skinny,gemm.split=3"),
        (BF16, "nn", "halves", "gemm=skinny,gemm.cluster_n=2"),
        (BF16, "tn", "interleaved", "gemm=wide,gemm.split=2"),
        (BF16, "nn", "halves", "gemm=wide,gemm.cluster_m=2"),
        (E4M3, "nt", "halves", "gemm=wide,gemm.split=2"),
        (E4M3, "nt", "interleaved", "gemm=wide,gemm.cluster_n=2"),
    ],
)
def test_dense_gates(device, monkeypatch, use_sms, dtype, layout, gate, selection):
    monkeypatch.setenv("JITKERN_KERNEL", selection)
    use_sms(132)
    (a, b), bias = operands(40, 400, 520, device=device, dtype=dtype, layout=layout), randn(400, device=device)
    out = padded(poisoned(40, 200, device=device))
    jitkern.gemm(a, b, bias=bias, activation="silu", gate=gate, out=out)
    assert_product(out, a, b, bias=bias, activation="silu", gate=gate)
    assert_guards_intact(out)


def test_an_fp8_output_feeds_the_next_product(device):
    x, w = randn(3, 4, 2, 9, 64, device=device)[:, :3, :, :5], matrix(200, 64, device=device).T
    hidden = jitkern.gemm(x, w, activation="gelu", out_dtype=E4M3)
    assert_product(hidden, x, w, activation="gelu")
    assert jitkern.plan(jitkern.gemm, hidden, matrix(8, 200, device=device, dtype=E4M3).mT).workspace_bytes == 0
    spread = randn(2, 4, 3, 3, 9, 64, device=device)[:, :3, :2, :2, :5]  # more batch dimensions than one launch takes
    assert_product(jitkern.gemm(spread, w, activation="gelu", out_dtype=E4M3), spread, w, activation="gelu")


def test_wrong_rows_are_clamped_and_explained(device, monkeypatch):
    a, b = matrix(9, 64, device=device), matrix(1, 16, 64, device=device).mT
    offsets, rows = int32([4], device), int32([-(2**31), 7, 3, 7, 9, 7, 2**31 - 1], device)[::2]
    assert_product(jitkern.grouped_gemm(a, b, offsets, rows=rows), a[[0, 3, 8, 8]], b[0])
    monkeypatch.setenv("JITKERN_CHECK", "1")
    with pytest.raises(JitkernError, match=r"rows must lie between 0 and 8, but rows\[0\]"):
        jitkern.grouped_gemm(a, b, offsets, rows=rows)


def test_without_depth_the_bias_is_still_accumulated(device):
    a, b = matrix(6, 0, device=device), matrix(2, 8, 0, device=device).mT
    bias, initial = randn(2, 8, dtype=F32, device=device), randn(6, 8, dtype=F32, device=device)
    out = jitkern.grouped_gemm(a, b, int32([1, 4], device), bias=bias, out=initial.clone(), accumulate=True)
    assert out[:4].equal(initial[:4] + bias[[0, 1, 1, 1]]) and out[4:].equal(initial[4:])


def test_refusals():
    a, b, table = randn(4, 8), randn(2, 8, 6), int32([2, 4], "cpu")
    for message, call in {
        "gate must be one of halves, interleaved": lambda: jitkern.gemm(a, b[0], gate=True),
        "even number of columns, got 5": lambda: jitkern.gemm(a, b[0, :, :5], gate="halves"),
        "needs gate=": lambda: jitkern.gemm(a, b[0], activation="clamped_silu"),
        "so out must be None": lambda: jitkern.gemm(a, b[0], out=randn(4, 6), out_dtype=E4M3),
        r"bias must have shape \[2, 6\]": lambda: jitkern.grouped_gemm(a, b, table, bias=randn(6)),
        "rows only with groups along M": lambda: jitkern.grouped_gemm(a, b[0], table, rows=table),
        "along K take no bias": lambda: jitkern.grouped_gemm(a, b[0], table, activation="relu"),
        "takes gate only with stacked": lambda: jitkern.grouped_gemm([a], [b[0]], gate="halves"),
        "no output in FP8": lambda: jitkern.grouped_gemm([a], [b[0]], out_dtype=E4M3),
        "three columns, got four": lambda: jitkern.grouped_gemm(a, b, spans=table.repeat(1, 2), out_dtype=E4M3),
        "a must have a row": lambda: jitkern.grouped_gemm(a[:0], b, table, rows=table),
    }.items():
        with pytest.raises(JitkernError, match=message):
            call()
