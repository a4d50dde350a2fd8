"""How each format becomes the next. No other code knows an old format.

A migration is given each `Record` of a file, innermost first, and returns its new form. It imports
none of the classes and spells out every number, so that it means the same whatever they become.
"""

import re
from typing import Any

from torch import Tensor

from dubio.storage.tree import Record

# Format 1 named each class by its name in the code.
_TAGS_1 = {
    "Category": "column.category",
    "Classes": "class_target",
    "Conformal": "conformal",
    "Date": "column.date",
    "DateStyle": "date_style",
    "Dialect": "dialect",
    "Edges": "extrapolation",
    "Encoder": "encoder",
    "Ensemble": "core.ensemble",
    "Evidence": "fitted_plausibility",
    "Fitted": "fitted",
    "FrozenNetwork": "frozen_network",
    "Head": "head",
    "Ignored": "column.ignored",
    "LastLayers": "core.last_layers",
    "Layout": "layout",
    "Metric": "neighbour_metric",
    "Neighbourhood": "neighbourhood",
    "Novelty": "novelty",
    "Number": "column.number",
    "NumberStyle": "number_style",
    "Processes": "core.gaussian_processes",
    "Profile": "profile",
    "Quantities": "numeric_targets",
    "SavedDetector": "saved_detector",
    "SavedEstimator": "saved_estimator",
    "SavedModel": "saved_model",
    "Scaling": "scaling",
    "Shape": "architecture",
    "TargetMap": "target_map",
    "Text": "column.text",
}
_KINDS_1 = {
    "Classifier": "estimator.classifier",
    "PlausibilityClassifier": "estimator.plausibility",
    "Regressor": "estimator.regressor",
    "Energy": "detector.energy",
    "Mahalanobis": "detector.mahalanobis",
    "MaxSoftmax": "detector.max_softmax",
    "NearestNeighbours": "detector.nearest_neighbours",
    "Fused": "wrapper.fused",
    "GaussianProcess": "wrapper.gp",
    "Linearised": "wrapper.laplace",
    "Members": "wrapper.members",
    "Sampled": "wrapper.mcmc",
    "WithDropout": "wrapper.dropout",
}
_LIKELIHOODS_1 = {
    "Bernoulli": "likelihood.bernoulli",
    "Categorical": "likelihood.categorical",
    "Laplace": "likelihood.laplace",
    "LogNormal": "likelihood.lognormal",
    "NegativeBinomial": "likelihood.negative_binomial",
    "NoisyLogits": "likelihood.noisy_logits",
    "Normal": "likelihood.normal",
    "NormalMixture": "likelihood.normal_mixture",
    "OneAgainstRest": "likelihood.one_against_rest",
    "Poisson": "likelihood.poisson",
    "StudentT": "likelihood.student_t",
}
_RENAMED_1 = {
    "Date": {"cycles": "periods"},
    "Edges": {"doubt": "slope_variance"},
    "Ensemble": {"edges": "extrapolation"},
    "Fitted": {"outcomes": "targets"},
    "Evidence": {"outcomes": "targets"},
    "Layout": {"stand_ins": "imputations"},
    "Novelty": {"held_out": "held_out_distances"},
    "FrozenNetwork": {"shape": "architecture"},
    "Quantities": {
        "noise": "noise_factor",
        "shape": "noise_shape",
        "hidden_share": "epistemic_share",
    },
    "Shape": {"waves": "n_frequencies", "frequency": "max_frequency"},
    "TargetMap": {"bend_from": "warp_start", "bend_to": "warp_stop"},
}
# What the code supplied: its constants, and the defaults of fields that a file could leave out.
_IMPLIED_1: dict[str, dict[str, object]] = {
    "Category": {"unknown": "new"},
    "Conformal": {
        "max_probit": 4.0,
        "tracked": None,
        "min_class_rows": float("inf"),
        "margin": 1e-8,
    },
    "DateStyle": {"first_year": 1969},
    "Dialect": {"sheet": None, "header": "auto"},
    "Encoder": {"max_one_hot": 16},
    "Ensemble": {"inputs": None, "extrapolation": None},
    "Evidence": {"ridge": 1e-9, "unseen_distance": 100.0, "pseudo_count": 0.5},
    "Fitted": {"vocabularies": [], "sparse_columns": None, "given": None, "holds_rows": True},
    "Layout": {"code_bits": 8, "code_multiplier": 157},
    "Neighbourhood": {"n_neighbours": 16, "log_floor": 1e-4},
    "Novelty": {"unseen_margin": 1.0},
    "Quantities": {"epistemic_share": None},
    "Scaling": {"linear_range": 3.0},
    "Shape": {"embedding_size": 4, "draws": 10, "anchored": False},
}
_SETTINGS_1 = {
    "absorbed_variance": None,
    "jitter": 1e-7,
    "latent_draws": 256,
    "max_narrow_outputs": 32,
    "min_component_share": 0.05,
    "min_noise_share": 1e-10,
    "min_std": 1e-5,
    "quantile_draws": 4000,
    "sinkhorn_sweeps": 4,
    "wide_latent_draws": 64,
}
_PERIODS_1 = {"day": 86_400.0, "week": 7 * 86_400.0, "year": 365.2425 * 86_400.0}
_HEADS_1: dict[str, tuple[str, dict[str, object]]] = {
    "classes": ("Categorical", {}),
    "softmax": ("Categorical", {}),
    "probit": ("OneAgainstRest", {"link": "probit"}),
    "mixture": ("NormalMixture", {"components": 3}),
    "normal": ("Normal", {"scale": "predicted"}),
    "student_t": ("StudentT", {"scale": "predicted", "df": 4.0}),
}


