"""What a fitted model holds, in plain values and in brief."""

from dataclasses import asdict
from typing import Any

from dubio._base.checks import listed, readable
from dubio.tabular.features.columns import Ignored
from dubio.tabular.fitting.fitted import Fitted
from dubio.tabular.targets.classes import ClassTarget
from dubio.tabular.targets.kinds import describe


def facts(fitted: Any) -> dict[str, Any]:
    """For any estimator's `fitted_`. Every value suits JSON."""
    targets = fitted.targets
    found: dict[str, Any] = {"task": _task(fitted), "targets": list(targets.names)}
    if isinstance(targets, ClassTarget):
        found["classes"] = list(targets.labels)
    else:
        phrases = describe(targets.target_map, targets.noise_shape)
        found["inferred"] = dict(zip(targets.names, phrases, strict=True))
    found["columns"] = {column.name: column.describe() for column in fitted.encoder.columns}
    found["rows"] = dict(fitted.rows)
    if not isinstance(fitted, Fitted):
        return found | {"holds_rows": True}
    forecast = fitted.forecast
    return found | {
        "rows": fitted.row_counts,
        "time": fitted.timeline.describe() if forecast and fitted.timeline else None,
        "members": [asdict(member) for member in fitted.members],
        "held_out": _beside_baseline(fitted.held_out),
        "backtest": _beside_baseline(forecast.model.held_out if forecast else {}),
        "fidelity": fidelity_of(fitted),
        "wraps": fitted.given.kind if fitted.given else None,
        "calibrated_by": fitted.calibrated_by,
        "holds_rows": fitted.holds_rows,
        "notes": list(fitted.notes),
    }


def fidelity_of(fitted: Any) -> dict[str, float]:
    """Where there are several students, that of the least faithful."""
    models = [*getattr(fitted, "labels", [fitted]), fitted.forecast and fitted.forecast.model]
    found = [own.fidelity for own in models if hasattr(own, "fidelity")]
    return dict(max(found, key=lambda own: next(iter(own.values())))) if found else {}


def in_brief(fitted: Any) -> str:
    n_used = sum(not isinstance(column, Ignored) for column in fitted.encoder.columns)
    brief = f"fitted on {fitted.rows['used']:,} rows and {n_used} column(s)"
    brief += f" for {listed(fitted.targets.names, 3)}"
    if not isinstance(fitted, Fitted):
        return brief
    name = "log loss" if isinstance(fitted.targets, ClassTarget) else "CRPS"
    own, baseline = (readable(float(score)) for score in fitted.held_out[name])
    members = [member.name for member in fitted.members if member.weight]
    brief += f", by {' and '.join(members) if len(members) < 3 else f'{len(members)} members'}"
    whose = "the original's " if fidelity_of(fitted) else ""
    brief += f"; {whose}held-out {name} {own} against a constant's {baseline}"
    return f"{brief}; see notes_" if fitted.notes else brief


def _task(fitted: Any) -> str:
    if not isinstance(fitted.targets, ClassTarget):
        return "regression"
    return "classification" if len(fitted.targets.names) == 1 else "several labels"


def _beside_baseline(scores: dict[str, tuple[float, float]]) -> dict[str, dict[str, float]]:
    return {
        name: {"model": float(own), "baseline": float(other)}
        for name, (own, other) in scores.items()
    }
