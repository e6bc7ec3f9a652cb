"""The text files that users keep: records and tuned choices. Any number of processes may add to one at once."""

from collections.abc import Iterable
from pathlib import Path

from jitkern.errors import JitkernError

VERSION = 1

_MOST_BYTES = 16 << 20


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Each line that says something, with its number, in lower case and with single spaces."""
    with path.open(encoding="utf-8") as file:  # not utf-8-sig, whose import would slow a process's first call
        try:
            text = file.read(_MOST_BYTES + 1)
        except UnicodeDecodeError:
            raise JitkernError(f"{path} is not UTF-8 text") from None
    if len(text) > _MOST_BYTES:
        raise JitkernError(f"{path} is larger than {_MOST_BYTES >> 20} MiB")
    lines = []
    for number, line in enumerate(text.removeprefix("\ufeff").lower().split("\n"), 1):
        words = line.partition("#")[0].split()
        if words[:1] == ["version"]:
            if words[1:] != [str(VERSION)]:
                raise JitkernError(f"{path}:{number}: this jitkern reads version {VERSION}, got {line.strip()[:40]!r}")
        elif words:
            lines.append((number, " ".join(words)))
    return lines


def append_lines(path: Path, lines: Iterable[str]) -> None:
    """In one write, so that the lines of different processes do not mix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab+", buffering=0) as file:
        if file.tell():
            file.seek(-1, 2)
            start = "" if file.read(1) == b"\n" else "\n"
        else:
            start = f"version {VERSION}\n"
        file.write((start + "".join(f"{line}\n" for line in lines)).encode())
