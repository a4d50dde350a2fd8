"""Tracing an estimator's own prediction code, and writing the graph."""

import json
import logging
import warnings
from collections.abc import Iterator
from dataclasses import fields, is_dataclass

import pandas as pd
import torch
from torch import Tensor, nn

from dubio._base.checks import check_level, listed
from dubio._base.output import PathLike, replacing
from dubio.export.graph_forms import GraphForms
from dubio.predictive import ClassPredictive, RegressionPredictive
from dubio.tabular.compact.student import FittedStudent
from dubio.tabular.estimators import AnyEstimator
from dubio.tabular.estimators.classifier import Classifier
from dubio.tabular.estimators.regressor import Regressor
from dubio.tabular.features.columns import Category, Date, Ignored, Number, Text
from dubio.tabular.fitting.inputs import Inputs
from dubio.tabular.fitting.labels import FittedLabels
from dubio.tabular.networks.network import FrozenNetwork
from dubio.tabular.processes import GaussianProcesses

_OPSET = 21
_NUMBER_OUTPUTS = ["mean", "aleatoric_std", "epistemic_std", "interval"]
_CLASS_OUTPUTS = ["probs", "aleatoric", "epistemic", "set"]


def export_onnx(
    model: AnyEstimator, path: PathLike, *, level: float = 0.9, per_class: bool | None = None
) -> None:
    """Write a graph from table values to predictions, with intervals or sets at `level`.

    `per_class` is as in `predict_set`.
    """
    try:
        from dubio.export.rewriting import finish
    except ImportError:
        raise ImportError("export needs ONNX: install dubio with its 'onnx' extra") from None
    if not isinstance(model, Classifier | Regressor) or not hasattr(model, "fitted_"):
        raise ValueError(
            f"this {type(model).__name__} cannot be exported; only a fitted ensemble can"
        )
    if model.method != "ensemble" and not isinstance(model.fitted_, FittedStudent):
        raise ValueError(f"method={model.method!r} cannot be exported as it is; compact it first")
    if model.fitted_.given is not None:
        raise ValueError(
            "a model fitted with estimator= cannot be exported as it is; compact it first"
        )
    if isinstance(model.fitted_, FittedLabels):
        raise ValueError("a model of several labels cannot be exported; fit one for each label")
    if model.fitted_.sparse_columns is not None:
        raise ValueError("a model fitted on a wide sparse matrix cannot be exported")
    if any(isinstance(part, GaussianProcesses) for part in _parts(model.fitted_)):
        raise ValueError("its pool has a GP, which cannot be exported; compact it first")
    if (by := model.fitted_.calibrated_by) is not None:
        raise ValueError(f"a graph cannot calibrate by {by!r}; calibrate again without by=")
    model.warn_if_it_holds_rows()
    columns = model.fitted_.encoder.columns
    if texts := [column.name for column in columns if isinstance(column, Text)]:
        raise ValueError(f"free text cannot be exported; refit without {listed(texts)}")
    proto = _traced(_Graph(model, check_level(level), per_class), len(columns)).model_proto
    facts = {"columns": list(model.columns_), "targets": model.target_names_, "level": level}
    if isinstance(model, Classifier):
        facts["classes"] = model.classes_.tolist()
    outputs = _CLASS_OUTPUTS if isinstance(model, Classifier) else _NUMBER_OUTPUTS
    finish(proto, columns, outputs, {name: json.dumps(value) for name, value in facts.items()})
    with replacing(path) as draft:
        draft.write_bytes(proto.SerializeToString())


def _parts(record: object) -> Iterator[object]:
    """It, and every record inside it."""
    yield record
    inner = (
        [getattr(record, f.name) for f in fields(record)]
        if is_dataclass(record) and not isinstance(record, type)
        else []
    )
    for part in record if isinstance(record, list) else inner:
        yield from _parts(part)


def _traced(graph: nn.Module, n_columns: int) -> torch.onnx.ONNXProgram:
    from dubio.export.rewriting import simplify

    example = torch.zeros(3, n_columns, dtype=torch.float64)
    shapes = ({0: torch.export.Dim("rows")},)
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            graph.eval()(example)  # Fills the caches, whose values the trace takes as constants.
            program = torch.onnx.export(
                graph,
                (example,),
                input_names=["input"],
                dynamic_shapes=shapes,
                opset_version=_OPSET,
                optimize=False,
                verbose=False,
            )
            assert program is not None
            simplify(program)
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
    return program


class _Graph(nn.Module):
    """From one value for each column: a number, seconds since 1970, or a category's code."""

    def __init__(self, model: Classifier | Regressor, level: float, per_class: bool | None) -> None:
        super().__init__()
        self.fitted, self.level, self.per_class = model.fitted_, level, per_class
        sources = (
            {}
            if self.fitted.timeline is None
            else {s.name: s for s in self.fitted.timeline.sources}
        )
        self.level_stamps = {
            column.name: sources[column.name].parse(pd.Series(column.levels, dtype=object)).tolist()
            for column in self.fitted.encoder.columns
            if isinstance(column, Category) and column.name in sources
        }
        frozen = [part for part in _parts(self.fitted) if isinstance(part, FrozenNetwork)]
        self.networks = nn.ModuleList(own for part in frozen for own in (part.module, part.single))

    def forward(self, table: Tensor) -> tuple[Tensor, ...]:
        conformal = self.fitted.calibration
        with GraphForms():
            predictive = self.fitted.predict(Inputs(self._cells(table), stamps=self._stamps(table)))
            if isinstance(predictive, ClassPredictive):
                sets = conformal.label_set(predictive, self.level, self.per_class)
                return predictive.probs, predictive.aleatoric, predictive.epistemic, sets
            assert isinstance(predictive, RegressionPredictive)
            interval = conformal.interval(predictive, self.level)
            return predictive.mean, predictive.aleatoric_std, predictive.epistemic_std, interval

    def _stamps(self, table: Tensor) -> Tensor | None:
        """A category's levels are read here, once. A graph is not given an ignored column."""
        if self.fitted.timeline is None:
            return None
        columns = self.fitted.encoder.columns
        names = [column.name for column in columns]
        stamps = []
        for source in self.fitted.timeline.sources:
            if source.reading == "index":
                stamps.append(torch.full_like(table[:, 0], torch.nan))
                continue
            place = names.index(source.name)
            column, values = columns[place], table[:, place]
            if isinstance(column, Category):
                known = table.new_tensor([*self.level_stamps[source.name], torch.nan])
                values = known[values.where(values < len(known) - 1, len(known) - 1).long()]
            stamps.append(
                torch.full_like(values, torch.nan) if isinstance(column, Ignored) else values
            )
        return torch.stack(stamps, 1)

    def _cells(self, table: Tensor) -> Tensor:
        """Runs of plain columns go through whole, or a wide table would make a huge graph."""
        parts = []
        start = 0
        for position, column in enumerate(self.fitted.encoder.columns):
            sentinels = column.style.missing if isinstance(column, Number) else []
            if not (sentinels or isinstance(column, Date | Ignored)):
                continue
            parts.append(table[:, start:position])
            start = position + 1
            values = table[:, position:start]
            for sentinel in sentinels:
                values = values.where(values != values.new_tensor(sentinel), torch.nan)
            if not isinstance(column, Ignored):
                parts.append(column.features(values) if isinstance(column, Date) else values)
        return torch.cat([part for part in [*parts, table[:, start:]] if part.shape[1]], 1)
