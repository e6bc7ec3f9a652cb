"""Matrix products: dense, FP8 block-scaled and grouped."""
