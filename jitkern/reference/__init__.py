"""Each operation in plain torch: the definition that kernels are tested against, and the CPU path."""
