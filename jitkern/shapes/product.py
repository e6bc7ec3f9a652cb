"""The shapes `gemm` and `grouped_gemm`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, Literal, Self

import torch

from jitkern.errors import JitkernError
from jitkern.fp8 import SCALE_BLOCK, Fp8, Matrix, scales_shape
from jitkern.gemm.config import Config
from jitkern.gemm.cost import estimates, rounded
from jitkern.gemm.dense import gemm
from jitkern.gemm.grouped import grouped_gemm
from jitkern.gemm.launch import LIST_CAPACITY
from jitkern.gemm.lists import list_load, validate_list
from jitkern.gemm.problem import Load, Problem, Traits
from jitkern.runtime.integers import ceil_div, round_up
from jitkern.shapes.activate import Activate, ActivateBackward, ActivationName, GateName
from jitkern.shapes.quantize import BLOCKS, BlockName, Quantize, QuantizeBothWays
from jitkern.shapes.shape import Shape
from jitkern.shapes.tensors import DTYPES, META, FloatType, Fp8Type, HalfType, Tensors

_SECTION = 128  # DeepGEMM's layout pads each group to this many rows


@dataclass(frozen=True, kw_only=True)
class Product(Shape):
    """a [m, k] times b [k, n]. In `layout`, "nt" is x @ w.T, "nn" x @ w, "tn" x.T @ w and "tt" x.T @ w.T.

    With a `gate`, b has 2n columns.
    """

    may_be_zero = ("k",)

    m: int | None = None
    n: int
    k: int | None = None
    dtype: Literal[HalfType, Fp8Type] = "bf16"
    b_dtype: Fp8Type | None = None
    layout: Literal["nt", "nn", "tn", "tt"] = "nt"
    a_scales: BlockName = "1x128"
    b_scales: Literal["128x128", "128x1", "column", "tensor"] = "128x128"
    out: Literal[FloatType, Fp8Type] | None = None
    out_layout: Literal["rows", "columns", "strided"] = "rows"
    accumulate: bool = False
    bias: FloatType | None = None
    activation: ActivationName | None = None
    gate: GateName | None = None

    def __post_init__(self) -> None:
        if not self.scaled and (self.b_dtype, self.a_scales, self.b_scales) != (None, "1x128", "128x128"):
            raise JitkernError(f"b_dtype, a_scales and b_scales need dtype=fp8 or dtype=e5m2, got dtype={self.dtype}")
        if self.tokens_along_k and self.m is None:
            raise JitkernError(f"this {self.operation} is a weight gradient, whose tokens are k, so it needs m=")
        if not self.tokens_along_k and self.k is None:
            raise JitkernError(f"{self.operation} needs k=")

    @property
    def scaled(self) -> bool:
        return self.dtype in ("fp8", "e5m2")

    @property
    def b_columns(self) -> int:
        return 2 * self.n if self.gate else self.n

    @property
    def quantizes(self) -> bool:
        return self.out in ("fp8", "e5m2")

    @property
    def tokens_along_k(self) -> bool:
        return self.b_scales == "128x1" if self.scaled else self.layout == "tn"

    @property
    def tokens(self) -> int | None:
        return self.k if self.tokens_along_k else self.m

    def with_tokens(self, tokens: int | None) -> Self:
        return replace(self, k=tokens) if self.tokens_along_k else replace(self, m=tokens)

    def variations(self, most_tokens: int) -> Iterator[Self]:
        """A count that is 1 or odd can change how a transposed tensor is read, so then a bucket has three."""
        plain = self.layout[0] == "n" and self.out_layout == "rows" and not self.tokens_along_k
        for first, last in buckets(most_tokens):
            counts = (last,) if plain and first > 1 else (first, min(first + 1, last), last)
            yield from map(self.with_tokens, dict.fromkeys(counts))

    def configs(self, sms: int) -> Sequence[Config]:
        return list(self.estimates(sms))

    def estimates(self, sms: int) -> dict[Config, float]:
        return estimates(*self.ranked_on(), sms)

    def ranked_on(self) -> tuple[Traits, Load]:
        problem = self.plan().problem
        assert isinstance(problem, Problem)
        return problem.traits, problem.load

    def _backward(self, kind: type["Product"], along_m: dict[str, Any], along_k: dict[str, Any]) -> Iterator[Shape]:
        """The products for the gradients of a and b: as autograd makes them, or in FP8 by DeepSeek-V3's recipe."""
        if self.tokens_along_k or not self.k:
            return
        n, k, common = self.b_columns, self.k, {"dtype": self.dtype, "sms": self.sms}
        inputs: Any = {"m": self.m, "n": k, "k": n, **common, **along_m}
        weights: Any = {"m": n, "n": k, "k": self.m, **common, **along_k}
        if self.scaled:
            yield from self._fp8_backward(kind(**inputs), kind(**weights, b_scales="128x1"), along_k.get("groups"))
        elif self.layout[1] == "t":
            yield kind(**inputs, layout="nn")
            yield kind(**weights, layout="tn")
        else:
            yield kind(**inputs)
            yield kind(**weights | {"m": k, "n": n}, layout="tn")

    def _fp8_backward(self, inputs: "Product", weights: "Product", groups: int | None) -> Iterator[Shape]:
        """jitkern.nn's gradients have the type of a 16-bit or float32 tensor. DeepGEMM's users add to float32."""
        half: Any = "fp16" if self.out == "fp16" else "bf16"
        stored: Any = self.b_dtype or self.dtype  # a frozen weight is transposed for its input's gradient
        yield Quantize(dtype=stored, to=stored, block="128x128", transposed=True, power_of_two=True)
        yield Quantize(dtype=half)
        yield Quantize(dtype=half, transposed=True, groups=groups)
        yield replace(weights, out="fp32", accumulate=True)
        for dtype in half, "fp32":
            out: Any = None if dtype == "bf16" else dtype
            yield from (replace(product, out=out) for product in (inputs, weights))
            yield from (Quantize(dtype=dtype, block="128x128", transposed=each) for each in (False, True))
            yield QuantizeBothWays(dtype=dtype, groups=groups)

    def _through_activation(self) -> Iterator[Shape]:
        """The backward pass recomputes the activation's argument."""
        if self.activation or self.gate:
            yield replace(self, n=self.b_columns, activation=None, gate=None, out="fp32")
            half: Any = self.dtype if not self.scaled else "fp16" if self.out == "fp16" else "bf16"
            activation, gate = self.activation or "none", self.gate or "none"
            yield ActivateBackward(n=self.n, dtype=half, activation=activation, gate=gate, x="fp32")

    def _a(self, tensors: Tensors, *shape: int) -> Matrix:
        if self.scaled:
            return tensors.quantized(self.dtype, BLOCKS[self.a_scales], *shape)
        return self._laid_out(tensors, self.layout[0], *shape)

    def _b(self, tensors: Tensors, *shape: int) -> Matrix:
        if self.scaled:
            return fp8_weight(tensors, self.b_dtype or self.dtype, self.b_scales, *shape)
        return self._laid_out(tensors, self.layout[1], *shape)

    def _laid_out(self, tensors: Tensors, letter: str, *shape: int) -> torch.Tensor:
        if 0 in shape:  # whose own strides would show no layout
            return self._laid_out(tensors, letter, *(size or 8 for size in shape))[tuple(map(slice, shape))]
        return tensors.normal(self.dtype, *shape) if letter == "n" else tensors.normal(self.dtype, *_swapped(shape)).mT

    def _epilogue(self, tensors: Tensors, *groups: int) -> dict[str, Any]:
        return {
            "bias": tensors.normal(self.bias, *groups, self.b_columns) if self.bias else None,
            "activation": self.activation,
            "gate": self.gate,
            "accumulate": self.accumulate,
            "out_dtype": DTYPES[self.out] if self.out and self.quantizes else None,
        }

    def _out(self, tensors: Tensors, *shape: int) -> Any:
        if self.quantizes:
            return None
        make = partial(tensors.normal if self.accumulate else tensors.poisoned, self.out or usual_out(self.dtype))
        if self.out_layout == "strided":
            return make(*shape, 2)[..., 0]
        return make(*shape) if self.out_layout == "rows" else make(*_swapped(shape)).mT


