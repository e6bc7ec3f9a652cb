"""Compiles the simulator and the kernels with g++, into a cache that processes and checkouts share."""

import ctypes
import hashlib
import json
import os
import platform
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from jitkern.runtime.settings import shipped_folder
from jitkern.runtime.wgmma import CUDA_TYPES

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jitkern-emulator"

_HERE = Path(__file__).parent
_COMMON = ["-std=c++20", "-march=native", "-shared", "-fPIC", "-pipe", "-w", "-fno-strict-aliasing", "-I."]
# A fortified longjmp refuses to change stacks.
_SIMULATOR = ["-O3", "-U_FORTIFY_SOURCE", "-fno-semantic-interposition", "-fno-math-errno"]
# Unoptimised, since compiling takes longer than running. Registers start as garbage, and undefined arithmetic traps.
_KERNEL = [
    *("-O0", "-gdwarf-4", "-g1", "-nostdlib", "-fno-exceptions", "-ftrivial-auto-var-init=pattern"),
    *("-fsanitize=bounds,signed-integer-overflow,shift-exponent", "-fsanitize-undefined-trap-on-error"),
]


@cache
def simulator():
    sources = sorted(path.name for path in _HERE.glob("*.cpp"))
    files = {name: (_HERE / name).read_text() for name in [*sources, "machine.h", "ptx.cuh"]}
    files["types.cuh"] = (shipped_folder("templates") / "types.cuh").read_text()
    path = _build("simulator", "".join(f'#include "{name}"\n' for name in sources), files, _SIMULATOR)
    library = ctypes.PyDLL(path, ctypes.RTLD_GLOBAL)  # keeps the GIL, since the simulator has one state
    library.run_launch.restype = ctypes.c_char_p
    return library


def build_kernel(kernel, headers):
    shapes = [f"<{wgmma.n}, {CUDA_TYPES[wgmma.a]}, {CUDA_TYPES[wgmma.b]}>" for wgmma in kernel.wgmmas]
    wgmmas = "".join(f"template <> struct Wgmma{shape} : AnyWgmma{shape} {{}};\n" for shape in shapes)
    source = f'#include "ptx.cuh"\n{wgmmas}{kernel.prelude}#include "{kernel.template}"\n'
    return _build(kernel.name, source, {**headers, "ptx.cuh": (_HERE / "ptx.cuh").read_text()}, _KERNEL)


def with_source_lines(message, library):
    """Replace the code offsets in a failure by the template lines that they belong to."""

    def lines(match):
        found = subprocess.check_output(["addr2line", "-se", library, *match[0].split(" @")[1:]], text=True)
        places = [place for place in re.findall(r"\S+:\d+", found) if not place.startswith("ptx.cuh")]
        return f" [{', from '.join(places[:-1])}]"  # the last is the KERNEL line

    return re.sub(r"( @0x[0-9a-f]+)+", lines, message)


def _build(name, source, files, flags):
    identity = [source, sorted(files.items()), _COMMON, flags, platform.node()]  # the host, because of -march=native
    path = CACHE / f"{name}-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            for file_name, text in {**files, "main.cpp": source}.items():
                Path(folder, file_name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, file_name).write_text(text)
            command = ["g++", *_COMMON, *flags, "main.cpp", "-o", "built.so"]
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if result.returncode:
                raise RuntimeError(f"g++ could not compile {name}:\n{result.stderr}")
            Path(folder, "built.so").replace(path)
    return str(path)
