"""The checks on tensors, and the keys that stand in for them on a warm call."""

import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from jitkern import JitkernError
from jitkern.runtime.arguments import check_disjoint, check_tensor, check_writable
from jitkern.runtime.memo import Memo, signature

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)
MEMORY = torch.empty(2048, dtype=torch.uint8)


@st.composite
def views(draw):
    dims = draw(st.lists(st.tuples(st.integers(0, 4), st.sampled_from([0, 1, 2, 3, 4, 8, 16])), min_size=1, max_size=3))
    dtype = draw(st.sampled_from([torch.uint8, torch.bfloat16, torch.float32]))
    return MEMORY.view(dtype).as_strided(*zip(*dims, strict=True), draw(st.integers(0, 12)))


def bytes_of(view):
    size = view.element_size()
    elements = torch.arange(len(MEMORY)).as_strided(view.shape, view.stride(), view.storage_offset())
    return [size * element + byte for element in elements.flatten().tolist() for byte in range(size)]


@seeded
@given(views())
def test_an_output_that_overlaps_itself_is_refused(view):
    if len(set(bytes_of(view))) < view.nbytes:
        with pytest.raises(JitkernError, match="out must not overlap itself"):
            check_writable("out", view)


@seeded
@given(views(), views())
def test_an_output_that_shares_a_byte_with_an_input_is_refused(out, x):
    if set(bytes_of(out)) & set(bytes_of(x)):
        with pytest.raises(JitkernError, match="out must not share memory with x"):
            check_disjoint("out", out, {"absent": None, "x": x})


def test_ordinary_views_are_accepted():
    whole = torch.empty(4, 6, 8)
    for out, x in [
        (whole[:2], whole[2:]),
        (whole[..., :3], whole[..., 3:]),
        (whole[..., 3:].mT, whole[0, :, :3]),
        (whole[:, :3], whole[:, 3:]),
        (whole[..., ::2], whole[..., 1::2]),
        (whole[:0], whole),
        (whole.permute(2, 0, 1), whole[:, :0]),
        (whole.to("meta"), whole.to("meta")),
    ]:
        check_writable("out", out)
        check_disjoint("out", out, {"x": x})
        assert out.is_meta or not set(bytes_of(out)) & set(bytes_of(x))


def nested():
    with warnings.catch_warnings(action="ignore"):
        return torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [[1.0]], "be a tensor, got list"),
        (lambda: torch.ones(2, 3).to_sparse(), "be a dense tensor"),
        (nested, "be a dense tensor"),
        (lambda: torch._neg_view(torch.ones(2, 3)), "not be a lazily negated view"),
        (lambda: torch.ones(2, 3).double(), "be torch.float32, got torch.float64"),
        (lambda: torch.ones(2, 3, device="meta"), "be on cpu like the other arguments, got meta"),
        (lambda: torch.ones(3, 2), r"have shape \[2, 3\], got \[3, 2\]"),
    ],
)
def test_a_bad_tensor_is_explained_and_has_a_key_of_its_own(make, message):
    good, bad = torch.ones(2, 3), make()
    assert check_tensor("x", good, [torch.float32], good.device, (2, 3)) is good
    with pytest.raises(JitkernError, match=f"x must {message}"):
        check_tensor("x", bad, [torch.float32], good.device, (2, 3))
    assert signature(bad) not in {signature(good)}


def test_a_key_holds_the_layout_and_the_alignment_but_not_the_address():
    memory = torch.empty(64)
    square = memory[:16].view(4, 4)
    assert signature(square) == signature(memory[4:20].view(4, 4)) == signature(torch.nn.Parameter(square))
    others = [square, square.T, memory[1:17].view(4, 4), memory.view(4, 16)[:, :4], square.int(), square[:3], None]
    assert len(set(map(signature, others))) == len(others)


def test_a_memo_is_bounded():
    memo = Memo(capacity=8)
    for key in range(100):
        assert memo.remember(key, -key) == memo[key] == -key
        assert len(memo) <= 8
