"""`flash_attn_with_kvcache` in both adapters. Arguments go by position wherever the order is part of the interface."""

import pytest
import torch

import jitkern
from jitkern.compat import flash_attn as fa2
from jitkern.compat import flash_attn_interface as fa3
from tests.attention.oracle import assert_right, integers, offsets
from tests.attention.paged_oracle import assert_paged_right, cached, copy_of_caches, fresh
from tests.support import randn

OPTIONS = {"scale": 0.2, "causal": True, "window": (90, 0)}


def qkv(call):
    return call["q"], call["k_cache"], call["v_cache"]


def rotated(x, angles, interleaved):
    """As complex numbers. Angles are multiples of a right angle, so that the result is exact."""
    half, out = angles.shape[-1], x.clone()
    pairs = x[..., : 2 * half].double().unflatten(-1, (half, 2) if interleaved else (2, half))
    turned = torch.view_as_complex((pairs if interleaved else pairs.mT).contiguous()) * 1j ** angles.unsqueeze(-2)
    turned = torch.view_as_real(turned)
    out[..., : 2 * half] = (turned if interleaved else turned.mT).flatten(-2)
    return out


def tables(angles):
    return [function(angles * torch.pi / 2).round().bfloat16() for function in (torch.cos, torch.sin)]


@pytest.mark.parametrize("version", [2, 3])
def test_append_with_pages_and_left_padding(device, version):
    call, starts = cached(device, [130, 0, 20], 2, room=2), integers([50, 0, 3], device)
    new, before = fresh(call), copy_of_caches(call)
    cache = call["lengths"], None, starts, call["page_table"]
    if version == 2:
        tail = 0.2, True, (90, -1), 0.0, True, None, 3, True
        out, lse = fa2.flash_attn_with_kvcache(*qkv(call), *new.values(), None, None, *cache, *tail)
    else:
        tail = *[None] * 7, 0.2, True, (90, -1), 0, 0.0, True, fa3.get_scheduler_metadata(3, 2), 3, True, 8, True
        out, lse, _, _ = fa3.flash_attn_with_kvcache(*qkv(call), *new.values(), None, None, None, *cache, *tail)
    assert_paged_right(out, lse, call | before, **new, k_starts=starts, **OPTIONS)
    assert torch.equal(call["v_cache"].view(torch.int16), before["v_cache"].view(torch.int16))


@pytest.mark.parametrize(("module", "empty"), [(fa2, torch.inf), (fa3, -torch.inf)])
def test_plain_caches(device, module, empty):
    q, k, v = randn(2, 1, 4, 64, device=device), *randn(2, 3, 70, 2, 64, device=device)
    assert_right(module.flash_attn_with_kvcache(q, k, v), None, q, k[:2], v[:2])
    chosen = integers([2, 0], device)
    out = module.flash_attn_with_kvcache(q, k, v, cache_seqlens=33, cache_batch_idx=chosen)
    assert_right(out, None, q, k[chosen, :33], v[chosen, :33])
    out, lse, *_ = module.flash_attn_with_kvcache(q, k, v, cache_seqlens=0, return_softmax_lse=True)
    assert not out.any() and (lse == empty).all()


@pytest.mark.parametrize(
    ("module", "interleaved", "causal"), [(fa2, True, True), (fa2, False, False), (fa3, False, True)]
)
def test_rotary(device, module, interleaved, causal):
    call, angles = cached(device, [30, 0], 3, page=None, room=3), torch.randint(4, (40, 16)).double().to(device)
    new, before = fresh(call), copy_of_caches(call)
    cos, sin = tables(angles)
    rotary = {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}
    out = module.flash_attn_with_kvcache(
        *qkv(call), *new.values(), **rotary, cache_seqlens=call["lengths"], causal=causal
    )
    positions = integers([[30, 31, 32], [0, 1, 2]], device)
    q = rotated(call["q"], angles[positions if causal else positions[:, :1]], interleaved)
    new["new_k"] = rotated(new["new_k"], angles[positions], interleaved)
    assert_paged_right(out, None, call | before | {"q": q}, **new, causal=causal)


def test_fa3_packed_with_rotary_sinks_and_rows_of_the_table(device):
    call, angles = cached(device, [30, 5], [2, 1], room=3), torch.randint(4, (40, 32)).double().to(device)
    new, before, sinks = fresh(call, 4), copy_of_caches(call), randn(4, dtype=torch.float32, device=device)
    new_offsets, given = offsets([1, 3], device), torch.empty_like(call["q"])
    out = fa3.flash_attn_with_kvcache(
        *(*qkv(call), *new.values(), None, *tables(angles), call["lengths"], integers([1, 0], device), None),
        *(call["page_table"].flip(0), call["cu_seqlens_q"], new_offsets, 2, integers([7, 20], device)),
        causal=True,
        sinks=sinks,
        out=given,
    )
    q, new["new_k"] = rotated(call["q"], angles[[7, 8, 20]], True), rotated(new["new_k"], angles[[7, 20, 21, 22]], True)
    assert out is given
    assert_paged_right(out, None, call | before | {"q": q}, **new, cu_seqlens_new=new_offsets, causal=True, sinks=sinks)


