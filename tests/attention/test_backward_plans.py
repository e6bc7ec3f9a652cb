"""attention_backward's arguments, workspace and kernels."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jitkern
from jitkern.runtime.compiler import compile_source
from jitkern.runtime.kernel import MAX_SHARED_BYTES
from tests.attention.backward_oracle import FOUNDING_LENGTHS, check_backward, plan_for, rounded_forward
from tests.attention.oracle import batched, packed
from tests.support import POISON, assert_guards_intact, poisoned


def test_the_workspace_follows_the_packed_total_and_not_the_longest():
    shape = {"heads": 128, "dim": 128, "dtype": torch.float16}
    tensors, bounds = packed("meta", FOUNDING_LENGTHS, **shape)
    assert 4 * tensors[0].numel() < plan_for(*tensors, **bounds).workspace_bytes <= 1.15e9
    assert plan_for(*batched("meta", 128, 128, 128, **shape)).workspace_bytes < 1e7  # one block of keys needs no sums


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    power=st.sampled_from([31, 32, 63]),
    excess=st.integers(-2, 2),
    heads=st.sampled_from([1, 3, 8, 128]),
    dim=st.sampled_from([64, 128, 256]),
    batch=st.integers(1, 5),
)
def test_sizes_are_exact_around_the_limits_of_integers(power, excess, heads, dim, batch):
    kv_heads = heads
    if power == 63:
        batch, kv_heads, heads = batch << 24, 4, heads * 16
    each = 4 * dim + 4.25  # a row's sums and delta, and its share of the counters
    length = int(2**power / each / heads / batch * (1 + excess * 1e-4))
    one = torch.empty(1, dtype=torch.bfloat16, device="meta")
    q, k = one.expand(batch, length, heads, dim), one.expand(batch, 130, kv_heads, dim)
    least = batch * length * heads * each
    try:
        plan = plan_for(q, k, k)
    except jitkern.JitkernError as error:
        size = re.fullmatch(r"the size in bytes of the workspace is ([\d,]+), past the limit of (.*)", str(error))
        assert size[2] == f"{2**63 - 1:,}" and 2**63 <= int(size[1].replace(",", "")) < least * 1.001
        return
    shares = sum(region.stop - region.start for region in map(plan.workspace.regions.get, ("shares", "labels")))
    assert shares <= 6 * 132 * 128 * 8 * dim  # of split blocks of keys: a few for each SM
    assert least <= plan.workspace_bytes - shares <= least + (batch + 1) * (16 * heads * each + 32) + 8192
    assert plan.workspace_bytes < 2**63
    for launch in plan.launches:
        assert launch.blocks < 2**31 and launch.kernel.parameters.pack_scalars(launch.records)


@pytest.mark.parametrize("splits", [1, 2])
def test_a_given_workspace_may_hold_garbage_and_is_not_overrun(device, monkeypatch, splits):
    monkeypatch.setenv("JITKERN_KERNEL", f"attention_backward.splits={splits}")
    tensors, bounds = packed(device, [17, 1, 133], [130, 129, 260])
    workspace = poisoned(plan_for(*tensors, **bounds).workspace_bytes, dtype=torch.uint8, device=device)
    for _ in range(2):
        check_backward(*tensors, **bounds, workspace=workspace)
    assert (workspace != POISON).any()
    assert_guards_intact(workspace)


def test_a_bad_workspace_is_refused_before_anything_launches(device):
    q, k, v = batched(device, 1, 9, 9)
    arguments, size = (q, q, k, v, *rounded_forward(q, k, v)), plan_for(q, k, v).workspace_bytes
    memory = poisoned(2 * size + 4096, dtype=torch.uint8, device=device)
    for workspace, message in [
        (memory[: size - 1], f"must hold {size:,} bytes"),
        (memory[16:], "aligned to 256"),
        (memory[::2], "contiguous"),
        (memory.to("meta"), "must be a tensor on"),
    ]:
        with pytest.raises(jitkern.JitkernError, match=f"workspace .*{message}|workspace {message}"):
            jitkern.attention_backward(*arguments, workspace=workspace)
    dout = memory[: q.nbytes].view(q.dtype).view(q.shape)
    with pytest.raises(jitkern.JitkernError, match="workspace must not share memory with dout"):
        jitkern.attention_backward(dout, *arguments[1:], workspace=memory)
    assert (memory == POISON).all()


def test_bad_arguments_are_named():
    q, k, v = batched("cpu", 2, 5, 7, heads=2, dim=8, v_dim=16)
    out, lse = rounded_forward(q, k, v)
    right = {"dout": out, "q": q, "k": k, "v": v, "out": out, "lse": lse}
    for change, message in [
        ({"dout": q}, r"dout must have shape \[2, 5, 2, 16\]"),
        ({"dout": out.float()}, "dout must be torch.bfloat16"),
        ({"out": None}, "out must be a tensor"),
        ({"lse": lse.mT}, r"lse must have shape \[2, 2, 5\]"),
        ({"dlse": lse.double()}, "dlse must be torch.float32"),
        ({"lse": lse.to("meta")}, "lse must be on cpu"),
        ({"window": {3}}, "window must be"),
        ({"deterministic": "yes"}, "deterministic must be a bool"),
    ]:
        with pytest.raises(jitkern.JitkernError, match=message):
            jitkern.attention_backward(**right | change)


def test_lengths_choose_only_the_splits_and_whether_a_launch_joins_them():
    shape = {"heads": 8, "kv_heads": 1, "dim": 128}
    plans = [
        plan_for(*batched("meta", batch, length, length, **shape), causal=True, deterministic=batch == 7)
        for batch in (1, 7, 512)
        for length in (1, 130, 2048)
    ]
    assert {plan.kernels for plan in plans} == {plans[2].kernels, plans[2].kernels[:2]}
    assert plans[2].config.splits > 1 and plans[2].launches[1].blocks > 100 and plans[2].workspace_bytes < 5e7
    assert {plan.config.splits for plan in plans[6:]} == {1}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_pair_of_head_dims_has_a_plan_that_fits(dtype):
    for dim in range(8, 257, 24):
        for v_dim in 8, dim, 256:
            plan = plan_for(*batched("meta", 8, 900, 900, 8, dim=dim, v_dim=v_dim, dtype=dtype))
            assert 0 < plan.kernels[1].shared_bytes <= MAX_SHARED_BYTES


@pytest.mark.parametrize(
    ("dim", "v_dim", "kv_heads", "softcap", "dtype"),
    [
        (64, 64, 8, None, torch.bfloat16),
        (64, 64, 1, 30.0, torch.bfloat16),
        (128, 128, 2, None, torch.bfloat16),
        (192, 128, 8, None, torch.bfloat16),
        (256, 256, 4, 50.0, torch.bfloat16),
        (256, 256, 4, 50.0, torch.float32),
    ],
)
def test_kernels_neither_spill_nor_serialise(dim, v_dim, kv_heads, softcap, dtype):
    kernel = plan_for(*batched("meta", 4, 4096, 4096, 8, kv_heads, dim, v_dim, dtype), softcap=softcap).kernels[1]
    log = compile_source(kernel.name, kernel.source, kernel.headers).log
    assert "(C75" not in log and set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
