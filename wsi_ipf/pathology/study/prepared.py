"""A study that is ready to run."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from wsi_ipf.core.errors import Problem
from wsi_ipf.experiment.publisher import Publisher
from wsi_ipf.pathology.cohort.caveats import CohortCaveat
from wsi_ipf.pathology.study.second_question import StudyArguments
from wsi_ipf.workflow.artifact_cache import ArtifactCache
from wsi_ipf.workflow.machines import Machines

if TYPE_CHECKING:  # it loads torch
    from wsi_ipf.pathology.study.plan import StudyPlan


class PlannedStudy(NamedTuple):
    """A study that is tiled and planned, with its folder claimed."""

    plan: "StudyPlan"
    machines: Machines
    artifact_cache: ArtifactCache
    publisher: Publisher
    left_out: list[Problem]
    caveat_keys: list[str]
    folds: str  # how they were made: "stratified", "site" or "given"
    arms_left_out: tuple[str, ...]  # for want of a GPU
    arguments: StudyArguments
    caveats: Sequence[CohortCaveat]
