"""Corrects Inductor, which takes a symbolic storage offset for 0, so that an operator would write to the wrong view.

See https://github.com/pytorch/pytorch/issues/198068. The first traced write at such an offset imports this.
"""

from typing import Any

import torch
from torch._inductor import lowering


@lowering.register_lowering(torch.ops.aten.sym_storage_offset.default)
def _traced_offset(tensor: Any) -> Any:
    return lowering.sym_size(tensor, 0)  # which only reads what tracing found for the current node
