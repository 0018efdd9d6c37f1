"""What a study needs to know about an arm."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `--help` lists the arms, and must not wait for torch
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
    def in_plain_words(self) -> str:
        return self.plain or self.sentence

    @property
    def title(self) -> str:
        return f"{self.name} (leaking)" if self.leaks else self.name
