"""Arms that fine-tune a backbone. They share their seeds, and differ only in what they are pretrained on."""

from wsi_ipf.pathology.study.arms.arm import Arm

REAL = Arm(
    "real",
    "fine-tuned on real patches",
    lambda fold: fold.finetuned(),
    precedence=20,
    presets=("quick", "standard", "paper"),
)
GAN = Arm(
    "gan",
    "pretrained on synthetic patches that no held-out case shaped, then fine-tuned",
    lambda fold: fold.finetuned(fold.pretrained_on(fold.synthetic())),
    precedence=10,
    presets=("quick", "standard", "paper"),
    compared_with=("real-long", "real"),
    synthetic=True,
)
REAL_LONG = Arm(
    "real-long",
    "as gan, step for step, but pretrained on real patches",
    lambda fold: fold.finetuned(fold.pretrained_on_real()),
    precedence=30,
    presets=("standard",),
    compared_with=("real",),
)
POOLED_GAN = Arm(
    "pooled-gan",
    "as gan, but leaking: its generators saw the held-out cases, so its figures are no estimate of accuracy",
    lambda fold: fold.finetuned(fold.pretrained_on(fold.synthetic_of_all_cases())),
    precedence=90,
    compared_with=("gan",),
    synthetic=True,
    leaks=True,
)
