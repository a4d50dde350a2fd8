"""`dubio fit`: its options for the noise, and its summary."""

from pathlib import Path

from dubio.cli.describing import print_facts
from dubio.cli.display import say
from dubio.cli.training_table import TrainingTable
from dubio.tabular.answering.facts import facts
from dubio.tabular.estimators import AnyEstimator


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
    print_facts(facts(model.fitted_))
    for warning in warnings:
        say(f"Note: {warning}")
    say(f"Saved to {output}")
