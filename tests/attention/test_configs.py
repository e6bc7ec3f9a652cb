"""Every kind of config is right, and those that get chosen compile to clean code."""

import re

import pytest
import torch

import jitkern
from jitkern.attention.forward_config import legal_configs
from jitkern.runtime.compiler import compile_source
from jitkern.runtime.kernel import MAX_SHARED_BYTES
from jitkern.runtime.selection import force
from tests.attention.oracle import batched, check, packed


def configs_for(**shape):
    problem = jitkern.plan(jitkern.attention, *batched("meta", 1, 1, 1, **shape)).problem
    return legal_configs(problem.variant, problem.group)


def sample(configs):
    """Enough of them that each value of each field appears beside each number of warpgroups and of query stages."""
    chosen, seen = [], set()
    for config in configs[::-1]:
        pairs = {("warpgroups", config.warpgroups, config.q_stages), ("cluster", config.cluster, config.q_stages)}
        if not (pairs := pairs | set(vars(config).items())) <= seen:
            chosen.append(config)
            seen |= pairs
    return chosen


SHAPE = {"heads": 2, "kv_heads": 1, "dim": 64}


@pytest.mark.parametrize("config", sample(configs_for(**SHAPE)), ids=lambda config: str([*vars(config).values()]))
def test_forced_configs_at_their_edges(device, monkeypatch, use_sms, config):
    monkeypatch.setenv("JITKERN_KERNEL", force("attention", config))
    use_sms(2)
    tokens, keys = config.tokens, config.block_n
    q_lengths, k_lengths = [tokens + 1, tokens - 1, 1, 2, tokens], [keys - 1, keys + 1, 5 * keys, 0, keys]
    tensors, bounds = packed(device, q_lengths, k_lengths, spare=2, **SHAPE)
    assert jitkern.plan(jitkern.attention, *tensors, **bounds).config == config
    check(*tensors, **bounds)
    check(*batched(device, 1, tokens + 1, tokens + keys, **SHAPE), causal=True)


def test_rows_of_72_are_shared_by_a_cluster_unless_there_is_one_sm(device, use_sms):
    q, k, v = batched(device, 1, 520, 130, dim=72)
    for sms, cluster in (3, 2), (1, 1):
        use_sms(sms)
        assert jitkern.plan(jitkern.attention, q, k, v).config.cluster == cluster
        check(q, k, v)


def test_an_impossible_choice_lists_the_possible_ones(monkeypatch):
    monkeypatch.setenv("JITKERN_KERNEL", "attention.pack=8")
    with pytest.raises(jitkern.JitkernError, match=r"valid here: 1, 2, 4$"):
        jitkern.plan(jitkern.attention, *batched("meta", 1, 9, 9, heads=12, kv_heads=1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_pair_of_head_dims_has_a_plan_that_fits(dtype):
    for dim in range(8, 257, 8):
        for v_dim in 8, dim, 256:
            plan = jitkern.plan(jitkern.attention, *batched("meta", 8, 900, 900, 8, dim=dim, v_dim=v_dim, dtype=dtype))
            assert 0 < plan.kernels[-1].shared_bytes <= MAX_SHARED_BYTES


@pytest.mark.parametrize(
    ("dim", "length", "options"),
    [
        (64, 4096, {}),
        (64, 256, {"causal": True, "window": (127, 0), "softcap": 50.0}),
        (80, 4096, {}),
        (96, 4096, {"causal": True, "window": (1023, 0)}),
        (128, 4096, {"causal": True}),
        (256, 4096, {"causal": True, "softcap": 50.0}),
        (256, 4096, {"softcap": 50.0, "dtype": torch.float32}),
    ],
)
def test_chosen_kernels_neither_spill_nor_serialise(dim, length, options):
    options = {"dtype": torch.bfloat16, **options}
    tensors = batched("meta", 64, length, length, 16, 8, dim, dtype=options.pop("dtype"))
    kernel = jitkern.plan(jitkern.attention, *tensors, **options).kernels[-1]
    log = compile_source(kernel.name, kernel.source, kernel.headers).log
    assert "(C75" not in log and set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
