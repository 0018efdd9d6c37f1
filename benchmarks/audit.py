"""Whether the audit passes and fails for the right reasons: python benchmarks/audit.py COHORT [--size PX]

COHORT lists ready-made real patches. Half of its cases stand for the training store, and the other half's patches are
audited as they are, blurred, and ten of them repeated. Then changed copies are sought among all its patches.
"""

import argparse
import io
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

import wsi_ipf
from wsi_ipf.core.tables import write_csv
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.synthesis.audit.metrics import CopyFinder
from wsi_ipf.workflow.devices import default_device

AUDITED, PLANTED = 150, 125  # patches of each label, and copies of each kind
RANDOM = np.random.default_rng(1)
Images = Sequence[Image.Image]


def cropped(image: Image.Image, across: float, down: float) -> Image.Image:
    width, height = image.width * across, image.height * down
    x, y = RANDOM.uniform(0, image.width - width), RANDOM.uniform(0, image.height - height)
    return image.resize(image.size, Image.Resampling.BILINEAR, box=(x, y, x + width, y + height))


def shifted(image: Image.Image, share: float) -> Image.Image:
    step = round(share * image.width)
    return Image.fromarray(np.pad(np.asarray(image), ((step, 0), (step, 0), (0, 0)), "reflect")[:-step, :-step])


def degraded(image: Image.Image) -> Image.Image:
    ImageEnhance.Contrast(image).enhance(0.7).save(content := io.BytesIO(), "jpeg", quality=40)
    return Image.open(content)


CHANGES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "paler, as JPEG": degraded,
    "shifted by 5% both ways": lambda image: shifted(image, 0.05),
    "shifted by 25% both ways": lambda image: shifted(image, 0.25),
    "cropped to 80%, paler, as JPEG": lambda image: degraded(cropped(image, 0.8, 0.8)),
    "cropped to 65%": lambda image: cropped(image, 0.65, 0.65),
    "cropped to 50%": lambda image: cropped(image, 0.5, 0.5),
    "cropped to 70% by 88%": lambda image: cropped(image, 0.7, 0.88),
    "turned by any angle, cropped to 80%": lambda image: cropped(
        image.rotate(RANDOM.uniform(0, 90), Image.Resampling.BILINEAR), 0.8, 0.8
    ),
}


def stored(folder: Path, rows: Sequence[tuple[str, str, Image.Image]]) -> Store:
    """From case, label and image."""
    folder.mkdir()
    for number, (*_, image) in enumerate(rows):
        image.save(folder / f"{number}.png", compress_level=0)
    listed = [(case, label, f"{number}.png") for number, (case, label, _) in enumerate(rows)]
    write_csv(folder / "cohort.csv", ("case", "label", "path"), listed)
    return wsi_ipf.tile(folder / "cohort.csv", folder / "store", size=rows[0][2].width).store


def as_set(folder: Path, images: Mapping[str, Images]) -> Store:
    return stored(folder, [(label, label, image) for label, found in images.items() for image in found])


def images_of(view: View) -> Images:
    return [Image.fromarray(patch) for patch in view.patches()]


def likeness(everyone: View, root: Path) -> None:
    seen = set(sorted(everyone.by_case())[::2])
    training = everyone.where(lambda entry: entry.case in seen)
    rows = [(row.case, row.label, image) for row, image in zip(training.rows(), images_of(training), strict=True)]
    others = everyone.where(lambda entry: entry.case not in seen)
    unseen = {
        label: images_of(others.where(lambda entry, label=label: entry.label == label).sample_balanced(AUDITED))
        for label in sorted({entry.label for entry in others.entries})
    }
    blur = ImageFilter.GaussianBlur(1.5 * everyone.size / 64)
    sets = {
        "unseen": unseen,
        "blurred": {label: [image.filter(blur) for image in found] for label, found in unseen.items()},
        "repeated": {label: list(found[:: len(found) // 10][:10]) * (AUDITED // 10) for label, found in unseen.items()},
    }
    first, *rest = (as_set(root / name, images).path for name, images in sets.items())
    audit = wsi_ipf.audit_synthetic(first, stored(root / "training", rows).path, root / "audit", compare=rest)
    for label, figures in audit.items():
        for name, found in zip(sets, (figures, *figures["compared"].values()), strict=True):
            print(
                f"{label}, {name}: kernel distance {found['kernel_distance']:.1f}, "
                f"precision {found['precision']:.2f} ({found['real']['precision']:.2f}), "
                f"recall {found['recall']:.2f} ({found['real']['recall']:.2f}), "
                f"{found['copies']} copies in {found['patches']}, {found['failures'] or 'passed'}",
                flush=True,
            )


def copies(everyone: View, root: Path) -> None:
    planted = [
        change(image).transpose(RANDOM.integers(7))
        for change in CHANGES.values()
        for image in images_of(everyone.take(RANDOM.choice(len(everyone), PLANTED, replace=False).tolist()))
    ]
    view = as_set(root / "planted", {"all": planted}).view()
    started = time.process_time()
    found = CopyFinder({"all": everyone}, {}, everyone.size, default_device()).find("all", view)
    print(f"{len(view)} against {len(everyone)} patches: {time.process_time() - started:.0f} CPU seconds")
    for name, search in found._asdict().items():
        print(f"{name}: other cases come to {search.unseen.max():.2f}, and copies count from {search.threshold:.2f}")
    for name, caught in zip(CHANGES, found.copied.view(len(CHANGES), -1), strict=True):
        print(f"{name}: {caught.double().mean():.0%} caught")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("--size", type=int, default=64)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        everyone = wsi_ipf.tile(options.cohort, Path(folder) / "store", size=options.size).store.view()
        copies(everyone, Path(folder))
        likeness(everyone, Path(folder))


if __name__ == "__main__":
    main()
