"""A synthetic set that the user brings, checked against the real patches that are to follow it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from wsi_ipf.core.errors import InputError, raise_if_problems
from wsi_ipf.core.names import join_names
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.uniformity import pretraining_problems
from wsi_ipf.pathology.synthesis.verdicts import AuditVerdict, verdict_of
from wsi_ipf.workflow.artifacts import Artifact, artifact_kind
from wsi_ipf.workflow.lineage import Lineage


@dataclass(frozen=True)
class ReceivedSet:
    """A synthetic store that the user gave to learn from, with its labels assigned to the classes.

    Attributes:
        artifact: The store.
        view: Its patches, without those of excluded labels.
        class_of_label: The class of each label in the view.
        verdict: The verdict of the audits that the set arrived with.
    """

    artifact: Artifact
    view: View
    class_of_label: dict[str, str]
    verdict: AuditVerdict

    @classmethod
    def open(cls, path: Path | str, classes: Classes, exclude: Sequence[str] = ()) -> "ReceivedSet":
        """Open a synthetic store, and assign its labels to the classes.

        Args:
            path: The store's folder.
            classes: The classes that the model is to tell apart.
            exclude: The labels whose patches are left out.

        Raises:
            InputError: A patch has no label, a label belongs to no class, or a class has no patches.
        """
        if artifact_kind(Path(path)) == "export":
            raise InputError(f"{path}: is an export. Make a store of it first: wsi-ipf tile {path} -o STORE")
        artifact = Artifact.open(path, "store")
        store = Store.from_artifact(artifact)
        labels = {entry.label for entry in store.view().entries}
        excluded = Classes(positive="", negative=tuple(exclude))
        wanted = [label for label in sorted(labels) if not excluded.includes(label)]
        accepted = with_merged_negative_label(classes)
        class_of_label = {label: classes.class_name(label) for label in wanted if accepted.includes(label)}
        unknown = [label for label in wanted if label not in class_of_label]

        problems = []
        if "" in labels:
            problems.append("it has patches without a label; tile them from a table, or from an ImageFolder")
        elif unknown:
            problems.append(
                f"it has patches labelled {join_names(unknown)}, where the classes are {' and '.join(classes.roles)}; "
                "rename them, or delete their rows, in the set's cohort.csv, and tile that into a new store"
            )
        elif set(class_of_label.values()) != set(classes.names):
            needed = "every class" if classes.is_multiclass else "both classes"
            problems.append(f"a model needs {needed}, and it has only {join_names(sorted(labels))}; sample the rest")
        raise_if_problems(problems, path)
        view = store.view().where(lambda entry: entry.label in class_of_label)
        return cls(artifact, view, class_of_label, verdict_of(store))

    @cached_property
    def lineage(self) -> Lineage:
        """The lineage of the patients behind its patches."""
        return self.view.lineage

    @property
    def senders_verdict(self) -> AuditVerdict:
        """The verdict of its audits against its own training patches. Against another lab's, the stain may fail it."""
        audits = [
            audit
            for audit in self.verdict.audits
            if all(metrics.searched == "training images" for metrics in audit.labels.values())
        ]
        return AuditVerdict(audits=audits)

    def by_class(self, classes: Classes) -> list[View]:
        """Return the patches of each class, in the order of `classes.names`."""
        return self.split_by_class(self.view, self.class_of_label, classes)

    @staticmethod
    def split_by_class(view: View, class_of_label: Mapping[str, str], classes: Classes) -> list[View]:
        """Split a set's patches by class, in the order of `classes.names`. Labels without a class are left out."""

        def select(name: str) -> View:
            return view.where(lambda entry: class_of_label.get(entry.label) == name)

        return [select(name) for name in classes.names]

    def require_compatible(self, real: View) -> None:
        """Raise `InputError` unless one model can learn from this set and from the real patches."""
        raise_if_problems(pretraining_problems(self.view, real.patch_um), self.artifact.path)


def with_merged_negative_label(classes: Classes) -> Classes:
    """Return the classes with a label such as `non-IPF` among the negative ones, unless they are multiclass."""
    if classes.is_multiclass:
        return classes
    return Classes(positive=classes.positive, negative=(*classes.negative, f"non-{classes.positive}"))
