"""Gradients against those of torch in float64."""

import torch

from jitkern import Fp8
from tests.support import assert_within, randn

# Of an element's size plus that of a typical one. A wrong row or group gives about 1.
TOLERANCE, FP8_TOLERANCE = 2**-5, 0.4


def leaf(*shape, device, dtype=torch.bfloat16, scale=0.5):
    return randn(*shape, dtype=dtype, device=device, scale=scale).requires_grad_()


def widened(tensor):
    """A float64 twin, which requires a gradient if the original does."""
    if isinstance(tensor, Fp8):
        return tensor.dequantize(torch.float64)
    if tensor is None or not tensor.is_floating_point():
        return tensor
    return tensor.detach().double().requires_grad_(tensor.requires_grad)


def assert_close(actual, expected, tolerance=TOLERANCE, name="the result"):
    """Exact zeros must stay so. Errors must also be small on the whole, which a wrong scale would spoil."""
    squares = expected.detach().square()
    if not squares.numel():
        return assert_within(actual, expected, 0, name)
    by_row, by_column = squares.mean(-1, keepdim=True), squares.mean(max(-2, -squares.dim()), keepdim=True)
    bound = tolerance * (expected.abs() + by_row.maximum(by_column).sqrt()) * (by_row > 0)
    assert_within(actual, expected, bound, name)
    assert (actual.double() - expected).norm() <= tolerance / 4 * expected.norm(), f"{name} is wrong on the whole"


def check_gradients(ours, plain, *inputs, tolerance=TOLERANCE, real=None, scale=1.0):
    """Returns our gradients. Where `real` is false the output means nothing, and gets a gradient of NaN."""
    twins = [widened(tensor) for tensor in inputs]
    out, expected = ours(*inputs), plain(*twins)
    grad = randn(*out.shape, dtype=out.dtype, device=out.device, scale=scale)
    real = torch.ones((), dtype=torch.bool, device=out.device) if real is None else real[..., None]
    assert_close(out.where(real, 0), expected.where(real, 0), tolerance)
    wanted = [i for i, tensor in enumerate(inputs) if tensor is not None and tensor.requires_grad]
    gradients = torch.autograd.grad(out, [inputs[i] for i in wanted], grad.where(real, torch.nan))
    exact = torch.autograd.grad(expected, [twins[i] for i in wanted], grad.double() * real)
    for i, gradient, reference in zip(wanted, gradients, exact, strict=True):
        assert_close(gradient, reference, tolerance, f"the gradient of input {i}")
    return gradients


def by_owner(a, b, bias, owners):
    """Each row of a times the matrix of b that `owners` names for it, or zeros for -1."""
    products = torch.einsum("mk,gkn->gmn", a.where(owners[:, None] >= 0, 0), b)
    if bias is not None:
        products = products + bias[:, None]
    return products[owners, torch.arange(len(a), device=a.device)] * (owners[:, None] >= 0)


def owners_of(spans, rows, device):
    owners = torch.full((rows,), -1, device=device)
    for begin, end, group in spans:
        owners[begin:end] = group
    return owners


def spans_of(ends):
    return [(begin, end, group) for group, (begin, end) in enumerate(zip([0, *ends], ends, strict=False))]
