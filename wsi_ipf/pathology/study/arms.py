"""The arms of a study: the models that it can cross-validate and compare.

To add an arm, define an `Arm` here and list it in `ARMS`. The options, presets, forecast, scoring, leak guard,
comparisons and report all read that registry. `--help` lists the arms, so this module must not import torch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wsi_ipf.pathology.study.fold import Fold
    from wsi_ipf.workflow.tasks import Task


@dataclass(frozen=True)
class Arm:
    """One way to fit a model, with what the plan and the report must know about it.

    Attributes:
        name: The arm's name in `--arms` and in the tables.
        description: The method in technical terms, for the report.
        build: A function from a `Fold` to the task that fits the fold's model.
        lay_description: The method as a noun phrase for a pathologist.
        precedence: Of a study's arms, the one with the lowest precedence is primary.
        presets: The presets that run the arm by default.
        primary_of: The presets under which the arm is primary, whatever its precedence.
        compared_with: The arms that it is meant to improve on, with the fairest comparison first.
        control_for: The confounder, such as "colour", that is all that a control sees. A control uses no backbone.
        sees_images: Whether the images shape its scores at all. If not, it uses no backbone.
        needs_pixels: Whether it needs pixels, and so cannot run on feature files.
        needs_outlines: Whether it needs the outlines in the cohort's `findings` column.
        trains_network: Whether it trains a whole network. That can take weeks on a CPU, so there the `standard`
            preset runs it only if it is named.
        seeded: Whether another seed gives another model. If not, it is fitted once however many repeats there are.
        scores_patches: Whether it is trained to score patches. If not, it scores each case as a whole.
        synthetic: Whether it learns from synthetic patches, so that conclusions about it wait for their audit.
        leaks: Whether its generators see the held-out cases.

    Example:
        >>> Arm(
        ...     "centroid",
        ...     "the class whose mean features are nearest",
        ...     lambda fold: fold.frozen_head("centroid"),
        ...     needs_pixels=False,
        ...     seeded=False,
        ...     scores_patches=False,
        ... )
    """

    name: str
    description: str
    build: Callable[["Fold"], "Task"]
    lay_description: str = ""
    precedence: int = 50
    presets: tuple[str, ...] = ()
    primary_of: tuple[str, ...] = ()
    compared_with: tuple[str, ...] = ()
    control_for: str = ""
    sees_images: bool = True
    needs_pixels: bool = True
    needs_outlines: bool = False
    trains_network: bool = False
    seeded: bool = True
    scores_patches: bool = True
    synthetic: bool = False
    leaks: bool = False

    @property
    def uses_backbone(self) -> bool:
        """Whether the arm is run once for each of the study's backbones."""
        return self.sees_images and not self.control_for

    @property
    def simplest_description(self) -> str:
        """The lay description, or the technical one if the arm has no other."""
        return self.lay_description or self.description

    @property
    def title(self) -> str:
        """The arm's name in a report, which says so if the arm leaks."""
        return f"{self.name} (leaking)" if self.leaks else self.name


REAL = Arm(
    "real",
    "fine-tuned on real patches",
    lambda fold: fold.finetuned(),
    lay_description="a network trained on real patches only",
    precedence=20,
    trains_network=True,
    presets=("quick", "standard", "paper"),
)
GAN = Arm(
    "gan",
    "pretrained on synthetic patches that no held-out case shaped, then fine-tuned",
    lambda fold: fold.finetuned(fold.pretrained_on(fold.synthetic())),
    lay_description="a network trained first on synthetic patches, then on real ones",
    precedence=10,
    trains_network=True,
    presets=("quick", "standard", "paper"),
    compared_with=("real-long", "real"),
    synthetic=True,
)
REAL_LONG = Arm(
    "real-long",
    "as gan, step for step, but pretrained on real patches",
    lambda fold: fold.finetuned(fold.pretrained_on_real()),
    lay_description="a network trained on real patches only, for as long as the one with synthetic patches",
    precedence=30,
    trains_network=True,
    presets=("standard",),
    compared_with=("real",),
)
POOLED_GAN = Arm(
    "pooled-gan",
    "as gan, but leaking: its generators saw the held-out cases, so its figures are no estimate of accuracy",
    lambda fold: fold.finetuned(fold.pretrained_on(fold.synthetic_of_all_cases())),
    lay_description=(
        "a network trained first on synthetic patches that were made from all cases, those it is tested on included"
    ),
    precedence=90,
    trains_network=True,
    compared_with=("gan",),
    synthetic=True,
    leaks=True,
)

