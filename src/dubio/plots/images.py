"""Maps of a prediction and of its two uncertainties, beside the image."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from numpy.typing import NDArray

from dubio._base.arrays import Floats, TensorLike
from dubio._base.checks import as_array
from dubio.predictive import ClassPredictive, Predictive, RegressionPredictive
from dubio.predictive.base import Values
from dubio.predictive.labels import LabelPredictive

_MAX_IMAGES = 8
_PANEL_INCHES = 2.4


def maps(
    image: TensorLike, predictive: Predictive[Values], *, axes: NDArray[np.object_] | None = None
) -> NDArray[np.object_]:
    """The input, the prediction, and the aleatoric and epistemic parts, side by side.

    `image` is one image, or up to eight with a row of `predictive` for each. Channels may come
    first or last. A volume shows its middle slice, and several targets show the first. Returns the
    Axes, `[4]` or `[images, 4]`. All images share each column's colour scale.
    """
    if not predictive.is_map or len(predictive) > _MAX_IMAGES:
        raise ValueError(
            f"maps needs a prediction for each pixel of up to {_MAX_IMAGES} images, such as "
            f"model.predict(images[:4]); got {predictive!r}"
        )
    panels: dict[str, Floats] = _panels(predictive.as_arrays())
    size = next(iter(panels.values())).shape[1:]
    pictures = _pictures(as_array(image), len(predictive), size)
    if axes is None:
        from matplotlib import pyplot

        inches = (4.4 * _PANEL_INCHES, len(pictures) * _PANEL_INCHES + 0.3)
        axes = pyplot.subplots(len(pictures), 4, figsize=inches, layout="constrained")[1]
    assert axes is not None
    columns = np.reshape(axes, (len(pictures), 4)).T
    for ax, picture in zip(columns[0], pictures, strict=True):
        ax.imshow(picture, cmap="gray")
    for column, (name, values) in zip(columns[1:], panels.items(), strict=True):
        _draw(list(column), _middle_slices(values, len(size)), name)
    for ax, title in zip(columns[:, 0], ["input", *panels], strict=True):
        ax.set_title(title, fontsize="medium")
    for ax in columns.flat:
        ax.set(xticks=[], yticks=[])
    return axes


def _panels(belief: Predictive[Floats]) -> dict[str, Floats]:
    """Each has the shape `[images, *positions]`."""
    if isinstance(belief, RegressionPredictive):
        parts = {
            "mean": belief.mean,
            "aleatoric (std)": belief.aleatoric_std,
            "epistemic (std)": belief.epistemic_std,
        }
        kept = (0, *belief.map_axes)
        first = tuple(slice(None) if axis in kept else 0 for axis in range(len(belief.shape)))
        return {name: values[first] for name, values in parts.items()}
    assert isinstance(belief, ClassPredictive)
    parts = {"aleatoric (nats)": belief.aleatoric, "epistemic (nats)": belief.epistemic}
    if not isinstance(belief, LabelPredictive):
        return {"class": belief.likeliest} | parts
    axis, probs = belief.label_axis, belief.probs
    likeliest = np.where(probs.max(axis) > 0.5, probs.argmax(axis), np.nan)
    return {"likeliest label": likeliest} | {name: own.sum(axis) for name, own in parts.items()}


def _pictures(image: Floats, n_images: int, size: tuple[int, ...]) -> Floats:
    """`[images, H, W]` or `[images, H, W, 3]`, scaled from 0 to 1 whatever their units."""
    if len(size) not in (2, 3):
        raise ValueError(f"maps draws images and volumes; these positions have shape {list(size)}")
    given = list(image.shape)
    if image.ndim < len(size) + 2 and n_images == 1 and (image.ndim == len(size) or len(image) > 1):
        image = image[None]
    if image.ndim == len(size) + 1:
        image = image[:, None]
    if image.ndim != len(size) + 2 or len(image) != n_images:
        raise ValueError(f"the prediction is for {n_images} image(s), but image has shape {given}")
    are_channels_first = image.shape[2:] == size or image.shape[1] < image.shape[-1]
    image = np.moveaxis(image, 1, -1) if are_channels_first else image
    image = _middle_slices(image if image.shape[-1] == 3 else image.mean(-1), len(size))
    return (image - np.nanmin(image)) / (np.nanmax(image) - np.nanmin(image) or 1)


def _middle_slices(values: Floats, n_dimensions: int) -> Floats:
    return values if n_dimensions == 2 else values[:, values.shape[1] // 2]


def _draw(column: list[Axes], values: Floats, name: str) -> None:
    is_label = name in ("class", "likeliest label")
    for ax, own in zip(column, values, strict=True):
        if is_label:
            shown = ax.imshow(own % 10, cmap="tab10", vmin=-0.5, vmax=9.5, interpolation="nearest")
        elif name == "mean":
            shown = ax.imshow(own, vmin=np.nanmin(values), vmax=np.nanmax(values))
        else:  # Most pixels are far surer than the least sure, and a root keeps them visible.
            shown = ax.imshow(own, cmap="magma", norm=PowerNorm(0.5, 0, np.nanmax(values) or 1))
    if not is_label:
        column[0].figure.colorbar(shown, ax=column, shrink=0.9, aspect=20 * len(column) ** 0.5)