def _from_1(record: Record) -> Record:
    if record.tag not in _TAGS_1 or record.fields is None:
        return record
    renamed = _RENAMED_1.get(record.tag, {})
    fields: dict[str, Any] = dict(_IMPLIED_1.get(record.tag, {}))
    fields |= {renamed.get(name, name): value for name, value in record.fields.items()}
    match record.tag:
        case "Date":
            fields["periods"] = [_PERIODS_1[cycle] for cycle in fields["periods"]]
        case "Fitted":
            score = fields["held_out"].get("CRPS") or fields["held_out"]["log loss"]
            alone = {"name": "the whole model", "weight": 1.0, "score": score[0]}
            fields |= {"ignorance": None, "sketch": None, "calibrated_by": None}
            fields |= dict.fromkeys(("timeline", "forecast", "drift", "seen", "shared", "constant"))
            fields |= {"n_updated": 0, "lead": 1.0}
            fields["members"] = [Record("member_score", alone)]
        case "Novelty":  # Each stored row becomes a cluster with no spread.
            points = fields.pop("points")
            clusters = {"means": points, "axes": points.new_empty(*points.shape, 0)}
            fields["clusters"] = Record("clusters", clusters | {"n_candidates": 1})
        case "DateStyle":
            fields["zone"] = _zone_1(fields["zone"])
        case "NumberStyle":
            fields["unit"] = _unit_1()
        case "Quantities":
            fields["units"] = [_unit_1() for _ in fields["names"]]
        case "Scaling":
            n_gaps = fields.pop("gaps")
            fields |= {"saw_gaps": n_gaps > 0, "flags_gaps": n_gaps >= 10}
        case "Head":
            return _head_1(**fields)
        case "FrozenNetwork":
            fields["state"]["imputations"] = fields["state"].pop("stand_ins")
            fields["state"] = _module_state_1(fields["state"])
        case "LastLayers":
            fields["blocks"] = [
                _renamed_1(block, "places", "positions") for block in fields["blocks"]
            ]
        case "Processes":
            fields["states"] = [_module_state_1(_gp_tensors_1(own)) for own in fields["states"]]
            link = fields.pop("link")
            n_functions = fields["states"][0].fields["tensors"]["weights"].shape[1]
            size = len(fields["states"]) if link is None else max(n_functions, 2)
            fields["head"] = _head_1(link or "normal", size)
        case "SavedEstimator":
            fields["kind"] = Record(_KINDS_1[fields["kind"]])
        case "SavedDetector":
            fields = _detector_1(**fields)
        case "SavedModel":
            fields |= _saved_model_1(fields["state"], fields["wrappers"], fields["likelihood"])
            fields["options"] = _used_options_1(record.fields["likelihood"], fields["options"])
    return Record(_TAGS_1[record.tag], fields)


def _zone_1(zone: str | None) -> str:
    """With no zone, times were in UTC. pandas 2 spelled a fixed offset in a way it cannot read."""
    if fixed := re.fullmatch(r"pytz\.FixedOffset\((-?)(\d+)\)", zone or ""):
        return "{}{:02}:{:02}".format(fixed[1] or "+", *divmod(int(fixed[2]), 60))
    return zone or "UTC"


def _unit_1() -> Record:
    """34% was read as 34."""
    fields = {"name": "", "others": [], "percent_as_share": False, "max_share": float("inf")}
    return Record("unit", fields)


def _head_1(kind: str, size: int) -> Record:
    name, options = _HEADS_1[kind]
    outputs_each = {"mixture": 9, "normal": 2, "student_t": 2}.get(kind, 1)
    fields = {
        "kind": Record(_LIKELIHOODS_1[name]),
        "options": options,
        "state": _module_state_1({}),
    }
    return Record("head", fields | {"size": size, "n_outputs": size * outputs_each})


