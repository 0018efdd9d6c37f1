"""A trained generator's folder: its settings, its classes and its networks."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gan.families import FAMILIES, GanFamily
from gan.settings import GanSettings
from gan.training import BaseGenerator
from wsi_ipf.core.digests import digest
from wsi_ipf.core.settings import Settings
from wsi_ipf.pathology.recipe.settings import GanSettingsField
from wsi_ipf.workflow.artifacts import Artifact, Record
from wsi_ipf.workflow.training import load_state

GENERATOR_KIND = "generator"


class GeneratorJob(Settings):
    """The settings of a task that trains a generator.

    Attributes:
        cases: The digests of each class's training cases.
        gan: The settings of the generator's family.
        weights: The digest of the pretrained network that it trains with, if there is one.
        second_weights: The digest of a second such network, if the settings ask for one.
    """

    cases: Mapping[str, tuple[str, ...]]
    gan: GanSettingsField
    weights: str | None = None
    second_weights: str | None = None

    @property
    def family(self) -> GanFamily:
        """The generator's family."""
        return FAMILIES[self.gan.model]

    @property
    def classes_by_network(self) -> list[list[int]]:
        """The indices of the classes that each network learns. A conditional family has one network for all."""
        class_indices = list(range(len(self.cases)))
        if self.family.conditional:
            return [class_indices]
        return [[index] for index in class_indices]


class GeneratorClass(Record):
    """A class that a generator learned, with the number and the width of its training patches."""

    label: str
    patches: int
    patch_um: float | None
    patients: int | None = None  # behind those patches; None if no table said who they are


class GeneratorDetails(Record):
    """The details in a generator's manifest."""

    classes: list[GeneratorClass]


@dataclass(frozen=True)
class TrainedGenerator:
    """A typed view of a generator's artifact."""

    artifact: Artifact
    job: GeneratorJob
    classes: list[GeneratorClass]

    @classmethod
    def from_artifact(cls, artifact: Artifact) -> "TrainedGenerator":
        """Read a generator from its artifact."""
        return cls(artifact, artifact.settings_as(GeneratorJob), artifact.details_as(GeneratorDetails).classes)

    @classmethod
    def open(cls, path: Path | str) -> "TrainedGenerator":
        """Open the generator in a folder."""
        return cls.from_artifact(Artifact.open(path, GENERATOR_KIND))

    @property
    def settings(self) -> GanSettings:
        """The settings that the generator was trained with."""
        return self.job.gan

    def load_network(self, generator_class: GeneratorClass, device: str) -> tuple[BaseGenerator, int]:
        """Return the network that generates a class, and the index of the class within that network."""
        class_index = self.classes.index(generator_class)
        class_indices = next(indices for indices in self.job.classes_by_network if class_index in indices)
        network = self.job.family.trainer.generator_type(self.settings, len(class_indices))
        network.load_state_dict(load_state(network_file(self.artifact.path, class_indices)))
        return network.to(device), class_indices.index(class_index)


def network_file(folder: Path, class_indices: list[int]) -> Path:
    """Return the path of the weights of the network that learns these classes."""
    return folder / f"generator-{class_indices[0]}.safetensors"


def seed_for_labels(seed: int, labels: str | list[str]) -> int:
    """Derive from a task's seed one for a label, or for a network's labels, which no other label affects."""
    return int(digest(seed, labels)[:12], 16)
