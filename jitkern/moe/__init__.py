"""A mixture of experts as one call: routing, two grouped products and the weighted sum."""