def _detector_1(
    kind: str, options: dict[str, Any], state: dict[str, Any], needs_network: bool
) -> dict[str, object]:
    """Format 1 kept all that was learned in one dict, and stored options that it never used."""
    layers = options["layers"] if needs_network else None
    names = layers or state.get("inputs_of", [])
    reader = Record(
        "feature_reader", {"names": names, "outputs": bool(layers), "head": None, "padding": None}
    )
    fitted = None
    if "gaussians" in state:
        distances = [_layer_distance_1(*layer) for layer in state["gaussians"]]
        fitted = Record("fitted_mahalanobis", {"reader": reader, "distances": distances})
    elif "points" in state:
        rows = Record("stored_rows", {"centre": state["centre"], "points": state["points"]})
        fitted = Record("fitted_neighbours", {"reader": reader, "rows": rows})
    reads_logits = kind in ("Energy", "MaxSoftmax")
    return {
        "kind": Record(_KINDS_1[kind]),
        "options": {"temperature": 1.0} if reads_logits else options | {"layers": layers},
        "fitted": fitted,
        "threshold": state.get("threshold"),
        "needs_network": needs_network,
        "fingerprint": None,
        "of_positions": None,
    }


def _layer_distance_1(classes: list[Tensor], background: list[Tensor] | None = None) -> Record:
    def gaussians(tensors: list[Tensor]) -> Record:
        return Record(
            "gaussians", dict(zip(("centre", "whitening", "means"), tensors, strict=True))
        )

    fields = {
        "classes": gaussians(classes),
        "background": None if background is None else gaussians(background),
        "lengths": None,
        "plain_weight": float(background is None),
        "relative_weight": float(background is not None),
        "relative_floor": float("-inf"),
    }
    return Record("layer_distance", fields)


def _saved_model_1(
    tensors: dict[str, Tensor], wrappers: list[tuple[str, dict[str, object]]], likelihood: str
) -> dict[str, object]:
    # Only the wrappers' own tensors are renamed, since the user's may have any name.
    for depth, (name, options) in enumerate(wrappers, start=1):
        own = r"network\." * depth
        if name == "GaussianProcess":
            tensors = _gp_tensors_1(tensors, own + r"(posterior|log_noise)\.")
            options["classifies"] = likelihood == "OneAgainstRest"
        elif name == "Linearised":
            tensors = _renamed_1(tensors, "places", "positions", own + r"blocks\.\d+\.")
        elif name == "Sampled":
            tensors = _renamed_1(tensors, "mixing", "convergence", own)
    known = {name: Record(tag) for name, tag in _LIKELIHOODS_1.items()} | {"FromLayer": None}
    return {
        "state": _module_state_1(tensors),
        "wrappers": [(Record(_KINDS_1[name]), options) for name, options in wrappers],
        "likelihood": known.get(likelihood, likelihood),
        "prior_std": None,
        "noise_repair": None,
    }


def _used_options_1(likelihood: str, options: dict[str, object]) -> dict[str, object]:
    """These two likelihoods accepted, stored and ignored options that they did not have."""
    if likelihood not in ("Normal", "Laplace"):
        return options
    return {name: options[name] for name in ("scale", "beta", "n_targets")}


def _module_state_1(tensors: dict[str, Tensor]) -> Record:
    fields = {"tensors": tensors | _noise_limits_1(tensors), "settings": dict(_SETTINGS_1)}
    return Record("module_state", fields)


def _noise_limits_1(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Under the default prior, a wide mean-field layer's noise had a limit set by its shape."""
    limits = {}
    for name, log_std in tensors.items():
        path = name.removesuffix("log_std")
        mean = tensors.get(f"{path}mean")
        if path.endswith("posterior.") and mean is not None and mean.ndim == log_std.ndim + 1:
            *_, rows, columns = mean.shape
            correlated = f"{path}lower" in tensors or f"{path}directions" in tensors
            limited = rows * columns > 64 and columns > 2 and not correlated
            limit = 0.1 / rows**0.5 if limited else float("inf")
            limits[f"{path}max_std"] = log_std.new_full((*log_std.shape[:-1], 1), limit)
    return limits


def _renamed_1(
    tensors: dict[str, Tensor], old: str, new: str, owner: str = ""
) -> dict[str, Tensor]:
    pattern = re.compile(f"^({owner}){old}$")
    return {pattern.sub(rf"\g<1>{new}", name): values for name, values in tensors.items()}


def _gp_tensors_1(tensors: dict[str, Tensor], owner: str = "") -> dict[str, Tensor]:
    """A posterior's `evidence` held either its precisions or, with one more axis, its root."""
    tensors = dict(tensors)
    for name in [name for name in tensors if re.fullmatch(f"{owner}evidence", name)]:
        values, path = tensors.pop(name), name.removesuffix("evidence")
        used, unused = ("root", "precisions") if values.ndim == 3 else ("precisions", "root")
        tensors |= {path + used: values, path + unused: values.new_empty(0)}
    return tensors


# Entry i turns format i + 1 into the next.
MIGRATIONS = [_from_1]
