"""Whether the audit passes and fails for the right reasons: python benchmarks/audit.py COHORT [--size PX]

COHORT lists ready-made real patches. Half of its cases stand for the training store, and the other half's patches are
audited as they are, blurred, and ten of them repeated. Then altered copies are sought among all its patches.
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

PATCHES_PER_LABEL = 150
COPIES_PER_ALTERATION = 125
RNG = np.random.default_rng(1)
Images = Sequence[Image.Image]


def random_crop(image: Image.Image, width_share: float, height_share: float) -> Image.Image:
    """Crop the image at a random place, and resize the crop to the image's size."""
    width = image.width * width_share
    height = image.height * height_share
    x = RNG.uniform(0, image.width - width)
    y = RNG.uniform(0, image.height - height)
    return image.resize(image.size, Image.Resampling.BILINEAR, box=(x, y, x + width, y + height))


def shift(image: Image.Image, share: float) -> Image.Image:
    """Shift the image down and right by a share of its width, filling the gap by reflection."""
    step = round(share * image.width)
    padded = np.pad(np.asarray(image), ((step, 0), (step, 0), (0, 0)), "reflect")
    return Image.fromarray(padded[:-step, :-step])


def degrade(image: Image.Image) -> Image.Image:
    """Lower the image's contrast, and compress it as a coarse JPEG."""
    jpeg = io.BytesIO()
    ImageEnhance.Contrast(image).enhance(0.7).save(jpeg, "jpeg", quality=40)
    return Image.open(jpeg)


def rotate(image: Image.Image) -> Image.Image:
    """Rotate the image by a random angle of up to 90 degrees."""
    return image.rotate(RNG.uniform(0, 90), Image.Resampling.BILINEAR)


ALTERATIONS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "paler, as JPEG": degrade,
    "shifted by 5% both ways": lambda image: shift(image, 0.05),
    "shifted by 25% both ways": lambda image: shift(image, 0.25),
    "cropped to 80%, paler, as JPEG": lambda image: degrade(random_crop(image, 0.8, 0.8)),
    "cropped to 65%": lambda image: random_crop(image, 0.65, 0.65),
    "cropped to 50%": lambda image: random_crop(image, 0.5, 0.5),
    "cropped to 70% by 88%": lambda image: random_crop(image, 0.7, 0.88),
    "turned by any angle, cropped to 80%": lambda image: random_crop(rotate(image), 0.8, 0.8),
}


def write_store(folder: Path, rows: Sequence[tuple[str, str, Image.Image]]) -> Store:
    """Make a store from (case, label, image) rows."""
    folder.mkdir()
    table_rows = []
    for index, (case, label, image) in enumerate(rows):
        image.save(folder / f"{index}.png", compress_level=0)
        table_rows.append((case, label, f"{index}.png"))
    write_csv(folder / "cohort.csv", ("case", "label", "path"), table_rows)
    _, _, first_image = rows[0]
    return wsi_ipf.tile(folder / "cohort.csv", folder / "store", size=first_image.width).store


def write_set(folder: Path, images_by_label: Mapping[str, Images]) -> Store:
    """Make a store with one case for each label, like a synthetic set."""
    return write_store(folder, [(label, label, image) for label, images in images_by_label.items() for image in images])


def load_images(view: View) -> Images:
    """Return a view's patches as Pillow images."""
    return [Image.fromarray(patch) for patch in view.patches()]


def report_quality(cohort: View, root: Path) -> None:
    """Audit real patches of unseen cases as they are, blurred and repeated, and print the metrics."""
    training_cases = set(sorted(cohort.by_case())[::2])
    training = cohort.where(lambda entry: entry.case in training_cases)
    rows = [(row.case, row.label, image) for row, image in zip(training.rows(), load_images(training), strict=True)]
    held_out = cohort.where(lambda entry: entry.case not in training_cases)
    blur = ImageFilter.GaussianBlur(1.5 * cohort.size / 64)

    sets: dict[str, dict[str, Images]] = {"unseen": {}, "blurred": {}, "repeated": {}}
    for label in sorted({entry.label for entry in held_out.entries}):
        label_view = held_out.where(lambda entry, label=label: entry.label == label)
        images = load_images(label_view.sample_balanced(PATCHES_PER_LABEL))
        ten_images = list(images[:: len(images) // 10][:10])
        sets["unseen"][label] = images
        sets["blurred"][label] = [image.filter(blur) for image in images]
        sets["repeated"][label] = ten_images * (PATCHES_PER_LABEL // 10)

    first_set, *other_sets = (write_set(root / name, images).path for name, images in sets.items())
    training_store = write_store(root / "training", rows)
    audit = wsi_ipf.audit_synthetic(first_set, training_store.path, root / "audit", compare=other_sets)
    for label, first_metrics in audit.items():
        for name, metrics in zip(sets, (first_metrics, *first_metrics["compared"].values()), strict=True):
            print(
                f"{label}, {name}: kernel distance {metrics['kernel_distance']:.1f}, "
                f"precision {metrics['precision']:.2f} ({metrics['real']['precision']:.2f}), "
                f"recall {metrics['recall']:.2f} ({metrics['real']['recall']:.2f}), "
                f"{metrics['copies']} copies in {metrics['patches']}, {metrics['failures'] or 'passed'}",
                flush=True,
            )


def report_copies(cohort: View, root: Path) -> None:
    """Search the cohort for altered copies of its own patches, and print the share of each kind that is caught."""
    copies = []
    for alter in ALTERATIONS.values():
        indices = RNG.choice(len(cohort), COPIES_PER_ALTERATION, replace=False).tolist()
        copies += [alter(image).transpose(RNG.integers(7)) for image in load_images(cohort.take(indices))]
    view = write_set(root / "planted", {"all": copies}).view()

    started = time.process_time()
    results = CopyFinder({"all": cohort}, {}, cohort.size, default_device()).find("all", view)
    print(f"{len(view)} against {len(cohort)} patches: {time.process_time() - started:.0f} CPU seconds")
    for name, search in results._asdict().items():
        print(f"{name}: other cases come to {search.unseen.max():.2f}, and copies count from {search.threshold:.2f}")
    for name, caught in zip(ALTERATIONS, results.copied.view(len(ALTERATIONS), -1), strict=True):
        print(f"{name}: {caught.double().mean():.0%} caught")


def main() -> None:
    """Tile the cohort, and run both checks on it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("--size", type=int, default=64)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        cohort = wsi_ipf.tile(options.cohort, root / "store", size=options.size).store.view()
        report_copies(cohort, root)
        report_quality(cohort, root)


if __name__ == "__main__":
    main()
