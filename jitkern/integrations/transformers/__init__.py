"""Importing this registers "jitkern" as an `attn_implementation` of transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from jitkern.integrations.transformers.attention import attention_forward
from jitkern.integrations.transformers.masks import make_mask

NAME = "jitkern"

AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, make_mask)
