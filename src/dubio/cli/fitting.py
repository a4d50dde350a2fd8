"""`dubio fit`: its options for the noise, and its summary."""

from collections import defaultdict
from pathlib import Path

from dubio._base.checks import listed
from dubio.cli.display import say, show
from dubio.cli.training_table import TrainingTable
from dubio.tabular.estimators import AnyEstimator
from dubio.tabular.estimators.regressor import Regressor


def noise_options(table: TrainingTable, likelihood: str, bounds: str) -> dict[str, object]:
    if table.classifies:
        if (likelihood, bounds) != ("auto", "auto"):
            raise ValueError("--likelihood and --bounds are for numbers: add --task regression")
        return {}
    if bounds in ("auto", "none"):
        return {"likelihood": likelihood, "bounds": "auto" if bounds == "auto" else None}
    try:
        lower, upper = (float(end) if end else None for end in bounds.split(":"))
    except ValueError:
        raise ValueError(f"--bounds takes auto, none or LOW:HIGH; got {bounds!r}") from None
    return {"likelihood": likelihood, "bounds": (lower, upper)}


def print_summary(model: AnyEstimator, output: Path, warnings: list[str]) -> None:
    if isinstance(model, Regressor):
        for name, phrase in model.targets_.items():
            say(f"Task: regression of {name} ({phrase})")
    elif len(model.target_names_) > 1:
        say(f"Task: the labels {listed(model.target_names_)}, of which a row may have several")
    else:
        classes = model.classes_.tolist()
        say(f"Task: classification of {model.target_names_[0]} into {listed(classes)}")
        if all(str(label).lstrip("-").isdigit() for label in classes) and len(classes) > 2:
            say("      If these are amounts and not codes, pass --task regression.")
    rows = model.rows_
    left_out = f", {rows['left out']:,} left out for having no target or weight"
    say(f"Rows: {rows['used']:,} used{left_out if rows['left out'] else ''}")
    if time := getattr(model, "time_", None):
        say(f"Time: {time}. Later rows are forecasts.")
    say()
    by_kind = defaultdict(list)
    for name, kind in model.columns_.items():
        by_kind[kind].append(name)
    show(["read as", "columns"], [(kind, _some(names)) for kind, names in by_kind.items()])
    say()
    if hasattr(model, "held_out_"):
        header = [f"on {rows['held out']:,} held-out rows", "model", "constant baseline"]
        tables = {header[0]: model.held_out_, "in backtests of forecasts": model.backtest_}
        if model.held_out_ == model.backtest_:
            del tables[header[0]]
        for title, scores in tables.items():
            if scores:
                show([title, *header[1:]], [(name, *pair) for name, pair in scores.items()])
                say()
        if len(model.members_) > 1:
            show(["member", "weight", "held-out score"], model.members_.itertuples())
            say()
    for note in [*getattr(model, "notes_", []), *warnings]:
        say(f"Note: {note}")
    say(f"Saved to {output}")


def _some(names: list[str], limit: int = 40) -> str:
    shown = ", ".join(names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"
