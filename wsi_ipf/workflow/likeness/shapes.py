"""The shape of a slide's tissue, which shows how two scans lie even where their spots all look alike."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from wsi_ipf.core.arrays import Floats
from wsi_ipf.workflow.likeness.fingerprints import Sketch

MOMENTS = ((1, 1), (2, 0), (2, 1), (3, 0), (2, 2), (3, 1), (4, 0))


class Shape(NamedTuple):
    centre: complex
    axis: complex  # the longest, in either direction; as long as the tissue is large
    signature: Floats  # moments, which no shift, turn, zoom or mirroring changes

    @classmethod
    def of(cls, sketch: Sketch) -> "Shape":
        y, x = np.nonzero(sketch.tissue())
        points = x + 1j * y if len(x) else np.zeros(1, complex)
        size = math.sqrt(len(points))
        z = (points - points.mean()) / size
        signature = np.abs([np.mean(z**p * z.conj() ** q) for p, q in MOMENTS])
        return cls(points.mean(), size * np.exp(0.5j * np.angle(np.mean(z**2))), signature)

    def placings_on(self, other: "Shape") -> Iterator[Floats]:
        for mirrored in (False, True):
            centre, axis = (self.centre.conjugate(), self.axis.conjugate()) if mirrored else (self.centre, self.axis)
            for turn in (other.axis / axis, -other.axis / axis):
                yield placing(turn, other.centre - turn * centre, mirrored)


def placing(turn: complex, shift: complex, mirrored: bool) -> Floats:
    """The 2 x 3 matrix of z -> turn * z + shift, where z is first mirrored if need be."""
    down = -1j * turn if mirrored else 1j * turn
    return np.array([[turn.real, down.real, shift.real], [turn.imag, down.imag, shift.imag]], np.float64)
