"""The JITKERN_* environment variables. A change takes effect at the next call."""

import logging
import os
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from jitkern.errors import JitkernError

logger = logging.getLogger("jitkern")

# os.environ.get raises and catches a KeyError for each unset name, which would cost a third of a warm call.
_raw = os.environb._data.get  # type: ignore[attr-defined]

_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")


@dataclass(frozen=True)
class Settings:
    kernel: str
    sms: int | None
    check: bool
    cache_dirs: tuple[Path, ...]
    on_miss: str


def warm_key() -> tuple[bytes | None, ...]:
    """The variables that change what a call launches, for the key of a memo."""
    return _raw(b"JITKERN_KERNEL"), _raw(b"JITKERN_SMS"), _raw(b"JITKERN_CHECK")


def settings() -> Settings:
    return _parse(
        *warm_key(), _raw(b"JITKERN_CACHE_DIR"), _raw(b"JITKERN_ON_MISS"), _raw(b"JITKERN_LOG"), _raw(b"XDG_CACHE_HOME")
    )


def shipped_folder(name: str) -> Path:
    """`templates` or `cache`: inside the package when installed, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


@lru_cache(maxsize=1)
def _parse(*values: bytes | None) -> Settings:
    kernel, sms, check, cache_dirs, on_miss, log, user_cache = (os.fsdecode(value or b"").strip() for value in values)
    if sms and not (sms.isdecimal() and len(sms) < 10 and int(sms) > 0):
        raise JitkernError(f"JITKERN_SMS must be a positive integer, got {sms!r}")
    if log:
        logger.setLevel(_one_of("JITKERN_LOG", log, _LOG_LEVELS).upper())
        if not logger.hasHandlers():
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("jitkern: %(message)s"))
            logger.addHandler(handler)
    folders = [folder for folder in cache_dirs.split(":") if folder] or [f"{user_cache or '~/.cache'}/jitkern"]
    return Settings(
        kernel=kernel,
        sms=int(sms) if sms else None,
        check=_one_of("JITKERN_CHECK", check or "0", ("0", "1")) == "1",
        cache_dirs=tuple(Path(os.path.expanduser(folder)).absolute() for folder in folders),
        on_miss=_one_of("JITKERN_ON_MISS", on_miss or "compile", ("compile", "warn", "error")),
    )


def _one_of(variable: str, value: str, valid: tuple[str, ...]) -> str:
    if value.lower() not in valid:
        raise JitkernError(f"{variable} must be one of {', '.join(valid)}, got {value!r}")
    return value.lower()
