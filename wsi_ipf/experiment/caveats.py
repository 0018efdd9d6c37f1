"""Caveats that are shown wherever a result is. Files and settings list their keys under `marks`."""

from collections.abc import Iterable
from typing import NamedTuple


class ResultCaveat(NamedTuple):
    """A warning that stays with results: a short title, and the text that explains it."""

    title: str
    text: str

    @property
    def sentence(self) -> str:
        """The title and the text as one line."""
        return f"{self.title}. {self.text}"


NO_IDS = "no-ids"
NO_FINGERPRINTS = "no-fingerprints"
RECEIVED_SET = "received-set"
POOLED_MODEL = "pooled-model"
# The caveats that say what the leak guard could not check. Under any of them, no case is called unseen.
UNCHECKED_LEAK_CAVEATS = (NO_IDS, NO_FINGERPRINTS, RECEIVED_SET, POOLED_MODEL)

RESULT_CAVEATS = {
    "trial": ResultCaveat(
        "Trial run",
        "The quick preset trains small networks briefly at low resolution. It shows that the pipeline works; "
        "do not report its figures or judge synthetic patches by them.",
    ),
    "drawn": ResultCaveat(
        "Drawn slides", "These slides were drawn by a program. The figures say nothing about patients."
    ),
    "drawn-training": ResultCaveat(
        "Trained on drawn slides",
        "The model learned from drawings, not from scans, so what it gives for any slide says nothing about a patient.",
    ),
    "small-trial": ResultCaveat(
        "Trial run", "The quick preset fits small models briefly. It shows that the pipeline works; do not report it."
    ),
    "phantom": ResultCaveat(
        "Trained on drawn phantoms", "The model learned from scans drawn by a program. It says nothing about patients."
    ),
    "random-start": ResultCaveat("No ImageNet weights", "The networks started from random weights."),
    "leaking": ResultCaveat(
        "Leaking", "The primary arm's generators saw the held-out cases, so its figures are no estimate of accuracy."
    ),
    "named-clusters": ResultCaveat(
        "Learned from named clusters",
        "The clusters were formed and named across all cases, so none was wholly held out. The figures measure "
        "agreement with the names, not with the tissue, and may flatter.",
    ),
    "failed-audit": ResultCaveat(
        "Pretrained on a failed set", "Its synthetic patches failed their audit: they are unlike tissue, or copy it."
    ),
    "primary-changed": ResultCaveat(
        "Primary changed",
        "This folder earlier held results with another primary arm, backbone or comparison. "
        "A choice made after seeing results is exploratory.",
    ),
    "different-patients": ResultCaveat(
        "Ids and near copies not checked",
        "Cases that share an id with a training case, or look like its copy, were declared to be different patients.",
    ),
    NO_IDS: ResultCaveat(
        "Overlap with training not ruled out",
        "The model keeps no ids or fingerprints of its training cases, as an export leaves those behind. So a training "
        "patient whose images were scanned or saved again passes as new, and would flatter the model.",
    ),
    NO_FINGERPRINTS: ResultCaveat(
        "Near copies not checked",
        "The model keeps no fingerprints of its training images, so only their ids and identical images are "
        "recognised. One that was scanned or saved again under a new id passes as new, and would flatter the model.",
    ),
    RECEIVED_SET: ResultCaveat(
        "Overlap with the synthetic set not ruled out",
        "The synthetic patches came without the ids or fingerprints of the patients behind them. One of those "
        "patients whose images were scanned or saved again passes as new, and would flatter a model that used the set.",
    ),
    POOLED_MODEL: ResultCaveat(
        "Overlap with the pooled model not ruled out",
        "The other lab's model came without the ids or fingerprints of its patients. One of those patients whose "
        "images were scanned or saved again passes as new, and would flatter a model that pooled it.",
    ),
}


def caveats_on_new_input(caveat_keys: Iterable[str]) -> tuple[str, ...]:
    """Return a model's caveats as they hold for new input, which may be real although its training slides were not."""
    return tuple("drawn-training" if key == "drawn" else key for key in caveat_keys)
