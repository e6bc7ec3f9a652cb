"""Importing this registers "jitkern" as an `attn_implementation` and an `experts_implementation` of transformers."""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from jitkern.integrations.transformers.attention import attention_forward
from jitkern.integrations.transformers.experts import experts_forward
from jitkern.integrations.transformers.linears import replace_linears
from jitkern.integrations.transformers.masks import make_mask

__all__ = ["NAME", "replace_linears"]

NAME = "jitkern"

AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, make_mask)
ALL_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
