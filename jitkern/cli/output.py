"""Results on stdout, as a table or as JSON. Progress and complaints on stderr. No text is ever read as markup."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

_UNWRAPPED = 10_000  # columns, so that a pipe gets whole lines


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Sequence[Mapping[str, Any]], as_json: bool = False) -> None:
    if as_json:
        print_json(rows)
    elif rows:
        _print_grid([list(row.values()) for row in rows], [name.replace("_", " ") for name in rows[0]])


def print_facts(facts: Mapping[str, Any]) -> None:
    _print_grid([[name, value] for name, value in facts.items()], None)


def complain(message: str) -> None:
    print(f"jitkern: {_printable(' '.join(message.split()))}", file=sys.stderr)


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


@contextmanager
def progress(what: str) -> Iterator[Callable[[int, int], None]]:
    """Gives report(done, total). Only a terminal gets the bar."""
    console = Console(stderr=True)
    columns = TextColumn(what), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(what, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _print_grid(rows: list[list[Any]], header: list[str] | None) -> None:
    table = Table(box=None, pad_edge=False, show_header=header is not None)
    for name, sample in zip(header or [""] * len(rows[0]), rows[0], strict=True):
        numeric = header is not None and type(sample) in (int, float)
        table.add_column(Text(name), overflow="fold", justify="right" if numeric else "left")
    for row in rows:
        table.add_row(*(Text(_printable(_cell(value))) for value in row))
    console = Console(width=None if sys.stdout.isatty() else _UNWRAPPED)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return "" if value is None else f"{value:,}" if isinstance(value, int | float) else str(value)


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
