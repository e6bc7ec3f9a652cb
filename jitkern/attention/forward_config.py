"""The forward kernel's configs: which are legal for a problem, and which to take."""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

import torch

from jitkern.attention.problem import Problem, Variant
from jitkern.attention.rows import PANEL_COLUMNS
from jitkern.runtime.device import Target
from jitkern.runtime.integers import round_up
from jitkern.runtime.kernel import MAX_SHARED_BYTES

# The ring of work and the barriers.
_CONTROL_BYTES = 1280

# Registers of a producer and of a consumer thread, by the number of consumer warpgroups.
REGISTERS = {1: (255, 255), 2: (40, 232), 3: (32, 160), 4: (32, 112)}


@dataclass(frozen=True)
class Config:
    warpgroups: int
    block_n: int
    pack: int
    stages: int = 2
    q_stages: int = 1
    q_in_registers: bool = False
    staged: bool = False
    turns: bool = True
    cluster: int = 1
    overlap: bool = True

    @property
    def tokens(self) -> int:
        return 64 // self.pack * self.warpgroups * self.cluster

    def shared_bytes(self, variant: Variant) -> int:
        qk, v = (round_up(dim, PANEL_COLUMNS) * variant.dtype.itemsize for dim in (variant.dim, variant.v_dim))
        queries = 64 * self.warpgroups * self.q_stages * (max(qk, v) if self.staged else qk)
        return queries + self.stages * self.block_n * (qk + v) + _CONTROL_BYTES


@lru_cache(maxsize=256)
def legal_configs(variant: Variant, group: int) -> list[Config]:
    """The one enumerator, behind the choice, JITKERN_KERNEL and the tests. Better configs come first."""
    packs = [pack for pack in (64, 32, 16, 8, 4, 2, 1) if group % pack == 0]
    narrow = variant.dtype != torch.float32
    configs = []
    for warpgroups, block_n in product((2, 3, 1), (128, 112, 96, 80, 64, 32)):
        live = variant.v_dim // 2 + block_n // 2 + block_n // 8 * variant.dtype.itemsize
        spare = REGISTERS[warpgroups][1] - 32 - live
        q_in_registers = narrow and variant.dim // 4 <= spare
        shapes = [
            Config(warpgroups, block_n, 1, 2, q_stages, q_in_registers, q_stages > 1, warpgroups > 1)
            for q_stages in ((3, 2, 1) if narrow else (1,))
        ]
        fitting = [config for config in shapes if spare >= 0 and config.shared_bytes(variant) <= MAX_SHARED_BYTES]
        configs += [replace(config, pack=pack) for config in fitting[:1] for pack in packs]
    return configs


def choose(problem: Problem, target: Target) -> Config:
    return target.selection.narrow(legal_configs(problem.variant, problem.group))[0]
