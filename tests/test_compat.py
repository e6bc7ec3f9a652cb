"""`jitkern.compat.scaled_dot_product_attention` and `jitkern.compat.install`."""

import importlib
import inspect
import sys

import pytest
import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from jitkern import JitkernError, compat
from jitkern.compat import scaled_dot_product_attention
from tests.support import assert_within, randn

NAMES = ("deep_gemm", "flash_attn", "flash_attn_interface")


def assert_like_torch(q, k, v, *arguments, mask=None, **options):
    """`mask` is the dense form of an `attn_mask` in `arguments`."""
    exact = [tensor.double().requires_grad_() for tensor in (q, k, v)]
    given = [tensor.requires_grad_() for tensor in (q, k, v)]
    expected = functional.scaled_dot_product_attention(*exact, attn_mask=mask, **options)
    actual = scaled_dot_product_attention(*given, *arguments, **options)
    seed = randn(*expected.shape, dtype=q.dtype, device=q.device)
    ours, theirs = torch.autograd.grad(actual, given, seed), torch.autograd.grad(expected, exact, seed.double())
    for name, result, wanted in zip(("out", "dq", "dk", "dv"), (actual, *ours), (expected, *theirs), strict=True):
        assert_within(result, wanted, 2**-6 * wanted.abs().max(), name)


@pytest.mark.parametrize(("queries", "keys"), [(5, 12), (12, 5)])
def test_is_causal_aligns_the_first_query_with_the_first_key(queries, keys, device):
    q, k, v = randn(2, 4, queries, 64, device=device), *randn(2, 2, 2, keys, 64, device=device)
    assert_like_torch(q, k, v, is_causal=True, scale=0.2, enable_gqa=True)


@pytest.mark.parametrize(
    "shapes",
    [
        ((7,), (9,), (9,)),
        ((3, 7), (3, 9), (3, 9)),
        ((2, 3, 2, 7), (2, 3, 2, 9), (2, 3, 2, 9)),
        ((2, 4, 7), (2, 1, 9), (2, 1, 9)),
        ((2, 4, 7), (1, 4, 9), (9,)),
        ((7,), (2, 3, 9), (3, 9)),
        ((2, 1, 7), (2, 3, 9), (2, 3, 9)),
    ],
)
def test_leading_dimensions_broadcast_as_in_torch(shapes):
    assert_like_torch(*[randn(*shape, dim) for shape, dim in zip(shapes, (16, 16, 24), strict=True)])


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_lower_right, 4), (causal_upper_left, 0)])
def test_torchs_causal_biases(bias, diagonal):
    mask = torch.ones(5, 9, dtype=torch.bool).tril(diagonal)
    assert_like_torch(randn(1, 2, 5, 16), randn(1, 2, 9, 16), randn(1, 2, 9, 16), bias(5, 9), mask=mask)


def test_the_signature_is_torchs():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema
    ours = inspect.signature(scaled_dot_product_attention).parameters.values()
    assert [(p.name, p.kind == p.KEYWORD_ONLY, None if p.default is p.empty else p.default) for p in ours] == [
        (argument.name, argument.kwarg_only, argument.default_value) for argument in schema.arguments
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dropout_p": 0.1}, "dropout_p must be 0"),
        ({"attn_mask": torch.ones(5, 5, dtype=torch.bool)}, "attn_mask must be None, causal_lower_right or"),
        ({"attn_mask": causal_lower_right(5, 6)}, "attn_mask must be for 5 queries and 5 keys, got 5 and 6"),
        ({"attn_mask": causal_lower_right(5, 5), "is_causal": True}, "attn_mask must be None with is_causal"),
        ({"query": torch.zeros(2, 4, 5, 16)}, "without enable_gqa, key must have query's 4 heads or 1, got 2"),
        ({"query": torch.zeros(3, 2, 5, 16)}, "must broadcast"),
        ({"key": torch.zeros(16)}, r"key must be a tensor \[..., heads, length, dim\], got shape \[16\]"),
        ({"value": None}, "value must be a tensor"),
    ],
)
def test_what_it_cannot_do_raises(change, message):
    with pytest.raises(JitkernError, match=message):
        scaled_dot_product_attention(**dict.fromkeys(("query", "key", "value"), torch.zeros(2, 2, 5, 16)) | change)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The only folder that packages are found in, and none of the three imported."""
    for name in (*NAMES, "bert_padding"):
        importlib.import_module(f"jitkern.compat.{name}")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])

    def remove():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in NAMES}

    before = remove()
    yield tmp_path
    remove()
    sys.modules.update(before)


def test_after_install_other_libraries_code_runs_unchanged(site):
    with pytest.raises(ImportError):
        import deep_gemm
    assert compat.install() == compat.install() == NAMES
    import deep_gemm.utils.layout
    import flash_attn_interface
    from deep_gemm.testing import calc_diff
    from flash_attn import flash_attn_func
    from flash_attn.bert_padding import pad_input, unpad_input
    from flash_attn.flash_attn_interface import flash_attn_varlen_func

    assert deep_gemm.utils.layout is sys.modules["jitkern.compat.deep_gemm.utils.layout"]
    x, d = randn(8, 64), randn(8, 8)
    deep_gemm.bf16_gemm_nt(x, x, d)
    assert calc_diff(d, x.float() @ x.float().T) < 1e-4

    q, mask = randn(2, 6, 2, 16), torch.arange(6) < torch.tensor([[4], [6]])
    packed, indices, offsets, longest, used = unpad_input(q, mask)
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 4, 10], 6, [4, 6])
    out = flash_attn_varlen_func(packed, packed, packed, offsets, offsets, longest, longest, causal=True)
    for function in (flash_attn_func, flash_attn_interface.flash_attn_func):
        expected = function(q, q, q, causal=True) * mask[..., None, None]
        torch.testing.assert_close(pad_input(out, indices, 2, 6), expected)


@pytest.mark.parametrize("imported", [False, True])
def test_a_real_package_is_replaced_only_on_request(site, imported):
    (site / "deep_gemm").mkdir()
    for file in ("__init__.py", "extra.py"):
        (site / "deep_gemm" / file).write_text("real = True")
    if imported:
        importlib.import_module("deep_gemm.extra")
    assert compat.install() == NAMES[1:]
    assert importlib.import_module("deep_gemm").real
    assert compat.install("deep_gemm", replace=True) == ("deep_gemm",)
    assert importlib.import_module("deep_gemm") is sys.modules["jitkern.compat.deep_gemm"]
    with pytest.raises(ImportError):
        importlib.import_module("deep_gemm.extra")


def test_install_refuses_an_unknown_name(site):
    with pytest.raises(JitkernError, match="one of deep_gemm, flash_attn, flash_attn_interface, got 'vllm'"):
        compat.install("deep_gemm", "vllm")
    assert "deep_gemm" not in sys.modules
