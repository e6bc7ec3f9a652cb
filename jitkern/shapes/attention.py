"""The shapes of attention's operations."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import product
from typing import Any, Literal, Self

import torch

from jitkern.attention import backward_config, decode_config, forward_config
from jitkern.attention.api import attention
from jitkern.attention.backward_api import attention_backward
from jitkern.attention.merge import merge_attention
from jitkern.attention.paged import paged_attention
from jitkern.attention.paged_problem import LATENT_DIMS, PagedProblem
from jitkern.attention.problem import Problem
from jitkern.attention.softmax import Score
from jitkern.runtime.device import target_for
from jitkern.runtime.integers import ceil_div, power_of_two_above
from jitkern.runtime.kernel import Kernel
from jitkern.runtime.record import DESCRIBERS
from jitkern.runtime.selection import force
from jitkern.runtime.settings import overridden, settings
from jitkern.shapes.shape import MOST, Shape, ladder
from jitkern.shapes.tensors import DTYPE_NAMES, META, FloatType, Fp8Type, Tensors

_KEY_COUNTS = (16, 2048, 2**17)
_MOST_SEQUENCES = 4096
_MANY_TOKENS = 2**18  # enough tiles for any launch that only large calls make
_LARGEST_PAGE = 256  # of a record, so that caches without a table, which are one page a sequence, share a line


@dataclass(frozen=True, kw_only=True)
class Heads(Shape):
    """`batch` sequences of `length` queries and `keys` keys. A query sees `window` keys before its own."""

    may_be_zero = ("window",)

    heads: int
    kv_heads: int | None = None
    dim: int
    v_dim: int | None = None
    dtype: FloatType = "bf16"
    causal: bool = False
    window: int | None = None
    softcap: float | None = None
    scale: float | None = None
    sinks: FloatType | None = None
    packed: bool = False
    batch: int = 1
    length: int | None = None
    keys: int | None = None

    @property
    def tokens(self) -> int | None:
        return self.length and self.batch * self.length

    def with_tokens(self, tokens: int | None) -> Self:
        return replace(self, batch=1, length=tokens, keys=None)

    def variations(self, most_tokens: int) -> Iterator[Self]:
        for packed, batch in product((False, True), ladder(min(most_tokens, _MOST_SEQUENCES))):
            for length in ladder(most_tokens // batch):
                for keys in dict.fromkeys((length, *_KEY_COUNTS)):
                    yield replace(self, packed=packed, batch=batch, length=length, keys=keys)

    def _forward_kernels(self, may_pair: bool) -> Iterator[Kernel]:
        """Of each config on the forward's shortlist, since one may win at only a few sizes, which a ladder misses."""
        large = replace(self, packed=True, batch=1, length=_MANY_TOKENS, keys=None)
        plain = Attention(**{field.name: getattr(large, field.name) for field in fields(Attention)})
        problem: Any = plain.plan().problem
        sms, selection, _ = target_for("attention", META.device)
        for paired in () if selection.reference else {False, may_pair and self.dim % 16 == 8}:
            for config, *_ in forward_config.shortlist(problem.variant, problem.group, paired, sms > 1, selection):
                with overridden(JITKERN_KERNEL=f"{settings().kernel},{force('attention', config)}"):
                    kernels = large.plan().kernels
                yield from kernels

    def _options(self, tensors: Tensors) -> dict[str, Any]:
        return {
            "causal": self.causal,
            "window": None if self.window is None else (self.window, None),
            "softcap": self.softcap,
            "scale": self.scale,
            "sinks": tensors.normal(self.sinks, self.heads) if self.sinks else None,
        }

    def _rows(self, tensors: Tensors, length: int, heads: int, dim: int, dtype: str | None = None) -> torch.Tensor:
        outer = (self.batch * length,) if self.packed else (self.batch, length)
        return tensors.normal(dtype or self.dtype, *outer, heads, dim)

    def _offsets(self, tensors: Tensors, length: int) -> torch.Tensor | None:
        return tensors.offsets(self.batch, length) if self.packed else None


