import torch

# transformers builds models under torch.device("meta"), and torch lists the factories that this redirects only once.
# That must not happen while the `device` fixture has replaced torch.empty.
with torch.device("meta"):
    torch.empty(0)
