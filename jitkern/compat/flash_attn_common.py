"""What the adapters for FlashAttention 2 and 3 share."""

import torch

from jitkern.errors import JitkernError

Tensor = torch.Tensor


def refuse(**arguments: object) -> None:
    """Raise for any of these that is neither None nor zero."""
    for name, value in arguments.items():
        if not (value is None or (isinstance(value, int | float) and value == 0)):
            got = "a tensor" if isinstance(value, Tensor) else repr(value)
            raise JitkernError(f"{name} is not supported, so it must be left at its default, got {got}")


def unpack(name: str, tensor: Tensor, count: int) -> tuple[Tensor, ...]:
    """Views of the parts of a [..., count, heads, dim] tensor."""
    if not isinstance(tensor, Tensor) or tensor.dim() < 4 or tensor.shape[-3] != count:
        got = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
        raise JitkernError(f"{name} must have shape [..., {count}, heads, dim], got {got}")
    return tensor.unbind(-3)
