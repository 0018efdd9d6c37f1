"""A view's cases, as the leak guard takes them."""

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.listing import in_a_list
from wsi_ipf.experiment.guard import unchecked_marks
from wsi_ipf.experiment.marks import RECEIVED_SET
from wsi_ipf.pathology.store import View
from wsi_ipf.workflow.lineage import Lineage


def patients_in(view: View) -> list[tuple[str, Lineage]]:
    """Refuses synthetic patches."""
    require_real(view)
    return [(case, part.lineage) for case, part in view.by_case().items()]


def received_set_marks(synthetic: View, real: View) -> tuple[str, ...]:
    """Return the mark for a set whose patients the guard cannot recognise, unless they are among those of `real`."""
    sources = {source for entry in real.entries for source in entry.sources}
    # A slide is a patient's own image. Files of patches that came with no lineage may be another program's drawings.
    inherited = synthetic.as_store().inherited
    for name in {entry.inherited for entry in synthetic.entries if entry.kind != "slide"}:
        behind = inherited[name] if name else Lineage()
        if unchecked_marks(behind) and not (behind.sources and behind.sources <= sources):
            return (RECEIVED_SET,)
    return ()


def require_real(view: View) -> None:
    if synthetic := sorted({entry.case for entry in view.entries if entry.synthetic}):
        raise InputError(
            f"These cases hold synthetic patches, which are never scored as patients: {in_a_list(synthetic)}. "
            "Remove them; `train --pretrain` is the place for synthetic patches."
        )
