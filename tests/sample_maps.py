"""A tiny model whose scores split among its tokens, and a slide with a known focus."""

import cv2
import numpy as np
import tifffile
from sample_data import GLASS, PINK, PURPLE, stain_texture, write_slide_cohort

import wsi_ipf
from wsi_ipf.pathology.demo.slides import write_svs

MPP = 3.85
PATCH_PX = 128
WIDTH = 700  # which leaves a strip of 60 px beyond the last whole patch
HEIGHT = 560
FOCUS_CENTRE = (384, 256)  # where four patches meet
FOCUS_RADIUS = 50
ALVEOLUS_CENTRE = (200, 350)
TOKEN_SETTINGS = {
    "pretrained": False,
    "backbones": ["vit_tiny_patch16_224"],
    "backbone_arguments": {
        "embed_dim": 8,
        "depth": 1,
        "num_heads": 1,
        "patch_size": 2,
        "global_pool": "avg",
        "fc_norm": False,
    },
    "input_px": 32,
    "tiling": {"size": 32},
    "arms": ["frozen"],
    "folds": 2,
}


def study_tokens(folder, **settings):
    """Run the standard preset's frozen arm on four small slides, with a random transformer of 16 x 16 tokens."""
    return wsi_ipf.run_study(write_slide_cohort(folder / "slides", 4), folder / "study", **TOKEN_SETTINGS | settings)


def write_focus_slide(path):
    """Write pink tissue with a purple focus and an air space. Return the masks of its section and of the focus."""
    section = np.zeros((HEIGHT, WIDTH), bool)
    section[122:455, 90:] = True  # its top edge is a sliver of the first row of patches
    focus = cv2.circle(np.zeros(section.shape, np.uint8), FOCUS_CENTRE, FOCUS_RADIUS, (1,), -1) > 0
    pixels = np.where(focus[..., None], *(stain_texture(WIDTH, HEIGHT, colour=colour) for colour in (PURPLE, PINK)))
    pixels[~section] = GLASS
    cv2.circle(pixels, ALVEOLUS_CENTRE, 25, (GLASS,) * 3, -1)
    write_svs(path, pixels, MPP)
    return section, focus


def read_map(path):
    """Read a file of probabilities at the resolution of the slide with the focus, by its own pixel size."""
    with tifffile.TiffFile(path) as file:
        microns = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]["PhysicalSizeX"]
        values = file.asarray()
    rows, columns = (np.arange(side) // round(microns / MPP) for side in (HEIGHT, WIDTH))
    return values[..., rows[:, None], columns]
