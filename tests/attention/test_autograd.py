"""Gradients through attention, merge_attention and the FlashAttention adapters."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import jitkern
from jitkern.attention import backward_api
from jitkern.compat import flash_attn as fa2
from jitkern.compat import flash_attn_interface as fa3
from jitkern.reference import attention as reference
from tests.attention.backward_oracle import assert_gradients
from tests.attention.oracle import batched, offsets, packed
from tests.support import assert_within, randn


def tracked(tensors):
    return [tensor.requires_grad_() for tensor in tensors]


def test_every_option_reaches_the_backward(device):
    tensors, bounds = packed(device, [40, 0, 150], [150, 3, 140])
    q, k, v, sinks = tracked([*tensors, randn(1, dtype=torch.float32, device=device)])
    options = {"sinks": sinks, "window": [70, 9], "q_offset": 3, "scale": 0.1, "softcap": 4.0, **bounds}
    out, lse = jitkern.attention(q, k, v, return_lse=True, **options)
    dout, dlse = torch.randn_like(out), torch.randn_like(lse)
    assert_gradients(torch.autograd.grad((out, lse), (q, k, v, sinks), (dout, dlse)), dout, q, k, v, dlse, **options)


@pytest.mark.parametrize("through", ["out", "lse"])
def test_a_sum_of_either_result_alone(device, through):
    q, k, v = tracked(batched(device, 2, 30, 40))
    out, lse = jitkern.attention(q, k, v, causal=True, return_lse=True)
    (out if through == "out" else lse).sum().backward()
    dout, dlse = torch.full_like(out, through == "out"), torch.full_like(lse, through == "lse")
    assert_gradients((q.grad, k.grad, v.grad), dout, q, k, v, dlse, causal=True)


@pytest.mark.parametrize("index", range(4))
def test_any_one_argument_gets_its_gradient_after_a_warm_call(device, index):
    *tensors, sinks = arguments = [*batched(device, 1, 8, 8), randn(1, dtype=torch.float32, device=device)]
    options = {"sinks": sinks} if index == 3 else {}
    out, lse = jitkern.attention(*tensors, **options, return_lse=True)
    assert not jitkern.attention(*tensors, **options).requires_grad
    expected = jitkern.attention_backward(out, *tensors, out, lse, **options)[index]
    arguments[index].requires_grad_()
    jitkern.attention(*tensors, **options).backward(out)
    assert torch.equal(arguments[index].grad, expected)


def test_checkpointing_and_a_second_backward_give_the_same_bits(device):
    leaves = tracked(batched(device, 1, 30, 40))
    out, again = jitkern.attention(*leaves), checkpoint(jitkern.attention, *leaves, use_reentrant=False)
    dout = torch.randn_like(out)
    first = torch.autograd.grad(out, leaves, dout, retain_graph=True)
    for result in out, again:
        assert all(map(torch.equal, first, torch.autograd.grad(result, leaves, dout)))


def test_second_derivatives_and_changed_inputs_are_refused(device):
    q, k, v = batched(device, 1, 8, 8)
    out, lse = jitkern.attention(q.requires_grad_(), k, v, return_lse=True)
    (dq,) = torch.autograd.grad(out.square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        dq.sum().backward()
    with pytest.raises(jitkern.JitkernError, match="attention_backward has no gradient"):
        jitkern.attention_backward(v, q, k, v, out, lse)
    k.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_determinism_comes_from_the_argument_or_from_torch(device, monkeypatch):
    asked, plan = [], backward_api.plan_backward
    monkeypatch.setattr(backward_api, "plan_backward", lambda *given: asked.append(given[2]) or plan(*given))
    for length, argument, mode in (11, False, False), (12, True, False), (13, False, True):
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda mode=mode: mode)
        fa2.flash_attn_func(*tracked(batched(device, 1, length, 9)), deterministic=argument).sum().backward()
    assert asked == [False, True, True]


@pytest.mark.parametrize(
    "call",
    [
        lambda qkv, edges: fa2.flash_attn_qkvpacked_func(qkv[None], causal=True)[0],
        lambda qkv, edges: fa2.flash_attn_func(*qkv[None].unbind(2), causal=True, return_attn_probs=True)[0][0],
        lambda qkv, edges: fa2.flash_attn_varlen_kvpacked_func(
            qkv[:, 0], qkv[:, 1:], edges, edges, 50, 50, causal=True
        ),
        lambda qkv, edges: fa3.flash_attn_func(*qkv[None].unbind(2), causal=True)[0],
        lambda qkv, edges: fa3.flash_attn_varlen_func(*qkv.unbind(1), edges, edges, 50, 50, causal=True),
    ],
)
def test_the_adapters_have_gradients(device, call):
    qkv, dout = randn(50, 3, 2, 64, device=device).requires_grad_(), randn(50, 2, 64, device=device)
    call(qkv, offsets([50], device)).backward(dout)
    assert_gradients(qkv.grad[None].unbind(2), dout[None], *qkv[None].unbind(2), causal=True)


def test_merged_parts_have_the_gradients_of_the_whole(device):
    q, k, v = leaves = tracked(batched(device, 1, 30, 40, dim=32, dtype=torch.float32))
    parts = [
        jitkern.attention(q, k[:, start : start + 20], v[:, start : start + 20], **options, return_lse=True)
        for start, options in ((0, {"causal": True, "q_offset": 0}), (20, {"causal": True, "q_offset": -20}))
    ]
    results = jitkern.merge_attention(*zip(*parts, strict=True))
    given = [torch.randn_like(result) for result in results]
    wide = tracked([leaf.detach().double() for leaf in leaves])
    exact = reference.attention(*wide, causal=True, q_offset=0)
    expected = torch.autograd.grad(exact, wide, [gradient.double() for gradient in given])
    for actual, wanted in zip(torch.autograd.grad(results, leaves, given), expected, strict=True):
        assert_within(actual, wanted, 2e-4)


def test_a_single_padded_row_may_be_changed_in_place(device):
    q, k, v = (tensor.requires_grad_() for tensor in batched(device, 1, 1, 7, dim=61))
    out = jitkern.attention(q, k, v)
    expected = out + 1
    assert torch.equal(out.add_(1), expected)