@dataclass(frozen=True, kw_only=True)
class Gemm(Product):
    """`batch` counts matrices of a that cannot be taken as more rows. With `batched_b`, each has a b of its own."""

    operation = "gemm"

    batch: int = 1
    batched_b: bool = False

    @property
    def tokens_along_k(self) -> bool:
        return not self.batched_b and super().tokens_along_k

    def gradients(self) -> Iterator[Shape]:
        yield from self._through_activation()
        if self.gate and not self.scaled:  # a gated MLP keeps its product, and activates it in a pass of its own
            gating: Any = {"n": self.n, "dtype": self.dtype, "activation": self.activation or "none", "gate": self.gate}
            yield from (replace(self, n=self.b_columns, activation=None, gate=None), Activate(**gating))
            yield ActivateBackward(**gating)
        if not self.batched_b:
            yield from self._backward(Gemm, {}, {})

    def call(self, tensors: Tensors) -> partial[Any]:
        m, n, k, batch = self.m or 1, self.n, self.k or 0, (self.batch,) if self.batch > 1 else ()
        b = self._b(tensors, *(batch if self.batched_b else ()), k, self.b_columns)
        # A gap after each matrix keeps them from being taken as one.
        if batch and self.quantizes:
            a, out = _first_rows(self._a(tensors, *batch, m + SCALE_BLOCK, k), m), None
        else:
            a = self._a(tensors, *batch, m, k)
            out = self._out(tensors, *batch, m + 8, n)[:, :m] if batch else self._out(tensors, m, n)
        return partial(gemm, a, b, out=out, **self._epilogue(tensors))


