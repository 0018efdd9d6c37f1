"""A synthetic set that the user brings, checked against the real patches that are to follow it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from wsi_ipf.core.errors import raise_if_problems
from wsi_ipf.core.listing import join_names
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.uniformity import pretraining_problems
from wsi_ipf.pathology.synthesis.verdicts import AuditVerdict, verdict_of
from wsi_ipf.workflow.artifacts import Artifact


@dataclass(frozen=True)
class ReceivedSet:
    artifact: Artifact
    view: View  # without the excluded labels
    class_of_label: dict[str, str]
    verdict: AuditVerdict  # that it arrived with

    @classmethod
    def open(cls, path: Path | str, classes: Classes, exclude: Sequence[str] = ()) -> "ReceivedSet":
        artifact = Artifact.open(path, "store")
        store = Store.from_artifact(artifact)
        labels = {entry.label for entry in store.view().entries}
        together = Classes(positive=classes.positive, negative=(*classes.negative, f"non-{classes.positive}"))
        placed = classes if classes.is_multiclass else together
        excluded = Classes(positive="", negative=tuple(exclude))
        used = [label for label in sorted(labels) if placed.includes(label) and not excluded.includes(label)]
        class_of_label = {label: classes.class_name(label) for label in used}
        problems = []
        if "" in labels:
            problems.append("it has patches without a label; tile them from a table, or from an ImageFolder")
        elif foreign := sorted(label for label in labels - class_of_label.keys() if not excluded.includes(label)):
            problems.append(
                f"it has patches labelled {join_names(foreign)}, where the classes are {' and '.join(classes.roles)}; "
                "rename them in the set's table and tile that again, or --exclude them"
            )
        elif set(class_of_label.values()) != set(classes.names):
            needed = "every class" if classes.is_multiclass else "both classes"
            problems.append(
                f"pretraining needs {needed}, and it has only {join_names(sorted(labels))}; sample the rest"
            )
        raise_if_problems(problems, path)
        return cls(artifact, store.view().where(lambda e: e.label in class_of_label), class_of_label, verdict_of(store))

    def require_compatible(self, real: View) -> None:
        raise_if_problems(pretraining_problems(self.view, real.patch_um), self.artifact.path)
