"""How well and how fast the leak guard finds near copies.

    python benchmarks/near_copies.py patches TABLE...   cohort tables of ready-made patches
    python benchmarks/near_copies.py slides [FILE...]   slides of different tissue, besides eight drawn lungs
    python benchmarks/near_copies.py scale              drawn images: 31,000 patches, then 500 slides

Times are CPU seconds on one thread.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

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

Change = Callable[[Pixels], Pixels]
Fingerprinter = Callable[[Pixels], str | None]


def compressed(pixels: Pixels) -> Pixels:
    return cv2.imdecode(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 40])[1], cv2.IMREAD_COLOR)


def with_gamma(pixels: Pixels, gamma: float | tuple[float, float, float]) -> Pixels:
    return (255 * (pixels / np.float32(255)) ** np.float32(gamma)).astype(np.uint8)


def restained(pixels: Pixels) -> Pixels:
    return with_gamma(pixels, (1.4, 0.7, 1.1))


def cropped(pixels: Pixels, across: float, down: float) -> Pixels:
    height, width = pixels.shape[:2]
    return pixels[-round(down * height) :, : round(across * width)]


def zoomed(pixels: Pixels, factor: float) -> Pixels:
    return resize_pixels(pixels, round(pixels.shape[1] * factor), round(pixels.shape[0] * factor))


def turned(pixels: Pixels, degrees: float, margin: float = 0) -> Pixels:
    height, width = pixels.shape[:2]
    pad = round(margin * max(height, width))
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1) + np.array([0, 0, pad])
    return cv2.warpAffine(pixels, matrix, (width + 2 * pad, height + 2 * pad), borderValue=(255, 255, 255))


def shifted(pixels: Pixels, share: float) -> Pixels:
    """What comes into view has nothing to do with what lies beside it."""
    return np.roll(pixels, (round(share * len(pixels) / 2), round(share * len(pixels))), (0, 1))


PATCH_CHANGES: dict[str, Change] = {
    "flipped": np.fliplr,
    "quarter turn, JPEG 40": lambda pixels: compressed(np.rot90(pixels)),
    "half the size": lambda pixels: zoomed(pixels, 0.5),
    "restained": restained,
    "turned 7 degrees": lambda pixels: turned(pixels, 7),
    "shifted 2%": lambda pixels: shifted(pixels, 0.02),
    "shifted 20%": lambda pixels: shifted(pixels, 0.2),
    "cropped to 90%": lambda pixels: cropped(pixels, 0.9, 0.9),
    "cropped to 80%": lambda pixels: cropped(pixels, 0.8, 0.8),
    "cropped to 70%": lambda pixels: cropped(pixels, 0.7, 0.7),
    "cropped to 85%, flipped, restained, JPEG 40": lambda pixels: compressed(
        restained(np.flipud(cropped(pixels, 0.85, 0.85)))
    ),
}
SLIDE_CHANGES: dict[str, Change] = {
    "flipped, quarter turn": lambda pixels: np.rot90(np.fliplr(pixels)),
    "turned 3 degrees": lambda pixels: turned(pixels, 3),
    "turned 37 degrees, on more glass": lambda pixels: turned(pixels, 37, 0.2),
    "0.45 of the size, JPEG 40": lambda pixels: compressed(zoomed(pixels, 0.45)),
    "gamma 0.45": lambda pixels: with_gamma(pixels, 0.45),
    "gamma 2.2": lambda pixels: with_gamma(pixels, 2.2),
    "restained": restained,
    "cropped to 90%": lambda pixels: cropped(pixels, 0.9, 0.9),
    "one half": lambda pixels: cropped(pixels, 0.5, 1),
    "flipped, turned, resized, restained, JPEG 40": lambda pixels: compressed(
        restained(zoomed(turned(np.flipud(pixels), -8, 0.05), 0.7))
    ),
}


def closest_strangers(cases: Mapping[str, str], names: Mapping[str, str]) -> None:
    """Both are by fingerprint. Every lead is followed here, not only each image's best."""
    catalogue, usual = FingerprintIndex(cases), search.CANDIDATES_PER_QUERY
    groups = np.unique([cases[fingerprint] for fingerprint in catalogue.fingerprints], return_inverse=True)[1]
    search.CANDIDATES_PER_QUERY = len(cases)
    judged = [
        (lead.compare(), names[lead.query], names[lead.indexed])
        for lead in catalogue.find_candidates(catalogue, groups)
    ]
    search.CANDIDATES_PER_QUERY = usual
    refused = sum(agreement.is_copy for agreement, *_ in judged)
    print(f"{len(cases)} images, {len(judged)} leads between cases, {refused} refused. The closest:")
    for agreement, first, second in sorted(judged, key=lambda row: row[0].conflict - row[0].correlation)[:4]:
        print(f"  likeness {agreement.correlation:.2f}, conflict {agreement.conflict:.2f}: {first} and {second}")


