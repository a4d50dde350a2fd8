"""`dubio info`, and the summary of a fit."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from dubio import loading, storage  # noqa: F401  loading registers every tag
from dubio._base.checks import listed
from dubio.cli.display import say, show
from dubio.detectors.base import SavedDetector
from dubio.model.saving import SavedModel
from dubio.tabular.answering.facts import facts
from dubio.tabular.estimators.base import SavedEstimator

_SHOWN_COLUMNS = 40


def print_file(path: Path, as_json: bool) -> None:
    stored = storage.Stored.at(path)
    saved = stored.built()
    about: dict[str, Any] = {"format": stored.version, "bytes": path.stat().st_size} | _contents(
        saved, path
    )
    found = facts(saved.fitted) if isinstance(saved, SavedEstimator) else {}
    if as_json:
        # JSON has no NaN or infinity, so they become null.
        plain = json.loads(json.dumps(about | found), parse_constant=lambda _: None)
        print(json.dumps(plain, indent=2))
        return
    for name, value in about.items():
        if value is not None:
            say(f"{name.capitalize()}: {f'{value:,}' if name == 'bytes' else value}")
    if found:
        print_facts(found)
        say(f"It holds {'its' if found['holds_rows'] else 'no'} training rows.")


def _contents(saved: object, path: Path) -> dict[str, object]:
    if isinstance(saved, SavedEstimator):
        return {"kind": saved.kind.__name__, "method": saved.options.get("method")}
    if isinstance(saved, SavedDetector):
        return {"kind": saved.kind.__name__, "threshold": saved.threshold}
    if not isinstance(saved, SavedModel):
        raise ValueError(f"{path} does not hold a dubio model")
    return {
        "kind": "Model",
        "likelihood": getattr(saved.likelihood, "__name__", saved.likelihood),
        "weights": sum(values.numel() for values in saved.state.tensors.values()),
        "calibrated": saved.conformal is not None,
    }


def print_facts(found: dict[str, Any]) -> None:
    for name, phrase in found.get("inferred", {}).items():
        say(f"Task: regression of {name} ({phrase})")
    if found["task"] == "several labels":
        say(f"Task: the labels {listed(found['targets'])}, of which a row may have several")
    elif found["task"] == "classification":
        classes = found["classes"]
        say(f"Task: classification of {found['targets'][0]} into {listed(classes)}")
        if all(str(label).lstrip("-").isdigit() for label in classes) and len(classes) > 2:
            say("      If these are amounts and not codes, pass --task regression.")
    rows = found["rows"]
    remarks = {"left out": "left out for having no target or weight", "updated": "given to update"}
    others = "".join(f", {rows[name]:,} {why}" for name, why in remarks.items() if rows.get(name))
    say(f"Rows: {rows['used']:,} used{others}")
    if found.get("time"):
        say(f"Time: {found['time']}. Later rows are forecasts.")
    if found.get("wraps"):
        say(f"It wraps your own {found['wraps']}, which the file does not hold.")
    say()
    by_kind = defaultdict(list)
    for name, kind in found["columns"].items():
        by_kind[kind].append(name)
    show(["read as", "columns"], [(kind, _some(names)) for kind, names in by_kind.items()])
    say()
    if "held_out" in found:
        _print_scores(found)
        print_fidelity(found["fidelity"])
    for note in found.get("notes", []):
        say(f"Note: {note}")


def _print_scores(found: dict[str, Any]) -> None:
    tables = {"in backtests of forecasts": found["backtest"]}
    if found["held_out"] != found["backtest"]:
        tables = {f"on {found['rows']['held out']:,} held-out rows": found["held_out"]} | tables
    for title, scores in tables.items():
        if scores:
            rows = [(name, own["model"], own["baseline"]) for name, own in scores.items()]
            show(
                [title, "the original" if found["fidelity"] else "model", "constant baseline"], rows
            )
            say()
    if len(found["members"]) > 1 or found["fidelity"]:
        show(
            ["member", "weight", "held-out score"], [list(own.values()) for own in found["members"]]
        )
        say()


def print_fidelity(fidelity: dict[str, float]) -> None:
    if fidelity:
        show(["compact model beside the original", "on rows not taught"], fidelity.items())
        say()


def _some(names: list[str]) -> str:
    shown, n_more = ", ".join(names[:_SHOWN_COLUMNS]), len(names) - _SHOWN_COLUMNS
    return f"{shown} and {n_more} more" if n_more > 0 else shown
