"""Names for the kinds of array that pass between dubio and its users."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

# A tensor, an array, a pandas or polars series, a list or one number.
TensorLike = Tensor | ArrayLike
Floats = NDArray[np.float64]
Booleans = NDArray[np.bool_]
Positions = NDArray[np.intp]
# Text, whole numbers or booleans, as the user gave them.
Labels = NDArray[np.generic]
