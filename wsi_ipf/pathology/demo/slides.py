"""Draw a cohort of lung-like slides, with patchy fibrosis or evenly thickened walls, and their outlines."""

from pathlib import Path

import cv2
import numpy as np
import shapely
import tifffile
from numpy.typing import NDArray
from PIL import Image

from wsi_ipf.core.arrays import Mask, Pixels
from wsi_ipf.core.digests import digest
from wsi_ipf.core.files import write_json
from wsi_ipf.core.progress import SILENT, Reporter
from wsi_ipf.core.tables import write_csv
from wsi_ipf.core.threads import ThreadPool
from wsi_ipf.pathology.slides.canvas import resize_pixels
from wsi_ipf.workflow.artifacts import write_manifest
from wsi_ipf.workflow.folders import build_folder, is_finished

MASK_DOWNSAMPLE = 16
DRAWING_VERSION = 2

FloatImage = NDArray[np.float32]

MPP = 1.925  # a patch is then 256 px
WIDTH, HEIGHT = 3584, 2560
ALVEOLUS_PX = 58
FIBROSIS_SHARE = 0.45
FOCI, FOCUS_PX = 6, 130  # 250 µm across
FIBROSIS = "fibrosis"
GLASS = 244
EOSIN, HAEMATOXYLIN = np.array([0.10, 0.72, 0.36]), np.array([0.78, 0.92, 0.34])  # optical densities in RGB
OUTLINED_SLIDES = 6  # slides, of which half are IPF
OUTLINE_DOWNSAMPLE = 4
LEAST_OUTLINE_PX = 400  # in area


def draw_cohort(folder: Path | str, per_label: int, reporter: Reporter = SILENT) -> Path:
    """Write the slides, a mask of each one's fibrosis, outlines of the first few, and their table, which it returns."""
    folder, key = Path(folder), digest("drawn", DRAWING_VERSION, per_label)
    rows = [
        (
            f"{number + 1:02d}",
            "non-IPF" if number % 2 else "IPF",
            f"drawn-{number + 1:02d}.svs",
            _outline_file_name(number),
        )
        for number in range(2 * per_label)
    ]
    if not is_finished(folder, key):
        with (
            build_folder(folder, key) as partial,
            ThreadPool(2) as workers,
            reporter.track(f"Drawing {len(rows)} slides") as update,
        ):

            def draw(row: tuple[str, str, str, str]) -> None:
                case, label, name, outlines = row
                pixels, findings = draw_lung(label == "IPF", int(case))
                write_svs(partial / name, pixels, MPP)
                fibrosis = findings[FIBROSIS][::MASK_DOWNSAMPLE, ::MASK_DOWNSAMPLE]
                Image.fromarray(fibrosis).save(fibrosis_mask_path(partial, Path(name).stem))
                if outlines:
                    write_mask_outlines(partial / outlines, findings)

            for done, _ in enumerate(workers.imap(draw, rows), 1):
                update(done, len(rows))
            write_csv(partial / "cohort.csv", ("case", "label", "path", "findings"), rows)
            write_manifest(partial, "drawn cohort", key)
    return folder / "cohort.csv"


def _outline_file_name(number: int) -> str:
    return f"drawn-{number + 1:02d}.geojson" if number < OUTLINED_SLIDES else ""


def fibrosis_mask_path(folder: Path, slide: str) -> Path:
    return folder / f"{slide}.fibrosis.png"


def _smooth(random: np.random.Generator, across: float, down: float | None = None) -> FloatImage:
    """Noise of about unit deviation, with features of the given size in pixels."""
    coarse = random.standard_normal((int(HEIGHT / (down or across)) + 2, int(WIDTH / across) + 2), dtype=np.float32)
    return np.asarray(cv2.resize(coarse, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC))


def _distance_to_walls(random: np.random.Generator) -> FloatImage:
    """The walls are the borders of a warped Voronoi diagram."""
    y, x = np.mgrid[0:HEIGHT:ALVEOLUS_PX, 0:WIDTH:ALVEOLUS_PX]
    jitter = random.integers(0, ALVEOLUS_PX, (2, *x.shape))
    seeds = np.ones((HEIGHT, WIDTH), np.uint8)
    seeds[(y + jitter[0]) % HEIGHT, (x + jitter[1]) % WIDTH] = 0
    owner = cv2.distanceTransformWithLabels(seeds, cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL)[1]
    inside = (owner == np.roll(owner, 1, 0)) & (owner == np.roll(owner, 1, 1))
    return _warped(random, np.asarray(cv2.distanceTransform(inside.view(np.uint8), cv2.DIST_L2, 5)), 5, 45)


def _warped(random: np.random.Generator, field: FloatImage, reach: float, scale: float) -> FloatImage:
    x = np.arange(WIDTH, dtype=np.float32) + reach * _smooth(random, scale)
    y = np.arange(HEIGHT, dtype=np.float32)[:, None] + reach * _smooth(random, scale)
    return np.asarray(cv2.remap(field, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT))


