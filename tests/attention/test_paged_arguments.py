"""What paged attention refuses, what it plans, and that its kernels compile to clean code."""

import re

import pytest
import torch

import jitkern
from jitkern.runtime.compiler import compile_source
from tests.attention.oracle import assert_right, integers
from tests.attention.paged_oracle import cached, check, fresh
from tests.support import assert_guards_intact, guarded, poisoned, randn

E4M3 = torch.float8_e4m3fn


def planned(batch=16, tokens=1, width=64, heads=32, kv_heads=8, dim=128, cache_dtype=torch.bfloat16, **options):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    q, k = empty(batch, tokens, heads, dim), empty(1000, 16, kv_heads, dim, dtype=cache_dtype)
    tables = empty(batch, dtype=torch.int32), empty(batch, width, dtype=torch.int32)
    return jitkern.plan(jitkern.paged_attention, q, k, k[..., :512], *tables, **options)


@pytest.mark.parametrize("page", [4, None])
def test_the_reference_is_attention_over_the_gathered_keys(page):
    q, (k, v) = randn(2, 3, 4, 8, dtype=torch.float32), randn(2, 2, 12, 2, 8, dtype=torch.float32)
    table = integers([[5, 0, 3], [1, 4, 2]], "cpu") if page else None
    caches = [x.clone() for x in (k, v)]
    for cache in caches:
        cache[0, 9:] = cache[1, 2:] = torch.nan
    if page:
        caches = [cache.view(6, 4, 2, 8)[table.flatten().argsort()] for cache in caches]
    new = {name: torch.stack([x[0, 9:], x[1, 2:5]]) for name, x in (("new_k", k), ("new_v", v))}
    result = jitkern.paged_attention(q, *caches, integers([9, 2], "cpu"), table, **new, causal=True, return_lse=True)
    assert_right(*result, q, k, v, k_lengths=integers([12, 5], "cpu"), causal=True)


