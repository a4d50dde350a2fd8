"""Tables on the terminal. Names from a user's file are shown as text, never read as markup."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from dubio._base.checks import readable


def say(line: str = "") -> None:
    Console(soft_wrap=True).print(_text(line))


def show(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*header, box=None, header_style="bold", padding=(0, 0, 0, 2))
    for row in rows:
        table.add_row(*map(_text, row))
    Console().print(table)


def _text(value: object) -> Text:
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in readable(value)))
