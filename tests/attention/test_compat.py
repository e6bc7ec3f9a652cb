"""The FlashAttention adapters. Arguments go by position wherever the order is part of the interface."""

import pytest
import torch

import jitkern
from jitkern.compat import flash_attn as fa2
from jitkern.compat import flash_attn_interface as fa3
from jitkern.reference import attention as reference
from tests.attention.oracle import assert_right, batched, integers, offsets, packed
from tests.support import assert_within, randn

OPTIONS = {"scale": 0.2, "causal": True, "window": (20, 0)}
FA2_TAIL = (0.0, 0.2, True, (20, -1), 0.0, None, True, True)
FA3_TAIL = (0.2, True, None, None, None, None, (20, -1), 0, 0.0, 4, True, True, 8, True)


def test_fa2_batched(device):
    qkv = randn(2, 50, 3, 2, 64, device=device)
    q, k, v = qkv.unbind(2)
    assert_right(fa2.flash_attn_func(q, k, v), None, q, k, v)
    for out, lse, mask in (
        fa2.flash_attn_func(q, k, v, *FA2_TAIL),
        fa2.flash_attn_kvpacked_func(q, qkv[:, :, 1:], *FA2_TAIL),
        fa2.flash_attn_qkvpacked_func(qkv, *FA2_TAIL),
    ):
        assert_right(out, lse, q, k, v, **OPTIONS)
        assert mask.numel() == 0


def test_fa2_packed(device):
    qkv, edges = randn(70, 3, 2, 64, device=device), offsets([45, 25], device)
    q, k, v = qkv.unbind(1)
    for out, lse, _ in (
        fa2.flash_attn_varlen_func(q, k, v, edges, edges, 45, 45, *FA2_TAIL),
        fa2.flash_attn_varlen_kvpacked_func(q, qkv[:, 1:], edges, edges, 45, 45, *FA2_TAIL),
        fa2.flash_attn_varlen_qkvpacked_func(qkv, edges, 45, *FA2_TAIL),
    ):
        assert_right(out, lse, q, k, v, cu_seqlens_q=edges, cu_seqlens_k=edges, **OPTIONS)


def test_fa3_batched(device):
    qkv = randn(2, 50, 3, 2, 64, device=device)
    q, k, v = qkv.unbind(2)
    assert_right(*fa3.flash_attn_func(q, k, v, *FA3_TAIL), q, k, v, **OPTIONS)
    assert_right(fa3.flash_attn_qkvpacked_func(qkv, 0.2, True, window_size=(20, 0)), None, q, k, v, **OPTIONS)
    fused = qkv.flatten(2, 3)
    assert_right(fa3.flash_attn_qkvpacked_func(fused, num_heads_q=4), None, *fused.split([4, 1, 1], 2))


def test_fa3_packed_with_used_lengths(device):
    tensors, bounds = packed(device, [45, 25], [60, 30], heads=2)
    used = {"q_lengths": integers([40, 25], device), "k_lengths": integers([50, 9], device)}
    result = fa3.flash_attn_varlen_func(*tensors, *bounds.values(), 45, 60, *used.values(), *FA3_TAIL)
    assert_right(*result, *tensors, **bounds, **used, **OPTIONS)


@pytest.mark.parametrize(("module", "empty"), [(fa2, torch.inf), (fa3, -torch.inf)])
def test_softcap_and_the_lse_of_a_row_without_keys(device, module, empty):
    q, k, v = batched(device, 1, 9, 4)
    out, lse, *_ = module.flash_attn_func(q, k, v, causal=True, softcap=1.5, return_attn_probs=True)
    assert_right(out, None, q, k, v, causal=True, softcap=1.5)
    assert (lse[..., :5] == empty).all() and lse[..., 5:].isfinite().all()


def test_fa3_combine(device):
    outs, lses = (randn(9, 2, 7, 3, *dim, dtype=torch.float32, device=device) for dim in ([12], []))
    exact, exact_lse = reference.merge_attention(outs.double(), lses.double().mT)
    given = torch.empty_like(outs[0], dtype=torch.float16)
    for out, lse in fa3.flash_attn_combine(outs, lses, given), fa3.flash_attn_combine(outs, lses, None, torch.float16):
        assert out.dtype == torch.float16
        assert_within(out, exact, 2e-3)
        assert_within(lse, exact_lse.mT, 1e-5)
    assert_within(given, exact, 2e-3)


@pytest.mark.parametrize(
    ("module", "name"),
    [(fa2, name) for name in ("dropout_p", "alibi_slopes")]
    + [(fa3, name) for name in ("qv", "q_descale", "k_descale", "v_descale", "attention_chunk")],
)
def test_unsupported_arguments_raise(module, name):
    tensors, bounds = packed("cpu", [4])
    value = {"dropout_p": 0.1, "attention_chunk": 2}.get(name, torch.zeros(1))
    with pytest.raises(jitkern.JitkernError, match=f"{name} is not supported"):
        module.flash_attn_varlen_func(*tensors, *bounds.values(), 4, 4, **{name: value})
    with pytest.raises(jitkern.JitkernError, match=f"{name} is not supported"):
        module.flash_attn_func(*batched("cpu", 1, 4, 4), **{name: value})


def test_errors_name_the_adapters_own_arguments():
    q, k, v = batched("cpu", 1, 4, 4, heads=2)
    for name, call in [
        ("qkv", lambda: fa3.flash_attn_qkvpacked_func(None, num_heads_q=1)),
        ("out_partial", lambda: fa3.flash_attn_combine([q], [q])),
        ("out_partial", lambda: fa3.flash_attn_combine(q[0, 0], torch.zeros(2))),
        ("lse_partial", lambda: fa3.flash_attn_combine(q[None], torch.zeros(1, 1, 2, 4))),
        ("cu_seqlens_k", lambda: fa2.flash_attn_varlen_func(q[0], k, v, None, None, 4, 4, block_table=q)),
    ]:
        with pytest.raises(jitkern.JitkernError, match=f"^{name} must"):
            call()
