"""How well and how fast the leak guard finds near copies.

    python benchmarks/near_copies.py patches TABLE...   cohort tables of ready-made patches
    python benchmarks/near_copies.py slides [FILE...]   slides of different tissue, besides eight drawn lungs
    python benchmarks/near_copies.py scale              drawn images: 31,000 patches, then 500 slides
    python benchmarks/near_copies.py features           drawn feature files: 500, 1,000 and 4,000

Times are CPU seconds on one thread.
"""

import argparse
import json
import resource
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import cv2
import numpy as np

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.threads import ThreadPool
from wsi_ipf.experiment.leak_guard import require_distinct_patients, require_held_out
from wsi_ipf.pathology.cohort.table import read_cohort
from wsi_ipf.pathology.demo.slides import draw_lung
from wsi_ipf.pathology.slides.canvas import SlideCanvas, resize_pixels
from wsi_ipf.pathology.slides.formats import open_slide
from wsi_ipf.pathology.slides.image_reader import read_image
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.near_duplicates import search
from wsi_ipf.workflow.near_duplicates.fingerprints import patch_fingerprint, slide_fingerprint
from wsi_ipf.workflow.near_duplicates.search import FingerprintIndex, PairSimilarity
from wsi_ipf.workflow.near_duplicates.sketches import sketch_features

Alteration = Callable[[Pixels], Pixels]
Fingerprinter = Callable[[Pixels], str | None]


def compress(pixels: Pixels) -> Pixels:
    """Pass an image through JPEG at quality 40."""
    _, jpeg = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 40])
    return cv2.imdecode(jpeg, cv2.IMREAD_COLOR)


def with_gamma(pixels: Pixels, gamma: float | tuple[float, float, float]) -> Pixels:
    """Apply one gamma to all channels, or one to each."""
    return (255 * (pixels / np.float32(255)) ** np.float32(gamma)).astype(np.uint8)


def restain(pixels: Pixels) -> Pixels:
    """Change an image's hue, as another stain would."""
    return with_gamma(pixels, (1.4, 0.7, 1.1))


def crop(pixels: Pixels, width_share: float, height_share: float) -> Pixels:
    """Return the bottom left part of an image."""
    height, width = pixels.shape[:2]
    return pixels[-round(height_share * height) :, : round(width_share * width)]


def zoom(pixels: Pixels, factor: float) -> Pixels:
    """Resize an image by a factor."""
    return resize_pixels(pixels, round(pixels.shape[1] * factor), round(pixels.shape[0] * factor))


def rotate(pixels: Pixels, degrees: float, margin: float = 0) -> Pixels:
    """Rotate an image on white, with a margin that is a share of its longer side."""
    height, width = pixels.shape[:2]
    pad = round(margin * max(height, width))
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1) + np.array([0, 0, pad])
    return cv2.warpAffine(pixels, matrix, (width + 2 * pad, height + 2 * pad), borderValue=(255, 255, 255))


def shift(pixels: Pixels, share: float) -> Pixels:
    """Shift an image cyclically, so that what comes into view has nothing to do with what lies beside it."""
    return np.roll(pixels, (round(share * len(pixels) / 2), round(share * len(pixels))), (0, 1))