def copies_found(
    catalogue: FingerprintIndex, images: list[Pixels], mark: Fingerprinter, changes: Mapping[str, Change]
) -> None:
    originals = [mark(image) for image in images]
    for name, change in changes.items():
        likenesses = []
        for image, original in zip(images, originals, strict=True):
            copy = mark(np.ascontiguousarray(change(image)))
            leads = catalogue.find_candidates(FingerprintIndex([copy] if copy else []))
            is_copy, likeness, _ = max(
                (lead.compare() for lead in leads if lead.indexed == original), default=PairSimilarity()
            )
            if is_copy:
                likenesses.append(likeness)
        print(f"  {name}: {len(likenesses)} of {len(images)} found; median likeness {np.median(likenesses or 0):.2f}")


def patches(tables: list[Path]) -> None:
    rows = [(f"{table}: {row.case}", row.path) for table in tables for row in read_cohort(table)[0]]
    marked = {mark: row for row in rows if (mark := patch_fingerprint(read_image(row[1])[0]))}
    closest_strangers(
        {mark: row[0] for mark, row in marked.items()}, {mark: str(row[1]) for mark, row in marked.items()}
    )
    sample = [read_image(path)[0] for _, path in rows[5 :: max(1, len(rows) // 300)]]
    copies_found(FingerprintIndex(marked), sample, patch_fingerprint, PATCH_CHANGES)


def overview(path: Path) -> Pixels:
    with open_slide(path) as slide, ThreadPool(1) as workers:
        downsample = max(1, max(slide.width, slide.height) / 1600)
        return SlideCanvas(slide, downsample).overview(downsample, workers)[0]


def slides(paths: list[Path]) -> None:
    images = {path.name: overview(path) for path in paths}
    images |= {f"drawn lung {seed}": zoomed(draw_lung(seed % 2 == 0, seed)[0], 0.25) for seed in range(8)}
    names = {mark: name for name, image in images.items() if (mark := slide_fingerprint(image))}
    closest_strangers(names, names)
    copies_found(FingerprintIndex(names), list(images.values()), slide_fingerprint, SLIDE_CHANGES)


@contextmanager
def timed(what: str) -> Iterator[None]:
    started = time.process_time()
    yield
    print(f"  {what}: {time.process_time() - started:.2f} s")


def mottled(seed: int, side: int, margin: int) -> Pixels:
    noise = np.random.default_rng(seed).integers(60, 220, (side // 3, side // 3, 1), np.uint8).repeat(3, axis=2)
    tissue = cv2.resize(noise, (side, side), interpolation=cv2.INTER_CUBIC)
    return cv2.copyMakeBorder(tissue, *[margin] * 4, cv2.BORDER_CONSTANT, value=(243, 243, 243))


def at_scale(count: int, side: int, margin: int, mark: Fingerprinter, changes: Mapping[str, Change]) -> None:
    marks = [mark(mottled(seed, side, margin)) or "" for seed in range(count)]
    cases = [(str(case), Lineage(fingerprints=frozenset(marks[case::100]))) for case in range(100)]
    text = json.dumps(Lineage.union(lineage for _, lineage in cases[20:]).to_json())
    print(f"{count:,} images of 100 cases. A fold's fingerprints take {len(text) / 1e6:.1f} MB.")
    with timed("reading them"):
        training = Lineage.from_json(json.loads(text))
    with timed("the guard of a scoring task"):
        require_held_out(training, cases[:20])
    with timed("the check before a study"):
        require_distinct_patients(cases)
    copies_found(FingerprintIndex(marks), [mottled(seed, side, margin) for seed in range(50)], mark, changes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["patches", "slides", "scale"])
    parser.add_argument("files", type=Path, nargs="*")
    options = parser.parse_args()
    cv2.setNumThreads(1)
    if options.what == "scale":
        at_scale(31_000, 72, 0, patch_fingerprint, PATCH_CHANGES)
        at_scale(500, 300, 40, slide_fingerprint, SLIDE_CHANGES)
    else:
        {"patches": patches, "slides": slides}[options.what](options.files)


if __name__ == "__main__":
    main()
