"""What every shape can do, and its text."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from functools import partial
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

from jitkern.errors import JitkernError
from jitkern.runtime.kernel import Kernel
from jitkern.runtime.plan import Plan, plan
from jitkern.runtime.selection import spell
from jitkern.shapes.tensors import META, Tensors

MOST = 2**30
_SMALLER_LIMITS = {"groups": 2**16, "parts": 2**16, "top": 2**8}  # each of these costs time even in a plan

KINDS: dict[str, type["Shape"]] = {}

_FLAGS = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}
_SYNONYMS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "e4m3": "fp8", "float8_e4m3fn": "fp8"}


@dataclass(frozen=True, kw_only=True)
class Shape:
    """Users keep these in files, so the names, meanings and defaults of the fields are fixed for a version."""

    operation: ClassVar[str]
    may_be_zero: ClassVar[tuple[str, ...]] = ()

    sms: int | None = None

    def check_sizes(self) -> None:
        for name, value in vars(self).items():
            least, most = 0 if name in self.may_be_zero else 1, _SMALLER_LIMITS.get(name, MOST)
            if type(value) is int and not least <= value <= most:
                raise JitkernError(f"{name} must be from {least} to {most}, got {value}")

    def __init_subclass__(cls) -> None:
        if "operation" in vars(cls):
            KINDS[cls.operation] = cls

    @property
    def tokens(self) -> int | None:
        """The size that a request changes, if the shape names one."""
        raise NotImplementedError

    def with_tokens(self, tokens: int | None) -> Self:
        raise NotImplementedError

    def variations(self, most_tokens: int) -> Iterator[Self]:
        """This shape at the sizes that lead to each of its kernels."""
        raise NotImplementedError

    def kernels(self, most_tokens: int) -> Iterator[Kernel]:
        """All that it can need, with repeats."""
        for shape in self.variations(most_tokens):
            yield from shape.plan().kernels

    def gradients(self) -> Iterator["Shape"]:
        """What the backward pass calls."""
        return iter(())

    def call(self, tensors: Tensors) -> partial[Any]:
        """A call of this shape, which must name its tokens."""
        raise NotImplementedError

    def configs(self, sms: int) -> Sequence[Any]:
        """The legal configs, where there is a choice."""
        return ()

    def plan(self) -> Plan:
        call = self.call(META)
        return plan(call.func, *call.args, **call.keywords)

    def __str__(self) -> str:
        sms, *own = fields(self)
        given = [field.name for field in (*own, sms) if getattr(self, field.name) != field.default]
        return " ".join([self.operation, *(f"{name}={spell(getattr(self, name))}" for name in given)])


@dataclass(frozen=True, kw_only=True)
class ByRows(Shape):
    """A shape whose tokens are its `m` rows."""

    m: int | None = None

    @property
    def tokens(self) -> int | None:
        return self.m

    def with_tokens(self, tokens: int | None) -> Self:
        return replace(self, m=tokens)


def parse(text: str) -> Shape:
    operation, *items = re.sub(r" ?= ?", "=", " ".join(text.lower().split())).split() or [""]
    if operation not in KINDS:
        raise JitkernError(f"a shape must start with one of {', '.join(KINDS)}, got {_quoted(operation)}")
    kind, values = KINDS[operation], {}
    known = {field.name: field for field in fields(kind)}
    for item in items:
        name, _, value = item.partition("=")
        if name not in known:
            raise JitkernError(f"{operation} takes NAME=VALUE for {', '.join(known)}; got {_quoted(item)}")
        if name in values:
            raise JitkernError(f"{name} is given twice")
        values[name] = _value(name, value if "=" in item else None, known[name].type)
    if missing := [name for name, field in known.items() if field.default is MISSING and name not in values]:
        raise JitkernError(f"{operation} needs {' and '.join(f'{name}=' for name in missing)}")
    shape = kind(**values)
    shape.check_sizes()
    return shape


def ladder(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on, and `most`."""
    return sorted({min(step << octave >> 1, most) for octave in range(most.bit_length() + 1) for step in (2, 3)})


def _value(name: str, text: str | None, annotation: Any) -> Any:
    """`text` is None for a bare name, which turns a flag on."""
    kind = annotation if get_origin(annotation) in (None, Literal) else get_args(annotation)[0]  # of `X | None`
    value: object
    if kind is bool:
        value, expected = _FLAGS.get("1" if text is None else text), "0 or 1"
    elif kind is int:
        value, expected = int(text) if text and text.isdecimal() and len(text) < 19 else None, "a whole number"
    elif kind is float:
        value, expected = _number(text or ""), "a number"
    else:
        word = _SYNONYMS.get(text or "", text)
        value, expected = word if word in get_args(kind) else None, f"one of {', '.join(get_args(kind))}"
    if value is None:
        raise JitkernError(f"{name} must be {expected}, got {_quoted(text or '')}")
    return value


def _number(text: str) -> float | None:
    try:
        return float(text) if math.isfinite(float(text)) else None
    except ValueError:
        return None


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 40 else f"{text[:40]}...")