def test_fa3_fp8(device):
    call = cached(device, [100, 7], dim=128, cache_dtype=torch.float8_e4m3fn)
    q, scales = call["q"].to(torch.float8_e4m3fn), torch.rand(3, 2, 2).add(0.5).to(device)
    descales = dict(zip(("q_descale", "k_descale", "v_descale"), scales, strict=True))
    out = fa3.flash_attn_with_kvcache(
        q, *qkv(call)[1:], cache_seqlens=call["lengths"], page_table=call["page_table"], **descales
    )
    assert_paged_right(out, None, call | {"q": q.bfloat16()}, k_scale=scales[0] * scales[1], v_scale=scales[2])


def test_fa3_mla(device):
    call = cached(device, [70, 7], heads=16, kv_heads=1, dim=576, room=1)
    new, before = fresh(call), copy_of_caches(call)
    (qv, q), (v, k), (v_cache, k_cache) = (x.split([512, 64], -1) for x in (call["q"], new["new_k"], call["k_cache"]))
    cache = {"cache_seqlens": call["lengths"], "page_table": call["page_table"]}
    assert_paged_right(fa3.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, qv, **cache), None, call | before, **new)
    with pytest.raises(jitkern.JitkernError, match="of one tensor"):
        fa3.flash_attn_with_kvcache(q, k_cache.clone(), v_cache, qv=qv, **cache)
    with pytest.raises(jitkern.JitkernError, match="qv must have shape"):
        fa3.flash_attn_with_kvcache(q, k_cache, v_cache, qv=qv[:1], **cache)
    with pytest.raises(jitkern.JitkernError, match="v must be a tensor"):
        fa3.flash_attn_with_kvcache(q, k_cache, v_cache, k, qv=qv, **cache)


def test_fa3_mla_with_a_head_dimension_added_after_slicing(device):
    call = cached(device, [70, 7], heads=16, kv_heads=1, dim=576)
    qv, q = call["q"].split([512, 64], -1)
    v_cache, k_cache = (part.unsqueeze(-2) for part in call["k_cache"].squeeze(-2).split([512, 64], -1))
    cache = {"cache_seqlens": call["lengths"], "page_table": call["page_table"]}
    assert_paged_right(fa3.flash_attn_with_kvcache(q, k_cache, v_cache, qv=qv, **cache), None, call)


@pytest.mark.parametrize("tokens", [2, [2, 1]])
def test_the_checking_mode_explains_a_short_rotary_table(monkeypatch, tokens):
    monkeypatch.setenv("JITKERN_CHECK", "1")
    call = cached("cpu", [7, 3], tokens, page=None, room=2)

    def attend(positions, lengths=call["lengths"]):
        arguments = *qkv(call), *fresh(call).values(), None, *randn(2, positions, 8), lengths
        fa3.flash_attn_with_kvcache(*arguments, cu_seqlens_q=call["cu_seqlens_q"])

    attend(9)
    with pytest.raises(jitkern.JitkernError, match=r"last row of rotary_cos\)\[0\] is 8"):
        attend(8)
    with pytest.raises(jitkern.JitkernError, match=r"cache_seqlens must have shape \[2\]"):
        attend(9, integers([7, 3, 1], "cpu"))


def test_fa2_packed_with_a_block_table(device):
    call = cached(device, [130, 20], [9, 20])
    edges = call["cu_seqlens_q"], offsets([130, 20], device)
    tail = 0.0, 0.2, True, (90, -1), 0.0, None, False, True, call["page_table"]
    assert_paged_right(*fa2.flash_attn_varlen_func(*qkv(call), *edges, 20, 130, *tail)[:2], call, **OPTIONS)


@pytest.mark.parametrize(
    ("module", "arguments", "message"),
    [
        (fa2, {"alibi_slopes": torch.ones(4)}, "alibi_slopes is not supported"),
        (fa3, {"attention_chunk": 8}, "attention_chunk is not supported"),
        (fa2, {"k": randn(1, 1, 2, 64), "v": randn(1, 1, 2, 64)}, "need cache_seqlens"),
        (fa3, {"rotary_cos": randn(9, 8), "rotary_sin": randn(9, 8)}, "need k and v"),
        (fa2, {"rotary_cos": randn(9, 8)}, "rotary_sin must be a tensor"),
        (fa2, {"rotary_cos": randn(9, 33), "rotary_sin": randn(9, 33)}, "at most 32"),
        (fa3, {"cache_batch_idx": torch.zeros(1, dtype=torch.int64)}, "cache_batch_idx must be torch.int32"),
    ],
)
def test_bad_arguments(module, arguments, message):
    with pytest.raises(jitkern.JitkernError, match=message):
        module.flash_attn_with_kvcache(*qkv(cached("cpu", [4], page=None)), **arguments)
