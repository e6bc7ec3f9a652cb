"""Tiles of flexible width, and the order in which blocks take tiles."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jitkern
from jitkern.gemm.division import divide
from tests.gemm.support import BF16, E4M3, assert_product, operands, padded
from tests.support import assert_guards_intact, poisoned, randn


def select(monkeypatch, fields):
    monkeypatch.setenv("JITKERN_KERNEL", ",".join(f"gemm.{field}" for field in fields.split()))


@given(
    st.integers(1, 2**30), st.sampled_from([96, 160, 256]), st.integers(1, 2), st.integers(1, 2000), st.integers(1, 132)
)
def test_a_division_covers_the_tokens_with_tiles_that_fit(tokens, block, pair, down, clusters):
    across, widest = divide(tokens, range(block - 24, block + 1, 8), pair, down, clusters)
    assert widest <= block
    assert tokens <= across * pair * widest
    assert across <= max(tokens // (8 * pair), 1)  # so no patch is empty


def test_a_division_fills_the_last_wave():
    # The fewest tiles are 50 across: 1,000 patches, which leave 56 of 66 clusters idle in the sixteenth wave.
    assert divide(12738, range(232, 257, 8), 1, 20, 66) == (52, 248)


@pytest.mark.parametrize(
    "tile",
    [
        "block_m=64 block_n=96 cluster_m=1 cluster_n=1 split=1",
        "block_m=128 block_n=128 schedule=pingpong cluster_m=2",
        "block_m=192 block_n=192 cluster_n=2",
        "block_m=256 block_n=160 cluster_m=2",
    ],
)
def test_every_width_of_a_kernel(device, monkeypatch, use_sms, tile):
    select(monkeypatch, f"family=skinny {tile}")
    use_sms(2)
    bias = randn(72, device=device)
    a, b = operands(900, 72, 200, device=device)
    config = jitkern.plan(jitkern.gemm, a, b, bias=bias).config
    patch = config.block_n * config.cluster_n
    widths = [(config.block_n - 8 * less) * config.cluster_n - 3 for less in range(4)]
    for tokens in (5, *widths, patch + 1, 2 * patch - 23):
        out = padded(poisoned(tokens, 72, device=device))
        assert_product(jitkern.gemm(a[:tokens], b, bias=bias, out=out), a[:tokens], b, bias=bias)
        assert_guards_intact(out)


@pytest.mark.parametrize("steps", [1, 2, 3, 9])
@pytest.mark.parametrize("tile", ["family=wide block_m=128 block_n=256", "family=skinny block_m=192 block_n=192"])
def test_a_deferred_tile_is_stored_under_a_mainloop_of_any_length(device, monkeypatch, use_sms, tile, steps):
    select(monkeypatch, f"schedule=deferred cluster_m=1 cluster_n=1 {tile}")
    use_sms(1)
    a, b = operands(200, 264, 64 * steps, device=device, batch=(2,))
    assert_product(jitkern.gemm(a, b, out=poisoned(2, 200, 264, device=device)), a, b)


@pytest.mark.parametrize("dtype", [BF16, E4M3])
@pytest.mark.parametrize("sms", [2, 3, 4, 6, 7])
def test_rows_that_rotate_with_the_waves_are_each_computed_once(device, monkeypatch, use_sms, dtype, sms):
    select(monkeypatch, "family=wide block_m=64 block_n=64 cluster_m=1 cluster_n=1 split=1")
    use_sms(sms)
    for rows in (70, 130, 200):
        a, b = operands(rows, 320, 16, device=device, dtype=dtype)
        initial = randn(rows, 320, device=device).float()
        assert_product(jitkern.gemm(a, b, out=initial.clone(), accumulate=True), a, b, initial=initial)
