"""Arms that fine-tune a backbone. They share their seeds, and differ only in what they are pretrained on."""

from wsi_ipf.pathology.study.arms.arm import Arm

REAL = Arm(
    "real",
    "fine-tuned on real patches",
    lambda fold: fold.finetuned(),
    plain="a network trained on real patches only",
    precedence=20,
    trains_network=True,
    presets=("quick", "standard", "paper"),
)
GAN = Arm(
    "gan",
    "pretrained on synthetic patches that no held-out case shaped, then fine-tuned",
    lambda fold: fold.finetuned(fold.pretrained_on(fold.synthetic())),
    plain="a network trained first on synthetic patches, then on real ones",
    precedence=10,
    trains_network=True,
    presets=("quick", "standard", "paper"),
    compared_with=("real-long", "real"),
    synthetic=True,
)
REAL_LONG = Arm(
    "real-long",
    "as gan, step for step, but pretrained on real patches",
    lambda fold: fold.finetuned(fold.pretrained_on_real()),
    plain="a network trained on real patches only, for as long as the one with synthetic patches",
    precedence=30,
    trains_network=True,
    presets=("standard",),
    compared_with=("real",),
)
POOLED_GAN = Arm(
    "pooled-gan",
    "as gan, but leaking: its generators saw the held-out cases, so its figures are no estimate of accuracy",
    lambda fold: fold.finetuned(fold.pretrained_on(fold.synthetic_of_all_cases())),
    plain="a network trained first on synthetic patches that were made from all cases, those it is tested on included",
    precedence=90,
    trains_network=True,
    compared_with=("gan",),
    synthetic=True,
    leaks=True,
)
