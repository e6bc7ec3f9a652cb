"""Attention over batched, padded and packed sequences."""