@dataclass(frozen=True, kw_only=True)
class Attention(Heads):
    operation = "attention"

    def configs(self, sms: int) -> Sequence[Any]:
        problem: Any = self.plan().problem
        return forward_config.legal_configs(problem.variant, problem.group)

    def kernels(self, most_tokens: int) -> Iterator[Kernel]:
        return self._forward_kernels(may_pair=not self.causal)

    def gradients(self) -> Iterator[Shape]:
        yield AttentionBackward(**vars(self))

    def call(self, tensors: Tensors) -> partial[Any]:
        length, kv_heads = self.length or 1, self.kv_heads or self.heads
        keys = self.keys or length
        return partial(
            attention,
            self._rows(tensors, length, self.heads, self.dim),
            self._rows(tensors, keys, kv_heads, self.dim),
            self._rows(tensors, keys, kv_heads, self.v_dim or self.dim),
            cu_seqlens_q=self._offsets(tensors, length),
            cu_seqlens_k=self._offsets(tensors, keys),
            **self._options(tensors),
        )


@dataclass(frozen=True, kw_only=True)
class AttentionBackward(Heads):
    operation = "attention_backward"

    def configs(self, sms: int) -> Sequence[Any]:
        problem: Any = self.plan().problem
        return backward_config.legal_configs(problem.variant, problem.group)

    def kernels(self, most_tokens: int) -> Iterator[Kernel]:
        """With the launch that joins many splits, which may serve only a few sizes that a ladder misses."""
        yield from super().kernels(most_tokens)
        if target_for("attention_backward", META.device).selection.reference:
            return
        with overridden(JITKERN_KERNEL=f"{settings().kernel},attention_backward.splits=32"):
            kernels = replace(self.with_tokens(1), packed=False).plan().kernels
        yield from kernels

    def call(self, tensors: Tensors) -> partial[Any]:
        forward = Attention(**vars(self)).call(tensors)
        dout = self._rows(tensors, self.length or 1, self.heads, self.v_dim or self.dim)
        if tensors.device.type == "meta":
            out, lse = dout, tensors.normal("fp32", *dout.shape[:-3], self.heads, dout.shape[-3])
        else:
            with overridden(JITKERN_KERNEL="reference"):  # so that the call needs no kernel outside its plan
                out, lse = forward(return_lse=True)
        q, k, v = forward.args
        return partial(attention_backward, dout, q, k, v, out, lse, **forward.keywords)


@dataclass(frozen=True, kw_only=True)
class PagedAttention(Heads):
    """`cache` is the type of the cache if it is not `dtype`. `append` is that of new keys, if the call brings any."""

    operation = "paged_attention"

    page: int = 64
    cache: Fp8Type | None = None
    append: Literal[FloatType, Fp8Type] | None = None

    def configs(self, sms: int) -> Sequence[Any]:
        problem: Any = self.plan().problem
        return decode_config.legal_configs(problem.variant)

    def kernels(self, most_tokens: int) -> Iterator[Kernel]:
        yield from super().kernels(most_tokens)
        if (self.dim, self.v_dim) != LATENT_DIMS:
            yield from self._cluster_kernels()
            for page in 1, 16:  # loaded row by row and by TMA, so that a warm cache serves any page size
                yield from replace(self, page=page)._forward_kernels(may_pair=False)

    def _cluster_kernels(self) -> Iterator[Kernel]:
        """Each wins at only a few sizes, which a ladder may miss."""
        step, selection = self.with_tokens(1), target_for("paged_attention", META.device).selection
        problem: Any = step.plan().problem
        for config in () if selection.reference else decode_config.shortlist(problem.variant, 4, True, selection):
            with overridden(JITKERN_KERNEL=f"{settings().kernel},{force('paged_attention', config)}"):
                kernels = step.plan().kernels
            yield from kernels

    def call(self, tensors: Tensors) -> partial[Any]:
        length, kv_heads, dims = self.length or 1, self.kv_heads or self.heads, (self.dim, self.v_dim or self.dim)
        keys, latent = self.keys or length, dims == LATENT_DIMS
        width = ceil_div(keys + (length if self.append else 0), self.page)
        k_cache, v_cache = (
            tensors.normal(self.cache or self.dtype, self.batch * width, self.page, kv_heads, dim) for dim in dims
        )
        new: dict[str, Any] = {
            name: self._rows(tensors, length, kv_heads, dim, self.append)
            for name, dim in zip(("new_k",) if latent else ("new_k", "new_v"), dims, strict=False)
            if self.append
        }
        return partial(
            paged_attention,
            self._rows(tensors, length, self.heads, self.dim),
            k_cache,
            k_cache[..., : dims[1]] if latent else v_cache,
            tensors.repeated(self.batch, keys),
            tensors.shuffled(self.batch, width),
            cu_seqlens_q=self._offsets(tensors, length),
            **new,
            **self._options(tensors),
        )


