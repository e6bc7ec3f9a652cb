"""Cubins on disk: one checksummed file per key, renamed into place. Nothing rests on a lock."""

import contextlib
import hashlib
import json
import time
import uuid
from functools import cache
from pathlib import Path

from jitkern.errors import CacheMissError
from jitkern.runtime import compiler
from jitkern.runtime.kernel import Kernel
from jitkern.runtime.settings import logger, settings, shipped_folder

_DIGEST_BYTES = hashlib.sha256().digest_size

# Cubins that could not be written, so that compiling ahead still serves this process.
_unsaved: dict[Path, bytes] = {}


def folders() -> tuple[Path, ...]:
    """All are read, and the first is written."""
    return (*settings().cache_dirs, shipped_folder("cache"))


def entry_name(kernel: Kernel) -> str:
    # Only NVRTC's major, so that a cache warmed beside one torch build serves another.
    identity = [kernel.source, sorted(kernel.headers.items()), compiler.OPTIONS, compiler.version()[0]]
    return f"{kernel.name}-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]}.cubin"


def read_entry(path: Path) -> bytes | None:
    """The cubin in a file, or None if the file is absent, unreadable or damaged."""
    try:
        content = path.read_bytes()
    except OSError as error:
        logger.debug("miss: %s: %s", path, error.strerror)
        return None
    cubin, digest = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
    if digest != _checksum(path.name, cubin):
        logger.info("miss: %s is damaged", path)
        return None
    return cubin


def lookup(kernel: Kernel) -> bytes | None:
    name = entry_name(kernel)
    return next(filter(None, (_unsaved.get(folder / name) or read_entry(folder / name) for folder in folders())), None)


def build(kernel: Kernel) -> bytes:
    """Compile a kernel and store it."""
    start = time.perf_counter()
    cubin, log = compiler.compile_source(kernel.name, kernel.source, kernel.headers)
    logger.info("compiled %s in %.2f s with NVRTC %d.%d", kernel.name, time.perf_counter() - start, *compiler.version())
    logger.debug("%s", log)
    _write_entry(folders()[0] / entry_name(kernel), cubin)
    return cubin


def cubin_for_launch(kernel: Kernel) -> bytes:
    """A kernel's cubin from the cache, or else whatever JITKERN_ON_MISS says."""
    if cubin := lookup(kernel):
        return cubin
    if (on_miss := settings().on_miss) != "compile":
        message = f"JITKERN_ON_MISS={on_miss}: {entry_name(kernel)} is not in {' or '.join(map(str, folders()))}"
        if on_miss == "error":
            raise CacheMissError(message)
        logger.warning("%s; compiling it", message)
    return build(kernel)


def _checksum(name: str, cubin: bytes) -> bytes:
    return hashlib.sha256(name.encode() + cubin).digest()  # with the name, so that a misplaced entry fails too


def _write_entry(path: Path, cubin: bytes) -> None:
    # Not tempfile, whose files only their owner can read: one user warms a cache and another serves from it.
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(cubin + _checksum(path.name, cubin))
        partial.replace(path)
    except OSError as error:
        _unsaved[path] = cubin
        _warn_once(path.parent, error.strerror)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@cache
def _warn_once(folder: Path, reason: str | None) -> None:
    logger.warning("cannot write to the kernel cache %s (%s), so the next process will compile again", folder, reason)