def _foci(random: np.random.Generator, edge: Mask) -> Mask:
    """Ovals at random places on the edge of the fibrosis."""
    foci = np.zeros(edge.shape, np.uint8)
    for y, x in random.permutation(np.argwhere(edge[::16, ::16]))[:FOCI] * 16:
        cv2.ellipse(foci, ((float(x), float(y)), (1.2 * FOCUS_PX, 0.85 * FOCUS_PX), random.uniform(0, 180)), (1,), -1)
    return foci > 0


def draw_lung(patchy: bool, seed: int) -> tuple[Pixels, dict[str, Mask]]:
    """A picture, and where each finding is. Each lies over those before it.

    Wall thickness overlaps between the two kinds and stain varies by case, so the fibrosis is the sure sign.
    """
    random = np.random.default_rng([seed, patchy])
    y, x = (np.linspace(-1, 1, side, dtype=np.float32) for side in (HEIGHT, WIDTH))
    radius = np.hypot(x, y[:, None]) + 0.07 * _smooth(random, 600)
    biopsy = radius < 0.88
    scarring = _smooth(random, 800) + 0.12 * _smooth(random, 120)
    cut = float(np.quantile(scarring[::16, ::16][biopsy[::16, ::16]], 1 - FIBROSIS_SHARE)) if patchy else 1e6
    fibrosis = np.clip((scarring - cut) * 5 + 0.5, 0, 1)

    half_wall = (
        random.uniform(*((2.6, 4.4) if patchy else (3.0, 4.8))) + 0.6 * _smooth(random, 500) + 0.5 * _smooth(random, 9)
    )
    solid = np.clip(np.maximum(half_wall, 1.2) + 21 * fibrosis - _distance_to_walls(random), 0, 1)
    solid = np.maximum(solid, radius > 0.872) * biopsy  # the pleura
    collagen = _warped(random, _smooth(random, 60, 4), 30, 150)
    eosin = solid * (0.8 + 0.08 * _smooth(random, 5) + fibrosis * (0.1 + 0.2 * collagen))
    nuclei = random.random((HEIGHT, WIDTH), dtype=np.float32) < solid * (0.014 - 0.011 * fibrosis)
    haematoxylin = np.minimum(cv2.GaussianBlur(nuclei.astype(np.float32), (0, 0), 1.3) * 13, 1.3) + 0.1 * solid

    foci = _foci(np.random.default_rng([seed, 2]), (np.abs(fibrosis - 0.7) < 0.2) & (radius < 0.78))
    eosin[foci] = 0.32 + 0.1 * collagen[foci]  # young collagen is pale
    haematoxylin[foci] += 0.2

    stains = np.column_stack(
        [stain * random.uniform(0.8, 1.2) * random.uniform(0.9, 1.1, 3) for stain in (EOSIN, HAEMATOXYLIN)]
    )
    density = cv2.transform(cv2.merge([eosin.astype(np.float32), haematoxylin]), -stains)
    findings = {"alveolar lung": biopsy, FIBROSIS: ((fibrosis > 0.5) | foci) & biopsy, "fibroblastic focus": foci}
    return np.asarray(cv2.convertScaleAbs(cv2.exp(density), alpha=GLASS)), findings


def write_svs(path: Path, pixels: Pixels, mpp: float) -> None:
    """A pyramid of JPEG tiles in Aperio's layout."""
    height, width = pixels.shape[:2]
    header = f"Aperio Image Library (drawn by wsi-ipf)\r\n{width}x{height}"
    with tifffile.TiffWriter(path) as file:
        for factor in (1, 4, 16):
            level = resize_pixels(pixels, width // factor, height // factor)
            description = f"{header} (256x256) JPEG/YCC Q=85|MPP = {mpp}" if factor == 1 else header
            file.write(
                level,
                tile=(256, 256),
                compression="jpeg",
                compressionargs={"level": 85},
                description=description,
                metadata=None,
            )
            if factor == 1:  # readers expect a thumbnail in second place
                file.write(resize_pixels(pixels, width // 16, height // 16), description=header, metadata=None)


def write_mask_outlines(path: Path, masks: dict[str, Mask]) -> None:
    """As QuPath would export them."""
    features = [
        {"type": "Feature", "geometry": shape.__geo_interface__, "properties": {"classification": {"name": name}}}
        for name, mask in masks.items()
        for shape in _shapes(mask)
        if shape.area >= LEAST_OUTLINE_PX
    ]
    write_json(path, {"type": "FeatureCollection", "features": features}, indent=None)


def _shapes(mask: Mask) -> list[shapely.Polygon]:
    coarse = mask[::OUTLINE_DOWNSAMPLE, ::OUTLINE_DOWNSAMPLE].astype(np.uint8)
    contours, links = cv2.findContours(coarse, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_TC89_KCOS)
    rings = {number: ring[:, 0] * OUTLINE_DOWNSAMPLE for number, ring in enumerate(contours) if len(ring) >= 3}
    parent = {number: links[0, number, 3] for number in rings}
    return [
        shapely.Polygon(ring, [rings[hole] for hole in rings if parent[hole] == number])
        for number, ring in rings.items()
        if parent[number] < 0
    ]
