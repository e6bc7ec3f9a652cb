"""A way to tile a product."""

from dataclasses import dataclass

from jitkern.runtime.device import H100_SMS
from jitkern.runtime.integers import ceil_div

# By their size, the clusters that fit any H100 at once. One cannot span two of its unequal groups of SMs.
_RESIDENT_CLUSTERS = {1: 132, 2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 8: 15}


@dataclass(frozen=True, slots=True)
class Config:
    """Sizes are wgmma's. In the `skinny` family the operands swap, so block_m runs along N and block_n along M."""

    family: str
    block_m: int
    block_n: int
    consumers: int
    schedule: str = "plain"  # deferred and pingpong hide the epilogue, overlapped the FP8 promotion
    cluster_m: int = 1
    cluster_n: int = 1
    split: int = 1
    stages: int = 0
    dealt: bool = False  # blocks draw their tiles from a counter

    @property
    def swapped(self) -> bool:
        return self.family == "skinny"

    @property
    def team(self) -> int:
        """The warpgroups that share a tile."""
        return 1 if self.schedule == "pingpong" else self.consumers

    @property
    def slabs(self) -> int:
        """The 64-row wgmmas of one warpgroup."""
        return self.block_m // 64 // self.team

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n * self.split

    @property
    def by_turns(self) -> bool:
        """Past a pair, a cluster's blocks take turns at loading whole tiles, rather than each a share of one."""
        return self.cluster_m * self.cluster_n > 2

    def resident_clusters(self, sms: int) -> int:
        return max(1, sms * _RESIDENT_CLUSTERS[self.cluster] // H100_SMS)

    def patches(self, m: int, n: int) -> int:
        """How many times a cluster takes its tiles to cover one group."""
        rows, columns = (n, m) if self.swapped else (m, n)
        return ceil_div(rows, self.block_m * self.cluster_m) * ceil_div(columns, self.block_n * self.cluster_n)
