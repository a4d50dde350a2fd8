"""`dubio fit`: its options for the noise, and its summary."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from dubio._base.checks import listed
from dubio.cli.display import say, show
from dubio.cli.study import Study


def noise_options(study: Study, likelihood: str, bounds: str) -> dict[str, Any]:
    if study.classifies:
        if (likelihood, bounds) != ("auto", "auto"):
            raise ValueError("--likelihood and --bounds are for numbers: add --task regression")
        return {}
    if bounds in ("auto", "none"):
        return {"likelihood": likelihood, "bounds": "auto" if bounds == "auto" else None}
    try:
        lower, upper = (float(end) if end else None for end in bounds.split(":"))
    except ValueError:
        raise ValueError(
            f"--bounds takes auto, none or LOW:HIGH, such as 0:; got {bounds!r}"
        ) from None
    return {"likelihood": likelihood, "bounds": (lower, upper)}


def print_summary(model: Any, study: Study, output: Path) -> None:
    if study.classifies:
        classes = model.classes_.tolist()
        say(f"Task: classification of {study.targets.columns[0]} into {listed(classes)}")
        if all(str(label).lstrip("-").isdigit() for label in classes) and len(classes) > 2:
            say("      If these are amounts and not codes, pass --task regression.")
    else:
        for name, phrase in model.targets_.items():
            say(f"Task: regression of {name} ({phrase})")
    rows = model.rows_
    left_out = f", {rows['left out']:,} left out for having no target or weight" * bool(
        rows["left out"]
    )
    say(f"Rows: {rows['used']:,} used{left_out}")
    say()
    by_kind = defaultdict(list)
    for name, kind in model.columns_.items():
        by_kind[kind].append(name)
    show(["read as", "columns"], [(kind, _some(names)) for kind, names in by_kind.items()])
    say()
    if hasattr(model, "held_out_"):
        header = [f"on {rows['held out']:,} held-out rows", "model", "constant baseline"]
        show(header, [(name, *pair) for name, pair in model.held_out_.items()])
        say()
        for note in model.notes_:
            say(f"Note: {note}")
    say(f"Saved to {output}")


def _some(names: list[str], limit: int = 40) -> str:
    return ", ".join(names[:limit]) + f" and {len(names) - limit} more" * (len(names) > limit)
