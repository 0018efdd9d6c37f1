"""What a generator's folder says about it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gan.families import FAMILIES, GanFamily
from gan.settings import GanSettings
from gan.training import BaseGenerator
from wsi_ipf.core.settings import Settings
from wsi_ipf.pathology.recipe.settings import GanSettingsField
from wsi_ipf.workflow.artifacts import Artifact, Record
from wsi_ipf.workflow.training import load_state

GENERATOR_KIND = "generator"


class GeneratorJob(Settings):
    cases: Mapping[str, tuple[str, ...]]  # for each class, the digests of its training cases
    gan: GanSettingsField
    weights: str | None = None  # the digest of the pretrained network that it trains with, if any
    second_weights: str | None = None  # likewise, of its settings' second network

    @property
    def family(self) -> GanFamily:
        return FAMILIES[self.gan.model]

    @property
    def networks(self) -> list[list[int]]:
        """For each network, the numbers of the classes that it learns."""
        numbers = list(range(len(self.cases)))
        return [numbers] if self.family.conditional else [[number] for number in numbers]


class GeneratorClass(Record):
    label: str
    patches: int
    patch_um: float | None


class GeneratorDetails(Record):
    classes: list[GeneratorClass]


def network_file(folder: Path, numbers: list[int]) -> Path:
    return folder / f"generator-{numbers[0]}.safetensors"


@dataclass(frozen=True)
class TrainedGenerator:
    artifact: Artifact
    job: GeneratorJob
    classes: list[GeneratorClass]

    @classmethod
    def of(cls, artifact: Artifact) -> "TrainedGenerator":
        return cls(artifact, artifact.settings_as(GeneratorJob), artifact.details_as(GeneratorDetails).classes)

    @classmethod
    def open(cls, path: Path | str) -> "TrainedGenerator":
        return cls.of(Artifact.open(path, GENERATOR_KIND))

    @property
    def settings(self) -> GanSettings:
        return self.job.gan

    def load_network(self, learned: GeneratorClass, device: str) -> tuple[BaseGenerator, int]:
        """The network that draws a class, and that class's number within it."""
        number = self.classes.index(learned)
        numbers = next(numbers for numbers in self.job.networks if number in numbers)
        network = self.job.family.trainer.generator_type(self.settings, len(numbers))
        network.load_state_dict(load_state(network_file(self.artifact.path, numbers)))
        return network.to(device), numbers.index(number)