PATCH_ALTERATIONS: dict[str, Alteration] = {
    "flipped": np.fliplr,
    "quarter turn, JPEG 40": lambda pixels: compress(np.rot90(pixels)),
    "half the size": lambda pixels: zoom(pixels, 0.5),
    "restained": restain,
    "turned 7 degrees": lambda pixels: rotate(pixels, 7),
    "shifted 2%": lambda pixels: shift(pixels, 0.02),
    "shifted 20%": lambda pixels: shift(pixels, 0.2),
    "cropped to 90%": lambda pixels: crop(pixels, 0.9, 0.9),
    "cropped to 80%": lambda pixels: crop(pixels, 0.8, 0.8),
    "cropped to 70%": lambda pixels: crop(pixels, 0.7, 0.7),
    "cropped to 85%, flipped, restained, JPEG 40": lambda pixels: compress(
        restain(np.flipud(crop(pixels, 0.85, 0.85)))
    ),
}
SLIDE_ALTERATIONS: dict[str, Alteration] = {
    "flipped, quarter turn": lambda pixels: np.rot90(np.fliplr(pixels)),
    "turned 3 degrees": lambda pixels: rotate(pixels, 3),
    "turned 37 degrees, on more glass": lambda pixels: rotate(pixels, 37, margin=0.2),
    "0.45 of the size, JPEG 40": lambda pixels: compress(zoom(pixels, 0.45)),
    "gamma 0.45": lambda pixels: with_gamma(pixels, 0.45),
    "gamma 2.2": lambda pixels: with_gamma(pixels, 2.2),
    "restained": restain,
    "cropped to 90%": lambda pixels: crop(pixels, 0.9, 0.9),
    "one half": lambda pixels: crop(pixels, 0.5, 1),
    "flipped, turned, resized, restained, JPEG 40": lambda pixels: compress(
        restain(zoom(rotate(np.flipud(pixels), -8, margin=0.05), 0.7))
    ),
}


def report_false_matches(cases: Mapping[str, str], names: Mapping[str, str]) -> None:
    """Print how many images of different cases are taken for copies, and the closest pairs.

    Every candidate pair is compared, not only each image's best.

    Args:
        cases: Each image's case, by its fingerprint.
        names: Each image's name, by its fingerprint.
    """
    index = FingerprintIndex(cases)
    _, groups = np.unique([cases[fingerprint] for fingerprint in index.fingerprints], return_inverse=True)
    with mock.patch.object(search, "CANDIDATES_PER_QUERY", len(cases)):
        pairs = [
            (candidate.compare(), names[candidate.query], names[candidate.indexed])
            for candidate in index.find_candidates(index, groups)
        ]
    refused = sum(similarity.is_copy for similarity, _, _ in pairs)
    print(f"{len(cases)} images, {len(pairs)} leads between cases, {refused} refused. The closest:")
    pairs.sort(key=lambda pair: pair[0].conflict - pair[0].correlation)
    for similarity, first, second in pairs[:4]:
        print(f"  likeness {similarity.correlation:.2f}, conflict {similarity.conflict:.2f}: {first} and {second}")


def report_copies_found(
    index: FingerprintIndex, images: list[Pixels], fingerprint: Fingerprinter, alterations: Mapping[str, Alteration]
) -> None:
    """Print, for each alteration, how many altered images are matched with their originals in the index."""
    originals = [fingerprint(image) for image in images]
    for name, alter in alterations.items():
        correlations = []
        for image, original in zip(images, originals, strict=True):
            copy = fingerprint(np.ascontiguousarray(alter(image)))
            candidates = index.find_candidates(FingerprintIndex([copy] if copy else []))
            similarities = [candidate.compare() for candidate in candidates if candidate.indexed == original]
            best = max(similarities, default=PairSimilarity())
            if best.is_copy:
                correlations.append(best.correlation)
        median = np.median(correlations) if correlations else 0
        print(f"  {name}: {len(correlations)} of {len(images)} found; median likeness {median:.2f}")


