"""Choosing a config: enumerate, filter, and rank by a model of the time."""

from functools import lru_cache

from jitkern.gemm.config import STEP_BYTES, Config, legal_configs
from jitkern.gemm.problem import Load, Traits
from jitkern.runtime.device import Target
from jitkern.runtime.integers import ceil_div, round_up
from jitkern.runtime.settings import logger


def rounded(size: int) -> int:
    """Run-time sizes are ranked in buckets, so that a new token count rarely needs a new ranking."""
    return round_up(max(size, 1), 16 if size <= 256 else 64 if size <= 1024 else max(128, 1 << size.bit_length() - 6))


@lru_cache(maxsize=16384)
def choose(traits: Traits, load: Load, target: Target) -> Config:
    configs = target.selection.narrow(legal_configs(traits, load, target.sms))
    best = min(configs, key=lambda config: microseconds(traits, load, config, target.sms))
    logger.info("%s at %s: %s", target.selection.operation, load, best)
    return best


def microseconds(traits: Traits, load: Load, config: Config, sms: int) -> float:
    size = traits.a.dtype.itemsize
    patches = config.patches(load.m, load.n) * load.groups
    waves = ceil_div(patches, sms // config.cluster)
    steps = ceil_div(ceil_div(load.k * size, STEP_BYTES), config.split)
    m, n = config.block_m, config.block_n
    tensor = m // 64 * 4 * max(n / 2, 16 + n / 4) * (1.15 if traits.scaled else 1)
    if config.consumers == 1 or config.schedule == "pingpong":
        tensor = tensor * 1.6 + 100 if traits.scaled else max(tensor, 100)
    traffic = (m / config.cluster_n + n / config.cluster_m) * STEP_BYTES
    tensor = max(tensor, m // 64 * (64 + n) + m + n)
    step = (tensor**4 + (traffic / 64) ** 4) ** 0.25
    epilogue = m * n * traits.out_dtype.itemsize / 40 * (3 if config.split > 1 else 1)
    clocks = waves * steps * step + epilogue * (waves if config.schedule == "plain" else 1 + 0.1 * waves)
    memory = load.groups * ((load.m + load.n) * load.k * size + load.m * load.n * traits.out_dtype.itemsize) / 3e6
    return float(
        ((clocks / 1650) ** 4 + memory**4) ** 0.25 + 1.5 + 0.3 * (config.split > 1) + 0.1 * (config.cluster > 1)
    )
