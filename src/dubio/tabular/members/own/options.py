"""From `estimator=` to a description of how to ask it."""

from collections.abc import Collection
from dataclasses import replace

import pandas as pd
from sklearn.utils import get_tags

from dubio.files.table import Table, TableLike
from dubio.tabular.members.own.given import Estimator, GivenModel, is_frozen, unfrozen
from dubio.tabular.targets.classes import ClassTarget
from dubio.tabular.targets.numbers import NumericTargets


def check_estimator(estimator: Estimator, method: str, *, classifies: bool) -> None:
    if method != "ensemble":
        raise ValueError("estimator= takes the place of a method; pass only one of them")
    if isinstance(estimator, type) or not hasattr(estimator, "predict"):
        raise TypeError(f"estimator must be a model with fit and predict; got {estimator!r}")
    kind = get_tags(estimator).estimator_type if hasattr(estimator, "__sklearn_tags__") else None
    if kind == ("regressor" if classifies else "classifier"):
        raise TypeError(f"a {type(unfrozen(estimator)).__name__} needs dubio.{kind.title()}")


def described(
    estimator: Estimator,
    X: TableLike,
    table: Table,
    targets: ClassTarget | NumericTargets,
    unused: Collection[str],
) -> GivenModel:
    """`table` is `X`, and its `unused` columns are no inputs."""
    own, frozen = unfrozen(estimator), is_frozen(estimator)
    columns = None
    if table.named and not isinstance(X, pd.Series):
        columns = [name for name in table.frame.columns if name not in unused]
        # A trained model may read only some of them, in its own order.
        trained_on = list(getattr(own, "feature_names_in_", ())) if frozen else []
        columns = trained_on if trained_on and set(trained_on) <= set(table.frame) else columns
    labels = targets.labels if isinstance(targets, ClassTarget) else None
    model = GivenModel(type(own).__name__, frozen, columns, targets.target_map, labels)
    categories = [name for name in columns or [] if table.frame[name].dtype == "category"]
    dates = [name for name in columns or [] if table.frame[name].dtype.kind == "M"]
    return replace(
        model, categories=categories, dates=[] if frozen or _may_read_dates(own) else dates
    )


def _may_read_dates(estimator: Estimator) -> bool:
    """The usual libraries' bare models refuse them. A pipeline or a class of the user's may not."""
    library = type(estimator).__module__.partition(".")[0]
    if library not in ("sklearn", "lightgbm", "xgboost", "catboost"):
        return True
    return any("__" in name for name in estimator.get_params())
