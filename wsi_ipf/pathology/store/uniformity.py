"""Checking that patches which are learned together were cut alike."""

from wsi_ipf.pathology.store import View


def training_problems(view: View) -> list[str]:
    """Differences in how slides were cut, which a network could learn in place of the disease."""
    problems = []
    if {True, False} <= {entry.in_regions for entry in view.entries}:
        problems.append("only some slides were cut inside regions; give regions for all or for none")
    if view.patch_um is None and (widths := [entry.patch_um for entry in view.entries if entry.patch_um]):
        problems.append(f"its patches are from {min(widths)} to {max(widths)} µm wide; tile with --patch-um")
    return problems
