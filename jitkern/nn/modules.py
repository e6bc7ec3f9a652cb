"""jitkern.nn.Linear."""

from typing import Any, Self

import torch

from jitkern.nn.functional import linear


class Linear(torch.nn.Linear):
    """torch.nn.Linear on jitkern's products. With `fp8`, the forward pass and both gradients are block-scaled FP8."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        fp8: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.fp8 = fp8

    @classmethod
    def from_torch(cls, layer: torch.nn.Linear, *, fp8: bool = False) -> Self:
        """A layer with the very same parameters, so that tied weights and optimisers stay as they are."""
        own = cls(layer.in_features, layer.out_features, device="meta", fp8=fp8)
        own.weight, own.bias = layer.weight, layer.bias
        return own.train(layer.training)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.weight, self.bias, fp8=self.fp8)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, fp8={self.fp8}"
