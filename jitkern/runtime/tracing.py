"""Whether torch is recording the calls that Python makes, so that tensors may have no memory."""

import torch
from torch._C import DispatchKey, _len_torch_dispatch_stack
from torch.utils import _python_dispatch


def tracing() -> bool:
    """Under the compiler or a dispatch mode. It takes 30 ns, because a flag rules out most calls."""
    return _python_dispatch._is_in_torch_dispatch_mode and in_dispatch_mode()


tracing._torchdynamo_inline = lambda: True  # type: ignore[attr-defined]  # what Dynamo traces in its place


def in_dispatch_mode() -> bool:
    return _len_torch_dispatch_stack() > 0 and not torch._C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.Python)