@dataclass(frozen=True, kw_only=True)
class MergeAttention(Shape):
    operation = "merge_attention"

    dim: int
    dtype: FloatType = "bf16"
    parts: int = 2
    heads: int = 1
    length: int | None = None

    @property
    def tokens(self) -> int | None:
        return self.length

    def with_tokens(self, tokens: int | None) -> Self:
        return replace(self, length=tokens)

    def variations(self, most_tokens: int) -> Iterator[Self]:
        return (replace(self, length=most_tokens, parts=parts) for parts in (1, self.parts))

    def call(self, tensors: Tensors) -> partial[Any]:
        outs = tensors.normal(self.dtype, self.parts, self.length or 1, self.heads, self.dim)
        return partial(merge_attention, outs, tensors.normal("fp32", self.parts, self.heads, self.length or 1))


def _heads_fields(problem: Problem | PagedProblem) -> dict[str, Any]:
    variant, band = problem.variant, problem.band
    return {
        "heads": problem.heads,
        "kv_heads": None if problem.kv_heads == problem.heads else problem.kv_heads,
        "dim": variant.dim,
        "v_dim": None if variant.v_dim == variant.dim else variant.v_dim,
        "dtype": DTYPE_NAMES[variant.dtype],
        "causal": band.has_upper,
        "window": min(max(band.upper - band.lower - 1, 0), MOST) if band.has_lower else None,
        "softcap": float(f"{problem.scaling.exponent * math.log(2):g}") if variant.score == Score.capped else None,
        "scale": -1.0 if variant.score == Score.scaled else None,
        # Without sinks, the kernel is that for float32 ones.
        "sinks": None if variant.sink_dtype == torch.float32 else DTYPE_NAMES[variant.sink_dtype],
        "length": power_of_two_above(math.prod(problem.out_shape[:-2])),
    }


def _describe(kind: type[Heads], problem: Problem) -> Iterator[Shape]:
    if problem.heads:
        yield kind(**_heads_fields(problem))


def _describe_paged(problem: PagedProblem) -> Iterator[Shape]:
    if problem.heads:
        yield PagedAttention(
            **_heads_fields(problem),
            page=min(power_of_two_above(problem.page_size), _LARGEST_PAGE),
            cache=DTYPE_NAMES[problem.variant.cache_dtype] if problem.variant.narrow else None,
            append=DTYPE_NAMES[problem.new_dtype] if problem.new_dtype else None,
        )


def _describe_merge(first: torch.Tensor, parts: int) -> Iterator[Shape]:
    yield MergeAttention(dim=first.shape[-1], dtype=DTYPE_NAMES[first.dtype], parts=power_of_two_above(parts))


DESCRIBERS.update(
    attention=partial(_describe, Attention),
    attention_backward=partial(_describe, AttentionBackward),
    paged_attention=_describe_paged,
    merge_attention=_describe_merge,
)
