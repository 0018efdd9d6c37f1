"""A study that is ready to run."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from wsi_ipf.experiment.publishing import Publisher
from wsi_ipf.pathology.cohort.caveats import Caveat
from wsi_ipf.pathology.study.second_question import Arguments
from wsi_ipf.workflow.machines import Machines
from wsi_ipf.workflow.shelf import Shelf

if TYPE_CHECKING:  # it loads torch
    from wsi_ipf.pathology.study.plan import Plan


class Study(NamedTuple):
    """A study that is tiled and planned, with its folder claimed."""

    plan: "Plan"
    machines: Machines
    shelf: Shelf
    publisher: Publisher
    left_out: list[str]
    marks: list[str]
    folds: str  # how they were made: "stratified", "site" or "given"
    arms_left_out: tuple[str, ...]  # for want of a GPU
    arguments: Arguments
    caveats: Sequence[Caveat]
