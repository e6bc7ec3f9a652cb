"""How a Python function's arguments cross torch's dispatcher, which knows only tensors, scalars and flat lists."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from jitkern.fp8 import Block, Fp8

Tensor = torch.Tensor
Arguments = dict[str, Any]

_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Tensor | Fp8: "Tensor",
    Tensor | Fp8 | None: "Tensor?",
    Fp8: "Tensor",
    Sequence[Tensor]: "Tensor[]",
    Sequence[Tensor] | None: "Tensor[]?",
    Sequence[Tensor | Fp8]: "Tensor[]",
    bool: "bool",
    bool | None: "bool?",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
    str: "str",
    str | None: "str?",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
    tuple[int, ...]: "SymInt[]",
    Block: "SymInt[]",
    Block | None: "SymInt[]?",  # a window is the same pair
}

# An Fp8 travels as its values, with its scales and its block in two more arguments at the end.
_SCALE_TYPES: dict[object, str] = {
    Fp8: "Tensor?",
    Tensor | Fp8: "Tensor?",
    Tensor | Fp8 | None: "Tensor?",
    Sequence[Tensor | Fp8]: "Tensor?[]?",
}


class Schema:
    """One operator's arguments, read from a function's annotations."""

    def __init__(
        self,
        function: Callable[..., Any],
        types: Mapping[str, object],
        written: Collection[str],
        dropped: Collection[str],
    ) -> None:
        """`types` replaces annotations that are too loose."""
        declarations: dict[str, str] = {}
        extras: dict[str, str] = {}
        self.absent: Arguments = {}
        for name, parameter in inspect.signature(function).parameters.items():
            annotation, default = types.get(name, parameter.annotation), parameter.default
            if name in dropped:
                self.absent |= {name: None} if default is parameter.empty else {}
                continue
            declarations[name] = _declare(_TYPES[annotation], name, name in written, default)
            if scales := _SCALE_TYPES.get(annotation):
                extras[f"{name}_scales"] = _declare(scales, f"{name}_scales", name in written, None)
                extras[f"{name}_block"] = _declare("SymInt[]?", f"{name}_block", False, None)
        self.plain, self.names = tuple(declarations), (*declarations, *extras)
        self.scaled = tuple(name for name in declarations if f"{name}_scales" in extras)
        self.tuples = tuple(name for name, text in declarations.items() if text.startswith("SymInt[]"))
        self.text = ", ".join((declarations | extras).values())

    def flatten(self, arguments: Arguments) -> list[Any]:
        flat = {name: arguments[name] for name in self.plain}
        for name in self.tuples:
            flat[name] = None if flat[name] is None else _to_integers(flat[name])
        for name in self.scaled:
            flat[name], flat[f"{name}_scales"], flat[f"{name}_block"] = _taken_apart(flat[name])
        return list(flat.values())

    def rebuild(self, flat: Sequence[Any]) -> Arguments:
        """The dispatcher leaves out the last arguments where they have their defaults."""
        arguments = dict(zip(self.names, flat), **self.absent)  # noqa: B905 (a keyword doubles zip's cost)
        for name in self.tuples:
            if arguments.get(name) is not None:
                arguments[name] = _from_integers(arguments[name])
        if len(flat) > len(self.plain):
            for name in self.scaled:
                scales, block = arguments.pop(f"{name}_scales", None), arguments.pop(f"{name}_block", None)
                arguments[name] = _put_together(arguments[name], scales, block)
        return arguments


def _declare(kind: str, name: str, written: bool, default: Any) -> str:
    text = f"{kind.replace('Tensor', f'Tensor({name}!)') if written else kind} {name}"
    if default is inspect.Parameter.empty:
        return text
    return f"{text}={list(default) if isinstance(default, tuple) else repr(default).removeprefix('torch.')}"


def _to_integers(sides: Sequence[int | None]) -> list[int]:
    return [-1 if side is None else side for side in sides]


def _from_integers(sides: Sequence[int]) -> Any:
    return tuple([None if isinstance(side, int) and side == -1 else side for side in sides])


def _taken_apart(matrix: Any) -> tuple[Any, Any, Any]:
    if isinstance(matrix, Fp8):
        return matrix.values, matrix.scales, _to_integers(matrix.block)
    if isinstance(matrix, (list, tuple)):
        values, scales, blocks = zip(*[_taken_apart(each) for each in matrix], strict=True)
        return list(values), list(scales), [side for block in blocks for side in block or (0, 0)]
    return matrix, None, None


def _put_together(values: Any, scales: Any, block: Any) -> Any:
    if scales is None:
        return values
    if isinstance(values, Tensor):
        return Fp8(values, scales, _from_integers(block))
    return [_put_together(*pair, block[2 * i : 2 * i + 2]) for i, pair in enumerate(zip(values, scales, strict=True))]


_TENSORS = ("values", "scales", "offsets")

# So that torch.export takes and returns an Fp8. Its block is a constant of the graph.
pytree.register_pytree_node(
    Fp8,
    lambda x: ([x.values, x.scales, x.offsets], x.block),
    lambda tensors, block: Fp8(**dict(zip(_TENSORS, tensors, strict=True)), block=tuple(block)),
    flatten_with_keys_fn=lambda x: ([(pytree.GetAttrKey(name), getattr(x, name)) for name in _TENSORS], x.block),
    serialized_type_name="jitkern.Fp8",
)
