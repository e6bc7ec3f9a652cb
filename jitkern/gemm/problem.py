"""A product out[m, n] = sum over k of a[m, k] b[k, n], as plain values: no tensors and no addresses."""

from enum import Enum, auto
from typing import NamedTuple

import torch


class Grouping(Enum):
    batch = auto()  # equal products, or just one
    offsets = auto()  # end offsets along M
    spans = auto()  # (first row, end row, group) along M
    counts = auto()  # a batch in which each entry has its own number of rows
    depth = auto()  # end offsets along K
    list = auto()  # each group has its own tensors


ALONG_M = (Grouping.offsets, Grouping.spans)  # the groups divide the rows of one matrix

Activation = Enum("Activation", ["none", "relu", "gelu", "gelu_tanh", "silu", "clamped_silu"])

# Where b has the columns of a gate, and those that it scales. The output has half as many.
Gate = Enum("Gate", ["none", "halves", "interleaved"])


class Order(Enum):
    """Which dimension of the output is contiguous, if TMA can write it at all."""

    row_major = auto()
    column_major = auto()
    strided = auto()


class Form(NamedTuple):
    """What a kernel fixes about an operand. `granule` rows or columns share a scale; 0 without scales."""

    dtype: torch.dtype
    mn_major: bool
    granule: int


class Traits(NamedTuple):
    """All that a kernel fixes about a problem. A size of 0 is a run-time value."""

    a: Form
    b: Form
    out_dtype: torch.dtype
    order: Order
    grouping: Grouping
    m: int
    n: int
    k: int
    accumulate: bool = False
    bias_dtype: torch.dtype | None = None
    activation: Activation = Activation.none
    gate: Gate = Gate.none
    gathered: bool = False  # a table names the row of a behind each of the m

    @property
    def parts(self) -> int:
        """How many columns of b make one of the output."""
        return 1 if self.gate == Gate.none else 2

    @property
    def edges_known(self) -> bool:
        """Whether all groups have one M, which the host knows."""
        return self.grouping in (Grouping.batch, Grouping.depth)

    @property
    def uneven(self) -> bool:
        """Whether a table on the device gives each group its own M."""
        return self.grouping in (Grouping.offsets, Grouping.spans, Grouping.counts)

    @property
    def quantized(self) -> bool:
        return self.out_dtype.itemsize == 1

    @property
    def scaled(self) -> bool:
        return self.a.granule > 0


class Strides(NamedTuple):
    """An operand's strides in elements. The batch stride is 0 where groups share it."""

    pitch: int
    batches: int
    batch: int
    scales: tuple[int, int, int]  # along M or N, along K, and between batch entries


class Load(NamedTuple):
    """The typical sizes of a problem's groups, which is all that the cost model sees of them."""

    m: int
    n: int
    k: int
    groups: int


class Problem(NamedTuple):
    traits: Traits
    load: Load
    m: int
    n: int
    k: int
    groups: int
    a: Strides
    b: Strides
    out: tuple[int, int, int]  # strides along M, along N, and between batch entries
    bias: tuple[int, int] = (0, 0)  # strides along N and between groups
    source_rows: int = 0  # of a, if it is gathered
    out_scales_stride: int = 0
    span_width: int = 3

    def __str__(self) -> str:
        traits = self.traits
        a, b, out = (str(dtype).removeprefix("torch.") for dtype in (traits.a.dtype, traits.b.dtype, traits.out_dtype))
        facts = [
            f"m={self.m} n={self.n} k={self.k}",
            f"{'M' if traits.a.mn_major else 'K'}-major {a} x {'N' if traits.b.mn_major else 'K'}-major {b} -> {out}",
            self.groups > 1 and f"{self.groups} groups by {traits.grouping.name}",
            traits.gathered and "gathered",
            traits.bias_dtype and "bias",
            traits.activation != Activation.none and traits.activation.name,
            traits.parts > 1 and f"gated, {traits.gate.name}",
            traits.accumulate and "accumulating",
        ]
        return ", ".join(fact for fact in facts if isinstance(fact, str))
