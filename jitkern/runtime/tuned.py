"""Configs that `jitkern tune` measured to be faster than the cost model's: lines of `SHAPE sms=N -> FIELD=VALUE...`."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from jitkern.errors import JitkernError
from jitkern.runtime.lines import append_lines, read_lines
from jitkern.runtime.selection import Config, spell
from jitkern.runtime.settings import logger, shipped_folder

FILE_NAME = "tuned.txt"

# For each operation that can be tuned, the shape that stands for what its choice depends on. jitkern.shapes fills it.
SUBJECTS: dict[str, Callable[..., object]] = {}


class Choice(NamedTuple):
    config: str
    path: Path
    line: int

    def matching(self, configs: Sequence[Config]) -> Sequence[Config]:
        for item in self.config.split():
            field, _, value = item.partition("=")
            configs = [config for config in configs if spell(getattr(config, field, None)) == value]
        return configs


class Choices:
    """An earlier folder wins over a later one, and within a file a later line wins."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.by_subject: dict[str, Choice] = {}
        for path in (folder / FILE_NAME for folder in reversed(folders)):
            try:
                for number, line in read_lines(path):
                    subject, _, config = line.partition(" -> ")
                    if config:
                        self.by_subject[subject] = Choice(config, path, number)
                    else:
                        logger.warning("%s:%d is ignored: expected SHAPE -> FIELD=VALUE...", path, number)
            except (FileNotFoundError, NotADirectoryError):
                pass
            except (OSError, JitkernError) as error:
                logger.warning("tuned choices are ignored: %s", error)

    def find(self, operation: str, sms: int, *problem: Any) -> Choice | None:
        return self.by_subject.get(_subject(operation, sms, *problem)) if self.by_subject else None

    def narrow(self, configs: Sequence[Config], operation: str, sms: int, *problem: Any) -> Sequence[Config]:
        if (choice := self.find(operation, sms, *problem)) is None:
            return configs
        if not (matching := choice.matching(configs)):
            logger.info("%s:%d is ignored: no legal config has %s", choice.path, choice.line, choice.config)
        return matching or configs


@lru_cache(maxsize=16)
def choices_in(folders: tuple[Path, ...]) -> Choices:
    """With those that ship. Read once, so that a running server keeps to the kernels that were warmed for it."""
    return Choices((*folders, shipped_folder("cache")))


def store(folder: Path, config: Any, comment: str, operation: str, sms: int, *problem: Any) -> None:
    append_lines(folder / FILE_NAME, [f"{_subject(operation, sms, *problem)} -> {as_text(config)}  # {comment}"])
    choices_in.cache_clear()


def as_text(config: Any) -> str:
    return " ".join(f"{field.name}={spell(getattr(config, field.name))}" for field in fields(config))


def _subject(operation: str, sms: int, *problem: Any) -> str:
    return f"{SUBJECTS[operation](*problem)} sms={sms}"
