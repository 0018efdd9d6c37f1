"""The arms of a study: the models that it can cross-validate and compare."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wsi_ipf.pathology.study.fold import Fold
    from wsi_ipf.workflow.tasks import Task


@dataclass(frozen=True)
class Arm:
    name: str
    sentence: str  # for the report: what the arm is
    build: Callable[["Fold"], "Task"]  # the task that fits a fold's model
    plain: str = ""  # the same for a pathologist, as a noun phrase
    precedence: int = 50  # of a study's arms, the lowest is the primary one
    presets: tuple[str, ...] = ()  # those that run it unless told otherwise
    primary_of: tuple[str, ...] = ()  # the presets under which it goes before all others
    compared_with: tuple[str, ...] = ()  # the arms that it is meant to improve on, the fairest first
    control_for: str = ""  # a control uses no backbone, and sees only this, which is not the disease
    sees_images: bool = True  # if not, it uses no backbone either
    needs_pixels: bool = True  # if not, it also runs on feature files
    needs_outlines: bool = False  # those of the `findings` column
    trains_network: bool = False  # it can take weeks on a CPU, so there `standard` runs it only if it is named
    seeded: bool = True  # if not, a repeat would give the same model
    scores_patches: bool = True  # if not, it scores each case as a whole
    synthetic: bool = False  # it learns from synthetic patches, so conclusions about it wait for their audit
    leaks: bool = False  # its generators see the held-out cases

    @property
    def uses_backbone(self) -> bool:
        return self.sees_images and not self.control_for

    @property
    def plain_description(self) -> str:
        return self.plain or self.sentence

    @property
    def title(self) -> str:
        return f"{self.name} (leaking)" if self.leaks else self.name


REAL = Arm(
    "real",
    "fine-tuned on real patches",
    lambda fold: fold.finetuned(),
    plain="a network trained on real patches only",
    precedence=20,
    trains_network=True,
    presets=("quick", "standard", "paper"),
)
GAN = Arm(
    "gan",
    "pretrained on synthetic patches that no held-out case shaped, then fine-tuned",
    lambda fold: fold.finetuned(fold.pretrained_on(fold.synthetic())),
    plain="a network trained first on synthetic patches, then on real ones",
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
    plain="a network trained on real patches only, for as long as the one with synthetic patches",
    precedence=30,
    trains_network=True,
    presets=("standard",),
    compared_with=("real",),
)
POOLED_GAN = Arm(
    "pooled-gan",
    "as gan, but leaking: its generators saw the held-out cases, so its figures are no estimate of accuracy",
    lambda fold: fold.finetuned(fold.pretrained_on(fold.synthetic_of_all_cases())),
    plain="a network trained first on synthetic patches that were made from all cases, those it is tested on included",
    precedence=90,
    trains_network=True,
    compared_with=("gan",),
    synthetic=True,
    leaks=True,
)

FROZEN = Arm(
    "frozen",
    "a linear classifier of the untouched backbone's features",
    lambda fold: fold.pooled("discriminant" if fold.shared.recipe.discriminant else "mean"),
    plain="a simple classifier of what a ready-made image network sees in each patch",
    precedence=40,
    primary_of=("standard",),
    needs_pixels=False,
    presets=("standard",),
    seeded=False,
    scores_patches=False,
)
MIL = Arm(
    "mil",
    "gated attention over the untouched backbone's features",
    lambda fold: fold.pooled("attention"),
    plain="a classifier that learns which patches of a case matter most",
    precedence=45,
    needs_pixels=False,
    compared_with=("frozen",),
    scores_patches=False,
)
COLOUR = Arm(
    "colour",
    "logistic regression on the mean and deviation of red, green and blue",
    lambda fold: fold.pooled("mean"),
    plain="a control that sees only the colour of the stain",
    precedence=80,
    presets=("standard",),
    control_for="colour",
    seeded=False,
    scores_patches=False,
)
COUNT = Arm(
    "count",
    "logistic regression on the number of patches",
    lambda fold: fold.pooled("count"),
    plain="a control that sees only the amount of tissue",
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
    plain="a model that maps findings first, and diagnoses from their shares of the tissue",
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
    lambda fold: fold.with_covariates(FROZEN.build(fold)),
    plain="a model of the clinical data and the slides together",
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
        MIL,
        FINDINGS,
        CLINICAL,
        CLINICAL_AND_SLIDE,
        POOLED_GAN,
    )
}
FALLBACK_ARM = REAL  # stands in for an arm whose synthetic patches failed, if the study has no control for it
