"""The arms that `--covariates` adds."""

from dataclasses import replace
from typing import TYPE_CHECKING

from wsi_ipf.pathology.study.arms.arm import Arm
from wsi_ipf.pathology.study.arms.pooled import FROZEN

if TYPE_CHECKING:
    from wsi_ipf.pathology.study.fold import Fold
    from wsi_ipf.workflow.tasks import Task


def _alone(fold: "Fold") -> "Task":
    from wsi_ipf.pathology.classifiers.clinical.tasks import clinical_task

    return clinical_task(fold.name, fold.shared.store, fold.shared.covariate_set, fold.purpose)


def _beside_slides(fold: "Fold") -> "Task":
    from wsi_ipf.pathology.classifiers.clinical.tasks import combined_task
    from wsi_ipf.pathology.cohort.caveats import merged_marks

    pooled = FROZEN.build(fold)
    marks = merged_marks([*fold.shared.recipe.marks, *fold.shared.covariate_marks])
    marked = replace(pooled, settings=pooled.settings.model_copy(update={"marks": tuple(marks)}))
    return combined_task(marked, fold.shared.covariate_set)


CLINICAL = Arm(
    "clinical",
    "logistic regression on the covariates alone",
    _alone,
    plain="a model of the clinical data alone",
    precedence=65,
    needs_pixels=False,
    seeded=False,
    scores_patches=False,
    sees_images=False,
)
CLINICAL_AND_SLIDE = Arm(
    "clinical+slide",
    "the evidence of clinical and of frozen, added with weights that the training cases chose",
    _beside_slides,
    plain="a model of the clinical data and the slides together",
    precedence=60,
    needs_pixels=False,
    compared_with=("clinical", "frozen"),
    seeded=False,
    scores_patches=False,
)
CLINICAL_ARMS = (CLINICAL.name, CLINICAL_AND_SLIDE.name)
