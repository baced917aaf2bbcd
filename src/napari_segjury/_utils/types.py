"""Type aliases shared by all packages."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Mask = NDArray[np.bool_]
Shape = tuple[int, ...]
"""The shape of an image without its channel axis."""
Spacing = tuple[float, ...]
"""The distance between pixel centers along the trailing spatial axes: ``(y, x)`` or ``(z, y, x)``."""