def test_the_reference_scales_fp8_both_ways():
    q, new = randn(1, 1, 2, 16), torch.tensor([6.0, 4000.0]).bfloat16().view(1, 1, 2, 1).expand(1, 1, 2, 16)
    k, v, scale = torch.zeros(1, 4, 2, 16, dtype=E4M3), torch.zeros(1, 4, 2, 16, dtype=E4M3), torch.tensor([0.5, 2.0])
    out = jitkern.paged_attention(q, k, v, integers([0], "cpu"), new_k=new, new_v=new, v_scale=scale)
    assert v[0, 0, :, 0].tolist() == [12, 448] and out[0, 0, :, 0].tolist() == [6, 896]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": randn(2, 4, 64)}, "q must be .* without cu_seqlens_q"),
        ({"q": randn(2, 1, 3, 64)}, "multiple of k_cache's"),
        ({"q": randn(2, 1, 4, 32)}, "k_cache must have shape"),
        ({"k_cache": None}, "k_cache must be a tensor"),
        ({"v_cache": randn(4, 16, 2, 64, dtype=E4M3)}, "v_cache must be torch.bfloat16"),
        ({"v_cache": randn(4, 16, 2, 264)}, "between 1 and 256"),
        ({"lengths": torch.tensor([1, 2])}, "lengths must be torch.int32"),
        ({"lengths": integers([1], "cpu")}, r"lengths must have shape \[2\]"),
        ({"page_table": integers([0, 1], "cpu")}, "page_table must have shape"),
        ({"page_table": integers([[0]], "cpu").expand(2, 2**26)}, "capacity of a sequence is .* past the limit"),
        ({"page_table": None, "k_cache": randn(1, 9, 2, 64), "v_cache": randn(1, 9, 2, 64)}, "batch of at least 2"),
        ({"new_k": randn(2, 1, 2, 64)}, "new_v must be a tensor"),
        ({"new_v": randn(2, 1, 2, 64)}, "need new_k"),
        ({"new_k": randn(2, 1, 4, 64), "new_v": randn(2, 1, 2, 64)}, "new_k must have shape"),
        ({"k_scale": torch.ones(())}, "k_scale is for FP8 caches"),
        ({"k_starts": integers([0], "cpu")}, "k_starts must have shape"),
        ({"sinks": torch.ones(3)}, "sinks must have shape"),
        ({"window": {}}, "window must be"),
        ({"out": randn(2, 1, 4, 32)}, "out must have shape"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(jitkern.JitkernError, match=message):
        jitkern.paged_attention(**cached("cpu", [20, 3]) | changes)


def test_what_only_the_reference_can_do(device):
    with pytest.raises(jitkern.JitkernError, match=r"need a q of torch\.bfloat16"):
        jitkern.paged_attention(**cached(device, [3], dtype=torch.float32))
    for shape in {"dim": 20}, {"dim": 72, "cache_dtype": E4M3}:
        with pytest.raises(jitkern.JitkernError, match="multiples of 16 bytes"):
            jitkern.paged_attention(**cached(device, [3], **shape))
    call = cached(device, [3])
    with pytest.raises(jitkern.JitkernError, match="no backward pass"):
        jitkern.paged_attention(**call | {"q": call["q"].clone().requires_grad_()})


@pytest.mark.parametrize("repeats", [0, 1, 3])
def test_addresses_are_checked_on_cold_and_warm_calls(device, repeats):
    call = cached(device, [3], room=1)
    for _ in range(repeats):
        check(call, **fresh(call), out=torch.empty_like(call["q"]))
    with pytest.raises(jitkern.JitkernError, match="out must not share memory with q"):
        check(call, **fresh(call), out=call["q"])
    with pytest.raises(jitkern.JitkernError, match="k_cache must not share memory with new_k"):
        check(call, **fresh(call) | {"new_k": call["k_cache"][0, 0].view(1, 1, 2, 64)}, out=torch.empty_like(call["q"]))
    with pytest.raises(jitkern.JitkernError, match="k_cache must not share memory with v_cache"):
        check(call | {"v_cache": call["k_cache"]}, **fresh(call), out=torch.empty_like(call["q"]))
    call = cached(device, [3], heads=16, kv_heads=1, dim=576)
    for _ in range(repeats):
        check(call)
    with pytest.raises(jitkern.JitkernError, match=r"must be the view k_cache\[..., :512\]"):
        check(call | {"v_cache": call["k_cache"].clone()[..., :512]})


def test_a_repeated_call_notices_what_changed(device):
    call = cached(device, [40, 3], room=1, cache_dtype=E4M3)
    scale = torch.full((), 0.5, device=device)
    call |= {"k_scale": scale, "v_scale": scale}
    for name, changed in (
        ("q", guarded(call["q"], offset=1)),
        ("q", guarded(call["q"], strides=(64, 64, 128, 1))),
        ("page_table", guarded(call["page_table"], strides=(9, 1))),
        ("v_scale", torch.rand(2, device=device)),
        ("k_scale", None),
    ):
        for _ in range(3):
            check(call)
        check(call | {name: changed})
    tracked = call | {"q": call["q"].clone().requires_grad_()}
    with torch.no_grad():
        for _ in range(3):
            check(tracked)
    with pytest.raises(jitkern.JitkernError, match="no backward pass"):
        check(tracked)


def test_the_checking_mode_explains_values(device, monkeypatch):
    monkeypatch.setenv("JITKERN_CHECK", "1")
    call = cached(device, [40, 3], [1, 2])
    check(call)
    freed = call["page_table"].clone()
    freed[0, 0] = -1
    check(call | {"page_table": freed}, window=(20, 0))
    for changes, message in (
        ({"page_table": freed}, r"page_table\[0, 0\] is -1"),
        ({"lengths": integers([40, 65], device)}, r"lengths\[1\] is 65"),
        ({"lengths": integers([64, 3], device), **fresh(call)}, r"new keys\)\[0\] is 65"),
        ({"k_starts": integers([0, 4], device)}, r"k_starts\)\[1\] is -1"),
        ({"cu_seqlens_q": integers([0, 3, 2], device)}, "must not decrease"),
    ):
        with pytest.raises(jitkern.JitkernError, match=message):
            jitkern.paged_attention(**call | changes)


def test_a_workspace_of_exactly_the_planned_size(device):
    call = cached(device, [9], room=9000)
    size = jitkern.plan(jitkern.paged_attention, **call).workspace_bytes
    workspace = poisoned(size, dtype=torch.uint8, device=device)
    check(call, workspace=workspace)
    assert_guards_intact(workspace)
    with pytest.raises(jitkern.JitkernError, match=f"must hold {size:,} bytes"):
        check(call, workspace=workspace[:-1])
    inside = workspace[-512:].view(torch.bfloat16).view_as(call["q"])
    for name in "q", "out":
        with pytest.raises(jitkern.JitkernError, match=f"workspace must not share memory with {name}"):
            jitkern.paged_attention(**call | {name: inside}, workspace=workspace)


def test_kernels_and_workspace_do_not_follow_the_request():
    plans = [planned(batch, tokens, width) for batch in (1, 7, 4096) for tokens in (1, 4) for width in (2**10, 2**20)]
    assert len({plan.kernels for plan in plans}) == len({plan.workspace_bytes for plan in plans}) == 1


def test_clusters_take_only_steps_that_no_lengths_can_make_slow():
    def size(*shape, **options):
        return planned(*shape, **options).config.cluster

    assert [size(batch, 1, 32) for batch in (1, 2, 4, 9, 32)] == [8, 8, 2, 2, 1]
    assert size(2, 1, 1024) == 1 < size(2, 1, 1024, window=(511, 0))


def test_gathered_keys_take_a_bounded_workspace():
    sizes = {planned(2, 2048, width, cache_dtype=E4M3).workspace_bytes for width in (2**14, 2**20)}
    assert len(sizes) == 1 and max(sizes) < 132 * 2**19 + 4 * (2 * 2048 * 32 * 128 * 2) + 4096


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"dim": 64, "softcap": 30.0},
        {"cache_dtype": E4M3},
        {"cache_dtype": E4M3, "tokens": 2048, "dim": 64},
        {"cache_dtype": E4M3, "tokens": 16},
        {"tokens": 2048, "causal": True},
        {"tokens": 2048, "dim": 64, "window": (127, 0)},
        {"dim": 256, "cache_dtype": E4M3},
        {"dim": 256, "cache_dtype": E4M3, "batch": 1},
        {"dim": 256, "cache_dtype": E4M3, "tokens": 128},
        {"batch": 1},
        {"tokens": 24},
        {"tokens": 24, "dim": 64},
        {"heads": 128, "kv_heads": 1, "dim": 576},
        {"heads": 16, "kv_heads": 1, "dim": 576},
        {"heads": 16, "kv_heads": 1, "dim": 576, "cache_dtype": E4M3},
    ],
    ids=str,
)
def test_kernels_neither_spill_nor_serialise(shape):
    for kernel in planned(**shape).kernels:
        log = compile_source(kernel.name, kernel.source, kernel.headers).log
        assert "(C75" not in log and set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
