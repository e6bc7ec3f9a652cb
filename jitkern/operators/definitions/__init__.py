"""Each operation's result shapes and gradients. Importing this registers the operators."""

from jitkern.operators.definitions import attention, products, quantize, training  # noqa: F401
