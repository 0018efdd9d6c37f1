"""The sets of patches that an audit compares, and the checks that they can be compared."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gan.quality import MIN_SET
from wsi_ipf.core.errors import LeakError, refuse
from wsi_ipf.core.listing import in_a_list
from wsi_ipf.core.names import canonical
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.audit_record import Searched
from wsi_ipf.pathology.store.uniformity import oversized_problems
from wsi_ipf.pathology.store.views import same_scale
from wsi_ipf.pathology.synthesis.generators import UNLABELLED
from wsi_ipf.workflow.lineage import Lineage

ByLabel = Mapping[str, View]


class RealPatches(NamedTuple):
    training: ByLabel
    held_out: ByLabel


class SyntheticSet(NamedTuple):
    name: str
    labels: ByLabel
    searched: Searched


def by_label(view: View, name_of: Callable[[str], str | None]) -> dict[str, View]:
    """Labels to which `name_of` gives no name are left out."""
    members = defaultdict(set)
    for label in {entry.label for entry in view.entries}:
        if name := name_of(label or UNLABELLED):
            members[name].add(label)

    def holding(labels: set[str]) -> View:
        return view.where(lambda entry: entry.label in labels)

    return {name: holding(labels) for name, labels in sorted(members.items())}


def spelt_as(training: ByLabel) -> Callable[[str], str]:
    known = {canonical(label): label for label in training}
    return lambda label: known.get(canonical(label), label)


def family_of(store: Store) -> str | None:
    """Of the generators that drew it. Patches that were tiled from files do not say."""
    return store.facts(store.view().entries[0]).get("model")


def shaped_by(synthetic: View) -> Lineage:
    return synthetic.where(lambda entry: entry.synthetic).inherited


def searched_in(real: View, synthetic: View, received: bool) -> Searched:
    """`received` decides for a set that does not record what its generators saw."""
    seen = shaped_by(synthetic).sources
    if not seen:
        return "other images" if received else "presumed training images"
    return "training images" if seen <= real.lineage.sources else "other images"


def require_comparable(synthetic: View, labels: ByLabel, real: RealPatches) -> None:
    refuse(oversized_problems(synthetic), synthetic.path)
    everyone = View.joined(list(real.training.values()))
    problems = _label_problems(labels, real, everyone)
    seen, given = shaped_by(synthetic), everyone.lineage
    if seen.anonymous().match(given) and not seen.sources <= given.sources:
        problems.append(
            f"{everyone.path} holds only some of the images that its generators saw, so copies would be missed; "
            "give --train the whole training store"
        )
    if any(entry.synthetic for view in (everyone, *real.held_out.values()) for entry in view.entries):
        problems.append("--train and --held-out must hold real patches only")
    widths = [view.patch_um for view in (synthetic, everyone, *real.held_out.values()) if view.patch_um]
    if widths and not same_scale(min(widths), max(widths)):
        problems.append(
            f"the stores' patches are from {min(widths)} to {max(widths)} µm wide; tile the real ones to match"
        )
    refuse(problems, synthetic.path)
    for view in real.held_out.values():
        if Lineage.union([given, seen]).match(view.lineage):
            raise LeakError(
                f"{view.path}: shares cases or images with {everyone.path}, or with what the generators saw. "
                "Hold cases out with `cohort split`."
            )


def _label_problems(labels: ByLabel, real: RealPatches, everyone: View) -> list[str]:
    problems = []
    if foreign := [label for label in labels if label not in real.training]:
        problems.append(
            f"it has patches labelled {in_a_list(foreign)}, and {everyone.path} has only {', '.join(real.training)}; "
            "give --train a store with the same labels, or rename them in the set's table and tile that again"
        )
    for label in sorted(labels.keys() & real.training.keys()):
        if min(len(labels[label]), len(real.training[label])) < MIN_SET:
            problems.append(f"{label} needs at least {MIN_SET} synthetic and {MIN_SET} training patches")
        elif len(everyone.by_case()) < 2 and len(real.held_out.get(label, ())) < MIN_SET:
            problems.append(f"with one training case, nothing shows how near unseen {label} comes; give --held-out")
    return problems
