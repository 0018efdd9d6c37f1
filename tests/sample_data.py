"""Small slides, patches and cohort tables with known contents, and settings that train in a second."""

import csv
import threading
from contextlib import contextmanager

import cv2
import numpy as np
from PIL import Image

import wsi_ipf
from wsi_ipf.pathology.demo.slides import write_svs

GLASS = 243
PINK = (215, 130, 180)
PURPLE = (140, 90, 170)
LABEL_COLOURS = (("IPF", PURPLE), ("NSIP", PINK))  # cases alternate between them
# Networks small enough to train in a second.
TINY_SETTINGS = {
    "preset": "quick",
    "pretrained": False,
    "backbones": ["test_resnet"],
    "input_px": 16,
    "synthetic_per_class": 16,
    "generator": {"resolution": 8, "max_channels": 8, "images": 64},
    "pretrain": {"epochs": 1, "batch": 16},
    "finetune": {"epochs": 1, "min_steps": 40, "batch": 16, "learning_rate": 3e-3},
}


def stain_texture(width, height, seed=0, colour=PINK, grain=8):
    """Return uint8 RGB pixels of mottled stain, different everywhere. `grain` is the mottle's size in pixels."""
    noise = np.random.default_rng(seed).normal(0, 24, (height // grain + 1, width // grain + 1)).astype(np.float32)
    mottle = cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC)
    return np.clip(np.array(colour, np.float32) + mottle[..., None], 0, 235).astype(np.uint8)


def tissue_on_glass(width, height, box, seed=0, colour=PINK, grain=8):
    """Return pixels of glass, with stain in `box`, which is (x, y, width, height)."""
    x, y, box_width, box_height = box
    pixels = np.full((height, width, 3), GLASS, np.uint8)
    pixels[y : y + box_height, x : x + box_width] = stain_texture(box_width, box_height, seed, colour, grain)
    return pixels


def write_small_slide(path, seed=0, colour=PINK):
    """Write an SVS slide of 64 px cells, whose tissue fills columns 1 to 4 and rows 1 to 3. Return its path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_svs(path, tissue_on_glass(400, 330, (64, 64, 256, 192), seed, colour, grain=3), 7.7)
    return path


def write_table(path, rows, header=("case", "label", "path")):
    """Write a CSV file, and return its path."""
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def read_rows(path):
    """Return a CSV file's rows as dicts."""
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_patch_cohort(folder, cases=6, patches=4, prefix="p", seed=0):
    """Write ready-made patches, purple for IPF and pink for NSIP, and return their cohort table."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for case in range(cases):
        label, colour = LABEL_COLOURS[case % 2]
        for index in range(patches):
            name = f"{prefix}{case}-{index}.png"
            Image.fromarray(stain_texture(32, 32, [seed, case, index], colour, grain=2)).save(folder / name)
            rows.append((f"{prefix}{case}", label, name))
    return write_table(folder / "cohort.csv", rows)


def write_slide_cohort(folder, cases=6, prefix="s", seed=0):
    """Write a small slide for each case, purple for IPF and pink for NSIP, and return their cohort table."""
    rows = []
    for case in range(cases):
        label, colour = LABEL_COLOURS[case % 2]
        slide = write_small_slide(folder / f"{prefix}{case}.svs", [seed, case], colour)
        rows.append((f"{prefix}{case}", label, slide.name))
    return write_table(folder / "cohort.csv", rows)


@contextmanager
def serve_viewer(folder, **options):
    """Serve a folder's overlays on a background thread, and yield the viewer."""
    with wsi_ipf.Viewer(folder, **options) as viewer:
        threading.Thread(target=viewer.serve_forever, args=[0.02], daemon=True).start()
        yield viewer
        viewer.shutdown()


def area_average(pixels, width, height):
    """Resize pixels by area averaging."""
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)


def psnr(first, second):
    """Return the peak signal-to-noise ratio of two uint8 images, in dB."""
    squared_error = np.mean((first.astype(float) - second) ** 2)
    return 10 * np.log10(255**2 / max(1e-9, squared_error))
