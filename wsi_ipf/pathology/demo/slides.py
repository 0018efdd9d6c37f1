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
WIDTH = 3584
HEIGHT = 2560
ALVEOLUS_PX = 58
FIBROSIS_SHARE = 0.45
FOCUS_COUNT = 6
FOCUS_PX = 130  # 250 µm across
FIBROSIS = "fibrosis"
GLASS = 244
EOSIN = np.array([0.10, 0.72, 0.36])  # optical densities in RGB
HAEMATOXYLIN = np.array([0.78, 0.92, 0.34])
OUTLINED_SLIDES = 6  # slides, of which half are IPF
OUTLINE_DOWNSAMPLE = 4
MIN_OUTLINE_AREA = 400  # in square pixels


def draw_cohort(folder: Path | str, per_label: int, reporter: Reporter = SILENT) -> Path:
    """Draw lung-like slides, with a mask of each one's fibrosis and outlines of the first few.

    Args:
        folder: The folder to write. If it already holds this cohort, nothing is drawn.
        per_label: The number of IPF cases, and of non-IPF cases. Each has one slide.
        reporter: Receives progress.

    Returns:
        The path of the cohort table.
    """
    folder = Path(folder)
    key = digest("drawn", DRAWING_VERSION, per_label)
    rows = [_cohort_row(index) for index in range(2 * per_label)]
    if not is_finished(folder, key):
        with (
            build_folder(folder, key) as partial,
            ThreadPool(2) as workers,
            reporter.track(f"Drawing {len(rows)} slides") as progress,
        ):
            for done, _ in enumerate(workers.imap(lambda row: _write_case(partial, *row), rows), 1):
                progress(done, len(rows))
            write_csv(partial / "cohort.csv", ("case", "label", "path", "findings"), rows)
            write_manifest(partial, "drawn cohort", key)
    return folder / "cohort.csv"


def _cohort_row(index: int) -> tuple[str, str, str, str]:
    """Return a case's id, its label, its slide's file name, and that of its outlines or ""."""
    case = f"{index + 1:02d}"
    label = "non-IPF" if index % 2 else "IPF"
    outlines = f"drawn-{case}.geojson" if index < OUTLINED_SLIDES else ""
    return case, label, f"drawn-{case}.svs", outlines


def _write_case(folder: Path, case: str, label: str, slide_file: str, outline_file: str) -> None:
    pixels, findings = draw_lung(patchy=label == "IPF", seed=int(case))
    write_svs(folder / slide_file, pixels, MPP)
    fibrosis = findings[FIBROSIS][::MASK_DOWNSAMPLE, ::MASK_DOWNSAMPLE]
    Image.fromarray(fibrosis).save(fibrosis_mask_path(folder, Path(slide_file).stem))
    if outline_file:
        write_mask_outlines(folder / outline_file, findings)


def fibrosis_mask_path(folder: Path, slide: str) -> Path:
    """Return the path of a drawn slide's mask of fibrosis, which is `MASK_DOWNSAMPLE` times smaller."""
    return folder / f"{slide}.fibrosis.png"


def _smooth_noise(rng: np.random.Generator, across: float, down: float | None = None) -> FloatImage:
    """Return noise with a std of about 1, whose features are so many pixels across and down."""
    coarse = rng.standard_normal((int(HEIGHT / (down or across)) + 2, int(WIDTH / across) + 2), dtype=np.float32)
    return np.asarray(cv2.resize(coarse, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC))


def _distance_to_walls(rng: np.random.Generator) -> FloatImage:
    """Return each pixel's distance to an alveolar wall. The walls are a warped Voronoi diagram's borders."""
    y, x = np.mgrid[0:HEIGHT:ALVEOLUS_PX, 0:WIDTH:ALVEOLUS_PX]
    jitter = rng.integers(0, ALVEOLUS_PX, (2, *x.shape))
    seeds = np.ones((HEIGHT, WIDTH), np.uint8)
    seeds[(y + jitter[0]) % HEIGHT, (x + jitter[1]) % WIDTH] = 0
    nearest_seed = cv2.distanceTransformWithLabels(seeds, cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL)[1]
    inside = (nearest_seed == np.roll(nearest_seed, 1, 0)) & (nearest_seed == np.roll(nearest_seed, 1, 1))
    return _warp(rng, np.asarray(cv2.distanceTransform(inside.view(np.uint8), cv2.DIST_L2, 5)), 5, 45)


def _warp(rng: np.random.Generator, field: FloatImage, reach: float, scale: float) -> FloatImage:
    """Displace an image by about `reach` pixels, with noise whose features are `scale` pixels wide."""
    x = np.arange(WIDTH, dtype=np.float32) + reach * _smooth_noise(rng, scale)
    y = np.arange(HEIGHT, dtype=np.float32)[:, None] + reach * _smooth_noise(rng, scale)
    return np.asarray(cv2.remap(field, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT))