def report_patches(tables: list[Path]) -> None:
    """Search the tables' patches for each other, and for altered copies of about 300 of them."""
    rows = [(f"{table}: {row.case}", row.path) for table in tables for row in read_cohort(table)[0]]
    cases = {}
    names = {}
    for case, path in rows:
        fingerprint = patch_fingerprint(read_image(path)[0])
        if fingerprint:
            cases[fingerprint] = case
            names[fingerprint] = str(path)
    report_false_matches(cases, names)
    sample = [read_image(path)[0] for _, path in rows[5 :: max(1, len(rows) // 300)]]
    report_copies_found(FingerprintIndex(cases), sample, patch_fingerprint, PATCH_ALTERATIONS)


def read_overview(path: Path) -> Pixels:
    """Read a whole slide, at most 1,600 px on its longer side."""
    with open_slide(path) as slide, ThreadPool(1) as workers:
        downsample = max(1, max(slide.width, slide.height) / 1600)
        return SlideCanvas(slide, downsample).overview(downsample, workers)[0]


def report_slides(paths: list[Path]) -> None:
    """Search the slides and eight drawn lungs for each other, and for altered copies."""
    images = {path.name: read_overview(path) for path in paths}
    for seed in range(8):
        images[f"drawn lung {seed}"] = zoom(draw_lung(seed % 2 == 0, seed)[0], 0.25)
    names = {}
    for name, image in images.items():
        fingerprint = slide_fingerprint(image)
        if fingerprint:
            names[fingerprint] = name
    report_false_matches(cases=names, names=names)
    report_copies_found(FingerprintIndex(names), list(images.values()), slide_fingerprint, SLIDE_ALTERATIONS)


@contextmanager
def timed(description: str) -> Iterator[None]:
    """Print the CPU time of a block."""
    started = time.process_time()
    yield
    print(f"  {description}: {time.process_time() - started:.2f} s")


def draw_mottle(seed: int, side: int, margin: int) -> Pixels:
    """Draw a square of grey mottle, with a margin of glass. Both lengths are in pixels."""
    noise = np.random.default_rng(seed).integers(60, 220, (side // 3, side // 3, 1), np.uint8).repeat(3, axis=2)
    tissue = cv2.resize(noise, (side, side), interpolation=cv2.INTER_CUBIC)
    return cv2.copyMakeBorder(tissue, margin, margin, margin, margin, cv2.BORDER_CONSTANT, value=(243, 243, 243))


def report_scale(
    fingerprint: Fingerprinter, alterations: Mapping[str, Alteration], *, count: int, side: int, margin: int
) -> None:
    """Time the leak guard on `count` drawn images of 100 cases, and search them for altered copies of 50."""
    fingerprints = [fingerprint(draw_mottle(seed, side, margin)) or "" for seed in range(count)]
    cases = [(str(case), Lineage(fingerprints=frozenset(fingerprints[case::100]))) for case in range(100)]
    text = json.dumps(Lineage.union(lineage for _, lineage in cases[20:]).to_json())
    print(f"{count:,} images of 100 cases. A fold's fingerprints take {len(text) / 1e6:.1f} MB.")
    with timed("the check before a study"):
        require_distinct_patients(cases)
    with timed("reading them"):
        training = Lineage.from_json(json.loads(text))
    with timed("the guard of a scoring task"):
        require_held_out(training, cases[:20])
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")
    sample = [draw_mottle(seed, side, margin) for seed in range(50)]
    report_copies_found(FingerprintIndex(fingerprints), sample, fingerprint, alterations)


def report_feature_files(counts: Sequence[int]) -> None:
    """Time the check before a study on drawn feature files, which all have the same shape."""
    rng = np.random.default_rng(0)
    sketches = [sketch_features(rng.standard_normal((200, 64), np.float32)) for _ in range(max(counts))]
    for count in counts:
        with timed(f"the check before a study of {count:,} feature files"):
            require_distinct_patients((str(case), Lineage(sketches=sketches[case])) for case in range(count))


def main() -> None:
    """Run one of the benchmarks."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["patches", "slides", "scale", "features"])
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--patches", type=int, default=31_000, help="how many `scale` draws")
    options = parser.parse_args()
    cv2.setNumThreads(1)
    if options.what == "patches":
        report_patches(options.files)
    elif options.what == "slides":
        report_slides(options.files)
    elif options.what == "features":
        report_feature_files([500, 1000, 4000])
    else:
        report_scale(patch_fingerprint, PATCH_ALTERATIONS, count=options.patches, side=72, margin=0)
        report_scale(slide_fingerprint, SLIDE_ALTERATIONS, count=500, side=300, margin=40)


if __name__ == "__main__":
    main()
