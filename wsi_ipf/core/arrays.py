"""Names for the array types that pass between modules."""

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # RGB, channels last
Mask = NDArray[np.bool_]
Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Hounsfield = NDArray[np.int16]  # z, y, x
LabelVolume = NDArray[np.uint8]  # z, y, x; 0 is none
