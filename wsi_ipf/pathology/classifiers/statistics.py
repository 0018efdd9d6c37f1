"""Class statistics on disk: those that a final model keeps, and those that a task takes of a synthetic set.

A discriminant learns from other labs through such files, which are among the inputs of the task that fits it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from classify.backbones import Encoder
from classify.discriminant import ClassStatistics, OtherCohort, classes_differ
from wsi_ipf.core.digests import pixel_digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.experiment.backbones import BackboneSettings
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.pathology.classifiers.features import encode
from wsi_ipf.pathology.classifiers.model import MODEL_KIND, FeatureJob, ModelJob, OtherLab, SavedModel
from wsi_ipf.pathology.cost import CostModel
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.cases import group_by_patients
from wsi_ipf.pathology.synthesis.received_set import ReceivedSet
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.devices import ComputeConfig
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import Cost, Step, Task, TaskContext, TaskResult
from wsi_ipf.workflow.training import load_state, save_state

STATISTICS = "statistics.safetensors"
FEATURES = "features"  # this and the next say what the statistics in that file are of
HUE = "hue"
SET_PATCHES = 500  # of each class; more would take longer to encode, and add next to nothing

OtherLabInputs = Sequence[tuple[OtherLab, Task | Artifact]]  # each with the input that holds its statistics


def save_statistics(statistics: Mapping[str, ClassStatistics], folder: Path) -> None:
    """Write statistics into an artifact's folder, with a digest that shows any damage on their way to another lab."""
    states = {name: values._asdict() for name, values in statistics.items()}
    save_state({"statistics": states, "digest": _statistics_digest(statistics)}, folder / STATISTICS)


def load_statistics(folder: Path) -> dict[str, ClassStatistics]:
    """Read an artifact's statistics of `FEATURES` and any of `HUE`. Raises `InputError` if they are lost or damaged."""
    state = load_state(folder / STATISTICS)
    statistics = {name: ClassStatistics(**values) for name, values in state["statistics"].items()}
    if _statistics_digest(statistics) != state["digest"]:
        raise InputError(f"{folder / STATISTICS}: has changed since it was written. Restore it.")
    return statistics


def _statistics_digest(statistics: Mapping[str, ClassStatistics]) -> str:
    values = torch.cat([tensor.flatten() for tensors in statistics.values() for tensor in tensors])
    return pixel_digest(values.view(torch.uint8).numpy())


def other_lab_input(index: int) -> str:
    """Return the name of the task's input that holds the statistics of `ModelJob.other_labs[index]`."""
    return f"other-lab-{index + 1}"


def read_other_cohorts(job: ModelJob, inputs: Mapping[str, Artifact]) -> list[OtherCohort]:
    """Return the other labs' cohorts that a job learns from, with their classes in the job's order."""
    cohorts = []
    for index, lab in enumerate(job.other_labs):
        source = inputs[other_lab_input(index)]
        saved = load_statistics(source.path)[FEATURES]
        cases = torch.tensor(lab.cases, dtype=torch.float64)
        statistics = saved._replace(cases=cases, means=saved.means[list(lab.rows)])
        is_usable = not lab.synthetic or source.details["classes_differ"]
        cohorts.append(OtherCohort(statistics, lab.synthetic, lab.share_of_own, is_usable))
    return cohorts


def statistics_lineage(source: Artifact) -> Lineage:
    """Return the lineage of the cases behind an artifact's statistics. A model's are of its own lab's cases alone."""
    own = SavedModel.from_artifact(source).training.own_lineage if source.kind == MODEL_KIND else None
    return Lineage.from_json(own) if own else source.lineage


class SetStatisticsJob(FeatureJob):
    """The settings of a task that encodes a synthetic set, and keeps its class statistics."""

    backbone: BackboneSettings
    classes: Classes
    class_of_label: Mapping[str, str]


def set_statistics_task(name: str, synthetic: ReceivedSet, features: Task, classes: Classes) -> Task:
    """Return the task that summarises a synthetic set with the encoder of a task of features."""
    assert isinstance(features.settings, FeatureJob)
    assert features.settings.backbone
    job = SetStatisticsJob(
        backbone=features.settings.backbone, classes=classes, class_of_label=synthetic.class_of_label
    )
    task = Task(name, SET_STATISTICS, job, {"synthetic": synthetic.artifact}, features.run_seed, features.files)
    return replace(task, seed_name=features.name)  # so that an encoder of random weights is the same one


def sample_class(patches: View) -> View:
    """Return the patches of one class that are encoded. Its labels are mixed in the proportions of their patients."""
    groups = group_by_patients(patches)
    if not groups:
        return patches.sample_balanced(SET_PATCHES)
    per_patient = min(SET_PATCHES / sum(count for _, count in groups), *(len(view) / count for view, count in groups))
    return View.concat([view.sample_balanced(max(1, round(per_patient * count))) for view, count in groups])


def _sample_classes(store: Artifact, job: SetStatisticsJob) -> list[View]:
    view = Store.from_artifact(store).view()
    return list(map(sample_class, ReceivedSet.split_by_class(view, job.class_of_label, job.classes)))


def _summarise_set(context: TaskContext, job: SetStatisticsJob) -> TaskResult:
    """Encode a sample of each class. It is one bag, as nothing tells which patient a synthetic patch resembles."""
    samples = _sample_classes(context.inputs["synthetic"], job)
    view = View.concat(samples)
    torch.manual_seed(context.seed)
    encoder = Encoder(job.backbone.encoder, context.files.get("weights"))
    features = encode(encoder, job.side, view, ComputeConfig.for_device(context.device, job.side), context.progress)
    bags = features.split([len(sample) for sample in samples])
    save_statistics({FEATURES: ClassStatistics.from_bags(bags, torch.arange(len(bags)))}, context.folder)
    return TaskResult(view.lineage, {"patches": len(view), "classes_differ": classes_differ(bags)})


def _summary_cost(task: Task, job: SetStatisticsJob, costs: CostModel) -> Cost:
    store = task.inputs["synthetic"]
    assert isinstance(store, Artifact)
    patches = sum(map(len, _sample_classes(store, job)))
    return Cost(seconds=patches * costs.encoding_seconds(job.backbone.encoder))


SET_STATISTICS = Step("set statistics", _summarise_set, version=1, cost=_summary_cost)
