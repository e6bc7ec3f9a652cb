"""Calls as lines of text, such as `gemm n=4096 k=7168 dtype=fp8`: in records, tuned choices and commands."""

from jitkern.shapes import activate, attention, describe_product, moe, product, quantize

__all__ = ["activate", "attention", "describe_product", "moe", "product", "quantize"]