@dataclass(frozen=True, kw_only=True)
class GroupedGemm(Product):
    """The sizes are a typical group's. With `gathered`, a table names the rows of a."""

    operation = "grouped_gemm"

    groups: int
    form: Literal["offsets", "spans", "counts", "k_offsets", "list", "batch"] = "offsets"
    gathered: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gathered and self.form not in ("offsets", "spans"):
            raise JitkernError(f"gathered=1 needs form=offsets or form=spans, got form={self.form}")

    @property
    def tokens_along_k(self) -> bool:
        return self.form == "k_offsets" or (self.form == "list" and super().tokens_along_k)

    def variations(self, most_tokens: int) -> Iterator[Self]:
        """A group may get every token."""
        yield from super().variations(most_tokens + _SECTION if self.form == "spans" else most_tokens)
        fewer: Iterable[int] = ()
        if self.form == "list" and not self.tokens_along_k:  # problems without rows leave the list
            fewer = range(1, min(self.groups, LIST_CAPACITY))
        elif self.form == "spans":  # few spans reach few groups, which are counted in powers of two
            fewer = (1 << power for power in range((self.groups - 1).bit_length()))
        for groups in fewer:
            share = ceil_div(most_tokens, groups) + _SECTION if self.form == "spans" else most_tokens
            yield from Product.variations(replace(self, groups=groups), share)

    def autograd(self) -> Iterator[Shape]:
        yield from self._through_activation()
        if self.form in ("offsets", "spans"):
            along_m, along_k = ({"groups": self.groups, "form": form} for form in (self.form, "k_offsets"))
            yield from self._backward(GroupedGemm, along_m, along_k)
            if self.bias:
                half: Any = "bf16" if self.scaled else self.dtype
                yield bias_gradient(self.b_columns, self.groups, half, self.bias)

    def gradients(self) -> Iterator[Shape]:
        yield from self.autograd()
        if self.form == "spans":  # DeepGEMM's groups along K, which add to float32
            recipe: Any = (
                {"b_scales": "128x1", "form": "list"} if self.scaled else {"layout": "tn", "form": "k_offsets"}
            )
            sizes: Any = {"m": self.n, "n": self.k, "k": self.m, "groups": self.groups, "sms": self.sms}
            yield GroupedGemm(**sizes, **recipe, dtype=self.dtype, out="fp32", accumulate=True)

    def ranked_on(self) -> tuple[Traits, Load]:
        if self.form != "list":
            return super().ranked_on()
        call = self.call(META)
        problems = validate_list(call.args[0], call.args[1], call.keywords["out"], self.accumulate, None).problems
        return problems[0].traits, list_load(problems)

    def call(self, tensors: Tensors) -> partial[Any]:
        m, n, k, groups, columns = self.m or 1, self.n, self.k or 0, self.groups, self.b_columns
        a, b, out = (partial(make, tensors) for make in (self._a, self._b, self._out))
        product: Any = partial(partial, grouped_gemm, **self._epilogue(tensors, groups))
        if self.form == "list":
            count = 1 if tensors.device.type == "meta" else groups  # a plan reads no addresses
            lists = [
                [make(*shape) for _ in range(count)] * (groups // count)
                for make, *shape in ((a, m, k), (b, k, n), (out, m, n))
            ]
            call = product(*lists[:2], out=lists[2])
        elif self.form == "batch":
            call = product(a(groups, m, k), b(groups, k, columns), out=out(groups, m, n))
        elif self.form == "k_offsets":
            offsets = tensors.table(tensors.ends(groups, k, SCALE_BLOCK if self.scaled else 1))
            call = product(a(m, groups * k), b(groups * k, n), offsets, out=out(groups, m, n))
        elif self.form == "counts":
            counts, room = [end - start for start, end in pairwise([0, *tensors.ends(groups, m)])], round_up(2 * m, 16)
            if self.quantizes:  # the rows past a count would be uninitialised, and so differ from the reference's
                counts, room = [m] * groups, m
            options = {"counts": tensors.table(counts), "expected_rows": m, "out": out(groups, room, n)}
            call = product(a(groups, room, k), b(groups, k, columns), **options)
        else:
            ends: list[Any] = tensors.ends(groups, m)
            table = ends if self.form == "offsets" else [(*run, i) for i, run in enumerate(pairwise([0, *ends]))]
            tables: dict[str, Any] = {self.form: tensors.table(table)}
            if self.gathered:
                tables["rows"] = tensors.shuffled(1, groups * m)[0]
            call = product(a(groups * m, k), b(groups, k, columns), **tables, out=out(groups * m, n))
        return call  # type: ignore[no-any-return]


def fp8_weight(tensors: Tensors, dtype: str, scales: str, *shape: int) -> Fp8:
    """b [..., k, n], stored like a Linear's weight. `scales` is a value of `b_scales`."""
    stored = {"128x1": "1x128", "column": "row"}.get(scales, scales)
    return tensors.quantized(dtype, BLOCKS[stored], *_swapped(shape)).mT


def bias_gradient(columns: int, groups: int, dtype: Any, bias: FloatType) -> GroupedGemm:
    """The sum of each group's rows, as a product with a row of ones."""
    out = None if bias == dtype else bias
    return GroupedGemm(m=1, n=columns, dtype=dtype, layout="tn", out=out, groups=groups, form="k_offsets")


def buckets(most_tokens: int) -> Iterator[tuple[int, int]]:
    """The first and last of each run of counts that the cost model takes as one."""
    first = 1
    while first <= most_tokens:
        yield first, (last := rounded(first))
        first = last + 1


def _first_rows(matrix: Matrix, count: int) -> Matrix:
    if isinstance(matrix, Fp8):
        values = matrix.values[:, :count]
        return Fp8(values, matrix.scales[:, : scales_shape(values.shape, matrix.block)[1]], matrix.block)
    return matrix[:, :count]


def _swapped(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])


def usual_out(dtype: str) -> str:
    return "bf16" if DTYPES[dtype].itemsize == 1 else dtype
