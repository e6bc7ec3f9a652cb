"""jitkern's operations as torch operators, for the calls that torch must see. Other calls never come here.

Such a call goes function -> operator -> function. By the time an operator's kernel runs, the compiler, autocast, the
dispatch modes and tensor subclasses have all done their part, so the function is not intercepted again.
"""

from typing import Any

import torch
from torch._C import DispatchKey, _is_any_autocast_enabled, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch

from jitkern.fp8 import Fp8
from jitkern.operators.operation import OPERATIONS

__all__ = ["dispatch", "intercepted", "tracing"]

_ORDINARY_TYPES = frozenset((torch.Tensor, torch.nn.Parameter, Fp8))


def tracing() -> bool:
    """The part of `intercepted` that must precede a shortcut, whose `guard` notices the rest. It takes 30 ns."""
    return _python_dispatch._is_in_torch_dispatch_mode and _in_dispatch_mode()


tracing._torchdynamo_inline = lambda: True  # type: ignore[attr-defined]  # what Dynamo traces in its place


def intercepted(*operands: object) -> bool:
    """Whether the compiler, autocast, a dispatch mode or a subclass such as DTensor has a say in this call."""
    if is_dynamo_compiling() or _is_any_autocast_enabled():
        return True
    for operand in operands:
        if type(operand) not in _ORDINARY_TYPES and _wraps_tensors(operand):
            return True
    return _in_dispatch_mode()


def dispatch(name: str, *values: Any) -> Any:
    """Make an intercepted call, given all of the function's arguments in the order of its signature."""
    operation = OPERATIONS[name]
    arguments = dict(zip(operation.parameters, values, strict=True))
    if not is_dynamo_compiling() and _is_any_autocast_enabled():
        return operation.autocast(arguments)  # at a fraction of the dispatcher's cost
    return operation.call(arguments)


def _in_dispatch_mode() -> bool:
    return _len_torch_dispatch_stack() > 0 and not torch._C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.Python)


def _wraps_tensors(operand: object) -> bool:
    return isinstance(operand, torch.Tensor) and type(operand).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
