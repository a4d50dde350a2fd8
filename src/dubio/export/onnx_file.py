"""The default estimators as ONNX graphs, traced from the code that Python runs."""

import json
import logging
import warnings
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from dubio import storage
from dubio._base.checks import check_level, listed
from dubio.tabular.estimators.calibrated import Fitted
from dubio.tabular.features.columns import Category, Date, Ignored, Number, Text
from dubio.tabular.methods.ensemble import Ensemble
from dubio.tabular.targets.outcomes import Classes

_OPSET = 21
_NUMBER_OUTPUTS = ["mean", "aleatoric_std", "epistemic_std", "interval"]
_CLASS_OUTPUTS = ["probs", "aleatoric", "epistemic", "set"]
# onnxruntime has these in float32 alone. Their inputs are of order one, so little is lost.
_SINGLE_ONLY = {"Asinh", "Cos", "Erf", "Sin", "Sinh", "Softplus"}


def export_onnx(model: Any, path: storage.PathLike, *, level: float = 0.9) -> None:
    """Write a graph from table values to predictions, with intervals or sets at `level`."""
    try:
        import onnx
        import onnxscript  # noqa: F401
    except ImportError:
        raise ImportError("export needs ONNX: install dubio with its 'onnx' extra") from None
    fitted = getattr(model, "fitted_", None)
    if not isinstance(fitted, Fitted) or model.method != "ensemble":
        what = (
            f"method={model.method!r}"
            if isinstance(fitted, Fitted)
            else f"this {type(model).__name__}"
        )
        raise ValueError(f"{what} cannot be exported; only a fitted method='ensemble' can")
    columns = fitted.encoder.columns
    if texts := [column.name for column in columns if isinstance(column, Text)]:
        raise ValueError(f"free text cannot be exported; refit without {listed(texts)}")
    graph = _Graph(fitted, check_level(level))
    example = torch.zeros(3, len(columns), dtype=torch.float64)
    classifies = isinstance(fitted.outcomes, Classes)
    logger = logging.getLogger("torch.onnx")
    before = logger.level
    try:
        logger.setLevel(logging.ERROR)
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            graph(example)  # Fills the caches, whose values the trace takes as constants.
            program: Any = torch.onnx.export(
                graph.eval(),
                (example,),
                input_names=["input"],
                dynamic_shapes=({0: torch.export.Dim("rows")},),
                opset_version=_OPSET,
                verbose=False,
            )
    finally:
        logger.setLevel(before)
    proto = program.model_proto
    _finish(proto, columns, _CLASS_OUTPUTS if classifies else _NUMBER_OUTPUTS)
    facts = {
        "columns": [column.name for column in columns],
        "targets": fitted.outcomes.names,
        "level": level,
    }
    facts |= {"classes": fitted.outcomes.labels} if classifies else {}
    onnx.helper.set_model_props(proto, {name: json.dumps(value) for name, value in facts.items()})
    with storage.replacing(path) as draft:
        draft.write_bytes(proto.SerializeToString())


class _Graph(nn.Module):
    """From one value for each column: a number, seconds since 1970, or a category's code."""

    def __init__(self, fitted: Fitted[Any], level: float) -> None:
        super().__init__()
        assert isinstance(fitted.core, Ensemble)
        self.fitted, self.level = fitted, level
        self.networks = nn.ModuleList(network.module for network in fitted.core.networks)

    def forward(self, table: Tensor) -> tuple[Tensor, ...]:
        fitted, cells, start = self.fitted, list[Tensor](), 0
        # Runs of plain columns go through whole, or a wide table would make a huge graph.
        for position, column in enumerate(fitted.encoder.columns):
            sentinels = column.style.missing if isinstance(column, Number) else []
            if not (sentinels or isinstance(column, Date | Ignored)):
                continue
            values = table[:, position : position + (not isinstance(column, Ignored))]
            for sentinel in sentinels:
                values = values.where(values != values.new_tensor(sentinel), torch.nan)
            values = column.features(values) if isinstance(column, Date) else values
            cells, start = [*cells, table[:, start:position], values], position + 1
        cells = [part for part in [*cells, table[:, start:]] if part.shape[1]]
        belief: Any = fitted.predict(fitted.encoder.encode(torch.cat(cells, 1)))
        if isinstance(fitted.outcomes, Classes):
            return (
                belief.probs,
                belief.aleatoric,
                belief.epistemic,
                fitted.conformal.label_set(belief, self.level),
            )
        interval = fitted.conformal.interval(belief, self.level)
        return belief.mean, belief.aleatoric_std, belief.epistemic_std, interval