FROZEN = Arm(
    "frozen",
    "a linear classifier of the untouched backbone's features",
    lambda fold: fold.frozen(with_other_labs=True),
    lay_description="a simple classifier of what a ready-made image network sees in each patch",
    precedence=40,
    primary_of=("standard",),
    needs_pixels=False,
    presets=("standard",),
    compared_with=("frozen-alone",),
    seeded=False,
    scores_patches=False,
)
FROZEN_ALONE = Arm(
    "frozen-alone",
    "as frozen, but from this lab's cases alone, without the other labs' synthetic sets and models",
    lambda fold: fold.frozen(with_other_labs=False),
    lay_description="the same classifier, from this lab's cases alone",
    precedence=42,
    needs_pixels=False,
    seeded=False,
    scores_patches=False,
)
MIL = Arm(
    "mil",
    "gated attention over the untouched backbone's features",
    lambda fold: fold.frozen_head("attention"),
    lay_description="a classifier that learns which patches of a case matter most",
    precedence=45,
    needs_pixels=False,
    compared_with=("frozen",),
    scores_patches=False,
)
COLOUR = Arm(
    "colour",
    "logistic regression on the mean and deviation of red, green and blue",
    lambda fold: fold.frozen_head("mean"),
    lay_description="a control that sees only the colour of the stain",
    precedence=80,
    presets=("standard",),
    control_for="colour",
    seeded=False,
    scores_patches=False,
)
COUNT = Arm(
    "count",
    "logistic regression on the number of patches",
    lambda fold: fold.frozen_head("count"),
    lay_description="a control that sees only the amount of tissue",
    precedence=85,
    needs_pixels=False,
    presets=("standard",),
    control_for="the number of patches",
    seeded=False,
    scores_patches=False,
)
FINDINGS = Arm(
    "findings",
    "logistic regression on the shares of findings, which a model of the training cases' outlines maps",
    lambda fold: fold.from_findings(),
    lay_description="a model that maps findings first, and diagnoses from their shares of the tissue",
    precedence=55,
    compared_with=("frozen",),
    needs_outlines=True,
    seeded=False,
    scores_patches=False,
)

CLINICAL = Arm(
    "clinical",
    "logistic regression on the covariates alone",
    lambda fold: fold.clinical(),
    lay_description="a model of the clinical data alone",
    precedence=65,
    needs_pixels=False,
    seeded=False,
    scores_patches=False,
    sees_images=False,
)
CLINICAL_AND_SLIDE = Arm(
    "clinical+slide",
    "the evidence of clinical and of frozen, added with weights that the training cases chose",
    lambda fold: fold.with_covariates(FROZEN.build(fold)),
    lay_description="a model of the clinical data and the slides together",
    precedence=60,
    needs_pixels=False,
    compared_with=("clinical", "frozen"),
    seeded=False,
    scores_patches=False,
)
CLINICAL_ARMS = (CLINICAL.name, CLINICAL_AND_SLIDE.name)

ARMS: dict[str, Arm] = {
    arm.name: arm
    for arm in (
        REAL,
        GAN,
        REAL_LONG,
        COLOUR,
        COUNT,
        FROZEN,
        FROZEN_ALONE,
        MIL,
        FINDINGS,
        CLINICAL,
        CLINICAL_AND_SLIDE,
        POOLED_GAN,
    )
}
FALLBACK_ARM = REAL  # stands in for an arm whose synthetic patches failed, if the study has no control for it
