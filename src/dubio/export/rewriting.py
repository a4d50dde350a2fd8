"""Edits to a traced graph: the user's names for inputs and outputs, and what onnxruntime needs."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.helper import make_node
from onnxscript import optimizer
from torch.onnx import ONNXProgram

from dubio.tabular.features.columns import Category, Column, Ignored, Number

# onnxruntime has these in float32 alone. Their inputs are of order one, so little is lost.
_SINGLE_ONLY = {"Asinh", "Cos", "Erf", "Sin", "Sinh", "Softplus"}


def simplify(program: ONNXProgram) -> None:
    """The exporter's own search for patterns takes as long as the rest, and runtimes repeat it."""
    optimizer.fold_constants(program.model)
    optimizer.remove_unused_nodes(program.model)


def finish(
    proto: ModelProto, columns: list[Column], outputs: list[str], metadata: dict[str, str]
) -> None:
    graph = proto.graph
    # Inner names get a prefix, so that none can clash with an output's or a column's.
    public = {"": ""} | {old.name: new for old, new in zip(graph.output, outputs, strict=True)}
    for node in graph.node:
        del node.metadata_props[:]  # They hold paths on this machine.
        for names in (node.input, node.output):
            names[:] = [public.get(name, f"/{name}") for name in names]
    for item in [*graph.initializer, *graph.value_info, *graph.output]:
        item.name = public.get(item.name, f"/{item.name}")
    if all(isinstance(column, Number | Ignored) for column in columns):
        nodes = [make_node("Identity", ["input"], ["/input"])]
    else:
        nodes = list(_named_inputs(proto, columns, outputs))
    nodes += [part for node in graph.node for part in _runnable(node)]
    del graph.node[:], graph.metadata_props[:]
    graph.node.extend(nodes)
    helper.set_model_props(proto, metadata)


def _runnable(node: NodeProto) -> list[NodeProto]:
    if node.op_type not in _SINGLE_ONLY:
        return [NodeProto.FromString(node.SerializeToString())]  # The graph's own is deleted.
    source, result = node.input[0], node.output[0]
    return [
        make_node("Cast", [source], [f"{result}/in"], to=TensorProto.FLOAT),
        make_node(node.op_type, [f"{result}/in"], [f"{result}/out"]),
        make_node("CastLike", [f"{result}/out", source], [result]),
    ]


def _named_inputs(
    proto: ModelProto, columns: list[Column], outputs: list[str]
) -> Iterator[NodeProto]:
    """One input for each used column, joined into the matrix that the trace takes."""
    graph = proto.graph
    used = [column for column in columns if not isinstance(column, Ignored)]
    if clash := [column.name for column in used if column.name in outputs]:
        raise ValueError(f"the column {clash[0]!r} has the name of an output; rename it and refit")
    del graph.input[:]
    graph.initializer.append(numpy_helper.from_array(np.array([1]), "//axis"))
    proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    for column in used:
        name = values = column.name
        kind = TensorProto.STRING if isinstance(column, Category) else TensorProto.DOUBLE
        graph.input.append(helper.make_tensor_value_info(name, kind, ["rows"]))
        if isinstance(column, Category):
            texts = sorted({*column.spellings, *column.levels, *column.rare, ""})
            found = column.codes(pd.Series(texts, dtype=object))
            codes = np.where(found < 0, np.nan, found).tolist()
            unknown = float(len(column.levels)) if column.unknown == "rare" else np.nan
            table = {"keys_strings": texts, "values_floats": codes, "default_float": unknown}
            values = f"//value/{name}"
            yield make_node(
                "LabelEncoder", [name], [f"//code/{name}"], domain="ai.onnx.ml", **table
            )
            yield make_node("Cast", [f"//code/{name}"], [values], to=TensorProto.DOUBLE)
        yield make_node("Unsqueeze", [values, "//axis"], [f"//column/{name}"])
    # The trace never reads an ignored column, so any other can fill its place.
    fillers = [used[0] if isinstance(column, Ignored) else column for column in columns]
    yield make_node("Concat", [f"//column/{column.name}" for column in fillers], ["/input"], axis=1)