def _finish(proto: Any, columns: list[Any], outputs: list[str]) -> None:
    from onnx import TensorProto, helper

    graph = proto.graph
    # Inner names get a prefix, so that none can clash with an output's or a column's.
    public = {"": ""} | {old.name: new for old, new in zip(graph.output, outputs, strict=True)}
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [public.get(name, f"/{name}") for name in names]
    for item in [*graph.initializer, *graph.value_info, *graph.output]:
        item.name = public.get(item.name, f"/{item.name}")
    nodes = [helper.make_node("Identity", ["input"], ["/input"])]
    if not all(isinstance(column, Number | Ignored) for column in columns):
        nodes = _named_inputs(proto, columns)
    for node in proto.graph.node:
        del node.metadata_props[:]  # They hold paths on this machine.
        if node.op_type not in _SINGLE_ONLY:
            nodes.append(node)
            continue
        source, result = node.input[0], node.output[0]
        nodes += [
            helper.make_node("Cast", [source], [f"{result}/in"], to=TensorProto.FLOAT),
            helper.make_node(node.op_type, [f"{result}/in"], [f"{result}/out"]),
            helper.make_node("CastLike", [f"{result}/out", source], [result]),
        ]
    nodes = [type(node).FromString(node.SerializeToString()) for node in nodes]
    del proto.graph.node[:], proto.graph.metadata_props[:]
    proto.graph.node.extend(nodes)


def _named_inputs(proto: Any, columns: list[Any]) -> list[Any]:
    """One input for each used column, joined into the matrix that the trace takes."""
    from onnx import TensorProto, helper, numpy_helper

    graph, nodes, parts = proto.graph, [], []
    outputs = [output.name for output in graph.output]
    if clash := [c.name for c in columns if c.name in outputs and not isinstance(c, Ignored)]:
        raise ValueError(f"the column {clash[0]!r} has the name of an output; rename it and refit")
    del graph.input[:]
    graph.initializer.append(numpy_helper.from_array(np.array([1]), "//axis"))
    proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    for column in columns:
        if isinstance(column, Ignored):
            continue
        name = column.name
        kind = TensorProto.STRING if isinstance(column, Category) else TensorProto.DOUBLE
        graph.input.append(helper.make_tensor_value_info(name, kind, ["rows"]))
        if isinstance(column, Category):
            texts = sorted({*column.spellings, *column.levels, *column.rare})
            codes = column.codes(pd.Series(texts, dtype=object)).astype(float).tolist()
            table = {"keys_strings": texts, "values_floats": codes, "default_float": float("nan")}
            nodes.append(
                helper.make_node(
                    "LabelEncoder", [name], [f"//code/{name}"], domain="ai.onnx.ml", **table
                )
            )
            nodes.append(
                helper.make_node(
                    "Cast", [f"//code/{name}"], [f"//value/{name}"], to=TensorProto.DOUBLE
                )
            )
            name = f"//value/{name}"
        nodes.append(helper.make_node("Unsqueeze", [name, "//axis"], [f"//column/{column.name}"]))
        parts.append(f"//column/{column.name}")
    every = [parts[0] if isinstance(c, Ignored) else f"//column/{c.name}" for c in columns]
    return [*nodes, helper.make_node("Concat", every, ["/input"], axis=1)]
