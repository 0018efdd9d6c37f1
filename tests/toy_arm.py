"""A whole arm: attention over the colours of a case's patches, which no built-in arm combines."""

from wsi_ipf.pathology.study.arms import Arm

TOY = Arm(
    "toy",
    "attention over the tints of a case's patches",
    lambda fold: fold.frozen_head("attention"),
    presets=("quick",),
    control_for="tint",
    scores_patches=False,
)