def _draw_foci(rng: np.random.Generator, edge: Mask) -> Mask:
    """Return a mask of ovals at random places on the edge of the fibrosis."""
    foci = np.zeros(edge.shape, np.uint8)
    for y, x in rng.permutation(np.argwhere(edge[::16, ::16]))[:FOCUS_COUNT] * 16:
        cv2.ellipse(foci, ((float(x), float(y)), (1.2 * FOCUS_PX, 0.85 * FOCUS_PX), rng.uniform(0, 180)), (1,), -1)
    return foci > 0


def draw_lung(patchy: bool, seed: int) -> tuple[Pixels, dict[str, Mask]]:
    """Return an RGB picture of a biopsy, and a mask of each finding. Each finding lies over those before it.

    A `patchy` biopsy has areas of fibrosis, as in IPF. Any other has evenly thickened walls.

    Wall thickness overlaps between the two kinds and stain varies by case, so the fibrosis is the sure sign.
    """
    rng = np.random.default_rng([seed, patchy])

    # The biopsy's outline, and how fibrotic each pixel is, from 0 to 1.
    y, x = (np.linspace(-1, 1, side, dtype=np.float32) for side in (HEIGHT, WIDTH))
    radius = np.hypot(x, y[:, None]) + 0.07 * _smooth_noise(rng, 600)
    biopsy = radius < 0.88
    scarring = _smooth_noise(rng, 800) + 0.12 * _smooth_noise(rng, 120)
    threshold = float(np.quantile(scarring[::16, ::16][biopsy[::16, ::16]], 1 - FIBROSIS_SHARE)) if patchy else 1e6
    fibrosis = np.clip((scarring - threshold) * 5 + 0.5, 0, 1)

    # The amount of each stain. Fibrosis thickens the alveolar walls, and has fewer nuclei.
    mean_half_wall = rng.uniform(2.6, 4.4) if patchy else rng.uniform(3.0, 4.8)
    half_wall = mean_half_wall + 0.6 * _smooth_noise(rng, 500) + 0.5 * _smooth_noise(rng, 9)
    solid = np.clip(np.maximum(half_wall, 1.2) + 21 * fibrosis - _distance_to_walls(rng), 0, 1)
    solid = np.maximum(solid, radius > 0.872) * biopsy  # the pleura
    collagen = _warp(rng, _smooth_noise(rng, 60, 4), 30, 150)
    eosin = solid * (0.8 + 0.08 * _smooth_noise(rng, 5) + fibrosis * (0.1 + 0.2 * collagen))
    nuclei = rng.random((HEIGHT, WIDTH), dtype=np.float32) < solid * (0.014 - 0.011 * fibrosis)
    haematoxylin = np.minimum(cv2.GaussianBlur(nuclei.astype(np.float32), (0, 0), 1.3) * 13, 1.3) + 0.1 * solid

    foci = _draw_foci(np.random.default_rng([seed, 2]), (np.abs(fibrosis - 0.7) < 0.2) & (radius < 0.78))
    eosin[foci] = 0.32 + 0.1 * collagen[foci]  # young collagen is pale
    haematoxylin[foci] += 0.2

    # Beer-Lambert's law, with stain colours that vary by case.
    stains = np.column_stack(
        [stain * rng.uniform(0.8, 1.2) * rng.uniform(0.9, 1.1, 3) for stain in (EOSIN, HAEMATOXYLIN)]
    )
    density = cv2.transform(cv2.merge([eosin.astype(np.float32), haematoxylin]), -stains)
    findings = {"alveolar lung": biopsy, FIBROSIS: ((fibrosis > 0.5) | foci) & biopsy, "fibroblastic focus": foci}
    return np.asarray(cv2.convertScaleAbs(cv2.exp(density), alpha=GLASS)), findings


def write_svs(path: Path, pixels: Pixels, mpp: float) -> None:
    """Write RGB pixels of `mpp` microns each as a pyramid of JPEG tiles in Aperio's layout."""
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
    """Write the outlines of each named mask as GeoJSON, as QuPath would export them."""
    features = [
        {"type": "Feature", "geometry": shape.__geo_interface__, "properties": {"classification": {"name": name}}}
        for name, mask in masks.items()
        for shape in _trace_polygons(mask)
        if shape.area >= MIN_OUTLINE_AREA
    ]
    write_json(path, {"type": "FeatureCollection", "features": features}, indent=None)


def _trace_polygons(mask: Mask) -> list[shapely.Polygon]:
    """Return a polygon, with its holes, for each connected area of a mask."""
    coarse = mask[::OUTLINE_DOWNSAMPLE, ::OUTLINE_DOWNSAMPLE].astype(np.uint8)
    contours, hierarchy = cv2.findContours(coarse, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_TC89_KCOS)
    rings = {index: ring[:, 0] * OUTLINE_DOWNSAMPLE for index, ring in enumerate(contours) if len(ring) >= 3}
    parent = {index: hierarchy[0, index, 3] for index in rings}
    return [
        shapely.Polygon(ring, [rings[hole] for hole in rings if parent[hole] == index])
        for index, ring in rings.items()
        if parent[index] < 0
    ]
