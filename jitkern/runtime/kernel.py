"""A kernel as a value: a template, its constants and how it is launched. From it follows the source."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cache, cached_property

import torch

from jitkern.runtime.integers import INT32_MAX, check_limit
from jitkern.runtime.parameters import Parameters
from jitkern.runtime.settings import shipped_folder
from jitkern.runtime.wgmma import CUDA_TYPES, Wgmma

MAX_SHARED_BYTES = 232448

Constant = bool | int | Enum | torch.dtype


@dataclass(frozen=True, eq=False)
class Kernel:
    """Compared by identity, so build each once, behind a cache."""

    name: str
    template: str
    constants: Mapping[str, Constant]
    parameters: Parameters
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    resident_blocks: int = 1
    wgmmas: tuple[Wgmma, ...] = ()

    @cached_property
    def prelude(self) -> str:
        """The declarations that the template reads."""
        constants = {
            **self.constants,
            "THREADS": self.threads,
            "SHARED_BYTES": self.shared_bytes,
            "CLUSTER": self.cluster,
            "RESIDENT_BLOCKS": self.resident_blocks,
            "PARAMS_BYTES": self.parameters.size,
        }
        enums = dict.fromkeys(type(value) for value in constants.values() if isinstance(value, Enum))
        return "".join(
            [
                f"#define KERNEL_NAME {self.name}\n",
                f"#define CLUSTER_ATTRIBUTE {'__cluster_dims__(CLUSTER, 1, 1)' if self.cluster > 1 else ''}\n",
                *(f"enum class {enum.__name__} {{ {', '.join(enum.__members__)} }};\n" for enum in enums),
                *(_declare(name, value) for name, value in constants.items()),
            ]
        )

    @cached_property
    def source(self) -> str:
        wrappers = "".join(wgmma.source() for wgmma in self.wgmmas)
        return f'#include "ptx.cuh"\n{wrappers}{self.prelude}#include "{self.template}"\n'

    @property
    def headers(self) -> Mapping[str, str]:
        """The text of every file that the source includes, by its name under templates/."""
        return _with_includes("ptx.cuh") | _with_includes(self.template)


def _declare(name: str, value: Constant) -> str:
    if isinstance(value, torch.dtype):
        return f"using {name} = {CUDA_TYPES[value]};\n"
    if isinstance(value, Enum):
        return f"constexpr auto {name} = {type(value).__name__}::{value.name};\n"
    if isinstance(value, bool):
        return f"constexpr bool {name} = {str(value).lower()};\n"
    return f"constexpr int {name} = {check_limit(name, value, INT32_MAX):d};\n"  # NVRTC would wrap it with a warning


@cache
def _with_includes(name: str) -> dict[str, str]:
    files = {name: (shipped_folder("templates") / name).read_text(encoding="utf-8")}
    for included in re.findall(r'^#include "(.+)"', files[name], re.MULTILINE):
        files |= _with_includes(included)
    return files
