"""From a model, a record or a shape to every kernel that it can need."""
