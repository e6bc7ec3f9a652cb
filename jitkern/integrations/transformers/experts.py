"""experts_implementation="jitkern"."""

from typing import Any

import torch
from transformers.integrations.finegrained_fp8 import FP8Experts
from transformers.integrations.moe import _default_apply_gate
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

import jitkern
from jitkern.errors import JitkernError
from jitkern.integrations.transformers.activations import activation_name
from jitkern.integrations.transformers.checkpoints import check_fp8_module, transposed_fp8

Tensor = torch.Tensor

_CLAMPED_SILU = (1.702, 7.0)  # its alpha and limit


def experts_forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """For transformers' ExpertsInterface, with 16-bit or block-FP8 weights."""
    if (gating := gating_of(self)) is None:
        raise JitkernError(
            'experts_implementation="jitkern" takes gated experts with SiLU, GELU, ReLU or gpt-oss\'s clamped SiLU, '
            f'but {type(self).__name__} activates them in another way; use "grouped_mm"'
        )
    activation, gate = gating
    gate_up, down = self.gate_up_proj, self.down_proj
    if down.itemsize == 1:
        check_fp8_module(self)
        gate_up = transposed_fp8(gate_up, self.gate_up_proj_scale_inv)
        down = transposed_fp8(down, self.down_proj_scale_inv)
    elif not self.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    return jitkern.moe(
        hidden_states,
        gate_up,
        down,
        top_k_index,
        top_k_weights,
        activation=activation,
        gate=gate,
        gate_up_bias=self.gate_up_proj_bias if self.has_bias else None,
        down_bias=self.down_proj_bias if self.has_bias else None,
    )


def gating_of(experts: Any) -> tuple[str, str] | None:
    """`moe`'s activation and gate. A model may override `_apply_gate` with anything, so only known ones pass."""
    rule = type(experts)._apply_gate if experts.has_gate else None
    if rule is FP8Experts._apply_gate:
        if (experts.swiglu_alpha, experts.limit) == _CLAMPED_SILU:
            return "clamped_silu", "halves"
        if experts.swiglu_alpha is None and experts.limit is None:
            rule = _default_apply_gate
    if rule is _default_apply_gate and (activation := activation_name(experts.act_fn)):
        return activation, "halves"
    if rule is GptOssExperts._apply_gate and (experts.alpha, experts.limit) == _CLAMPED_SILU:
        return "clamped_silu", "interleaved"
    return None
