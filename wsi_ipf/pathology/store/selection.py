"""The patches that a task reads."""

from collections.abc import Collection

from wsi_ipf.core.digests import case_digest
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.workflow.artifacts import Artifact


def digests_of(cases: Collection[str]) -> tuple[str, ...]:
    """Settings name cases by digest, so that a model that is handed on lists no ids."""
    return tuple(sorted(map(case_digest, cases)))


def view_of(store: Artifact, cases: Collection[str] | None) -> View:
    """The patches of the cases with these digests, or all."""
    view, wanted = Store.of(store).view(), set(cases or ())
    return view if cases is None else view.where(lambda entry: case_digest(entry.case) in wanted)
