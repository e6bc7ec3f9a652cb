"""Caches for paged attention, and the comparison of a call with float64."""

import torch

import jitkern
from jitkern.reference import paged as reference
from tests.attention.oracle import assert_right, integers, offsets
from tests.support import guarded, poisoned, randn

GARBAGE_PAGE = 2**30


def cached(device, lengths, tokens=1, page=16, heads=4, kv_heads=2, dim=64, v_dim=None, room=0, **dtypes):
    """The arguments of a call, by name. All that no sequence uses is NaN, and so is each sequence's `room` to grow.

    `tokens` is the queries of every sequence, or a list, which packs them. A `page` of None gives a plain cache.
    """
    dtype, latent = dtypes.get("dtype", torch.bfloat16), dim == 576
    size = page or max(lengths, default=0) + room + 1
    used = [-(-(length + room) // size) if page else 1 for length in lengths]
    order = (torch.randperm(sum(used) + 1) if page else torch.arange(len(lengths) + 1))[:-1].split(used)
    table = torch.full((len(lengths), max(used, default=0) + 1), GARBAGE_PAGE, dtype=torch.int32)
    for row, pages in zip(table, order, strict=True):
        row[: len(pages)] = pages

    def cache(columns):
        shape = sum(used) + 1, size, kv_heads, columns
        memory = poisoned(*shape, dtype=dtypes.get("cache_dtype", dtype), device=device)
        for pages, length in zip(order, lengths, strict=True):
            keys = torch.arange(length)
            memory[pages[keys // size], keys % size] = randn(length, *shape[2:], dtype=memory.dtype, device=device)
        return memory

    k = cache(dim)
    rows = (sum(tokens),) if isinstance(tokens, list) else (len(lengths), tokens)
    return {
        "q": guarded(randn(*rows, heads, dim, dtype=dtype, device=device)),
        "k_cache": k,
        "v_cache": k[..., :512] if latent else cache(v_dim or dim),
        "lengths": integers(lengths, device),
        "page_table": table.to(device) if page else None,
        "cu_seqlens_q": offsets(tokens, device) if isinstance(tokens, list) else None,
    }


def fresh(call, *rows, dtype=None):
    """new_k and new_v for a call, with as many rows as its queries unless told."""
    q, k, v = call["q"], call["k_cache"], call["v_cache"]
    caches = {"new_k": k} if k.shape[-1] == 576 else {"new_k": k, "new_v": v}
    return {
        name: randn(*(rows or q.shape[:-2]), *cache.shape[2:], dtype=dtype or q.dtype, device=q.device)
        for name, cache in caches.items()
    }


def check(call, out=None, workspace=None, **options):
    """Call jitkern.paged_attention, compare its output, LSE and caches with the reference's, and return the result."""
    before = copy_of_caches(call) if "new_k" in options else {}
    result = jitkern.paged_attention(**call, **options, return_lse=True, out=out, workspace=workspace)
    assert_paged_right(*result, {**call, **before}, **options)
    for name, cache in before.items():
        assert torch.equal(canonical(call[name]), canonical(cache)), f"{name} differs from the reference's"
    return result


def copy_of_caches(call):
    k = call["k_cache"].clone()
    return {"k_cache": k, "v_cache": k[..., :512] if k.shape[-1] == 576 else call["v_cache"].clone()}


def canonical(cache):
    return cache.float().nan_to_num(12345.0)


def assert_paged_right(out, lse, call, **options):
    """Holds the result against the bounds of plain attention, on the keys that the reference gathers."""
    q, arguments = call["q"], {**call, **options}
    plain = {name: arguments.pop(name) for name in ("causal", "scale", "window", "softcap", "sinks") if name in options}
    k, v, bounds = reference.gather(**{**arguments, "q": q.double()})
    if q.dim() == 4:
        q, out, lse = q.flatten(0, 1), out.flatten(0, 1), None if lse is None else lse.transpose(0, 1).flatten(1)
    assert_right(out, lse, q, k, v, **bounds, **plain)
