"""What a case was called, in the words that the figures and the viewer share."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from classify.metrics import THRESHOLD, called_classes
from wsi_ipf.experiment.labels import Classes


class Call(NamedTuple):
    name: str  # of the class
    label: str
    wrong: bool  # never for a label that is none of the classes', such as `pending`

    @classmethod
    def of(cls, classes: Classes, probabilities: Mapping[str, float], label: str) -> Self:
        """`probabilities` are those of `classes.columns`."""
        name = classes.names[int(called_classes(np.array([probabilities[name] for name in classes.columns])))]
        return cls(name, label, classes.includes(label) and classes.name_of(label) != name)

    @property
    def sentence(self) -> str:
        labelled = f", and is labelled {self.label}" if self.label else ""
        return f"The case is called {self.name}{labelled}{': ✗ a wrong call' if self.wrong else ''}."


def how_called(classes: Classes, model: str) -> str:
    if classes.apart:
        return f"Scored by {model}. The likeliest class is called."
    return f"Scored by {model}. The threshold is {THRESHOLD}: from there on, a case is called {classes.positive}."
