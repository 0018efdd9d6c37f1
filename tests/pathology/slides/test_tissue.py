"""Tissue, ink and focus, on drawn slides whose masks are known and on real ones with model-labelled points."""

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

import wsi_ipf
from wsi_ipf.pathology.slides.tissue import find_tissue, focus_score, tissue_fraction

MPP = 15.4
CELL_PX = 32
GLASS = (243, 243, 243)
PINK = (225, 150, 190)
PURPLE = (130, 60, 150)
SECTION = np.s_[64:384, 96:416]
PENS = {
    "green": (30, 140, 70),
    "blue": (30, 60, 190),
    "black": (25, 25, 30),
    "red": (210, 35, 40),
    "orange": (245, 130, 30),
    "violet": (90, 20, 160),
}
# Optical densities that take the place of haematoxylin and eosin.
STAINS = {
    "trichrome": [(1.8, 1.1, 0.3), (0.3, 1.6, 1.1)],
    "aniline blue": [(1.35, 0.9, 0.3), (1.35, 0.75, 0.15)],
    "DAB": [(0.74, 1.2, 1.56), (1.0, 0.8, 0.4)],
    "Verhoeff-van Gieson": [(1.6, 1.7, 1.5), (0.2, 1.6, 1.0)],
    "orcein": [(1.2, 1.9, 1.8), (0.5, 0.8, 0.8)],
    "haematoxylin": [(0.52, 0.44, 0.2), (0.24, 0.2, 0.08)],
}
# Model-labelled (x, y) on each thumbnail: two points on pen, one in pale lung, one in dense tissue, one on glass.
THUMBNAILS = {
    "00004": [(500, 55), (450, 447), (450, 560), (400, 270), (100, 680)],
    "00010": [(450, 290), (440, 595), (480, 150), (400, 430), (650, 700)],
    "00011": [(370, 192), (360, 565), (540, 640), (370, 420), (620, 100)],
    "00018": [(200, 478), (583, 200), (600, 480), (220, 350), (100, 80)],
    "00021": [(450, 47), (460, 407), (780, 380), (410, 250), (150, 580)],
    "00023": [(660, 268), (483, 60), (560, 560), (680, 110), (80, 600)],
    "00026": [(548, 450), (800, 45), (400, 560), (800, 250), (120, 120)],
    "00034": [(790, 145), (790, 487), (300, 480), (790, 310), (800, 680)],
}


def draw_slide(tissue=None, glass=GLASS):
    """Draw glass, with a rectangular section of this colour or these pixels if `tissue` is given."""
    image = np.full((448, 512, 3), glass, np.uint8)
    if tissue is not None:
        image[SECTION] = tissue
    return image


def add_noise(image, sigma):
    noise = np.random.default_rng(0).normal(0, sigma, image.shape)
    return (image + noise).clip(0, 255).astype(np.uint8)


def section_mask():
    return draw_slide(PINK)[..., 1] == PINK[1]


def ring_mask(width_um):
    """Mask a circular band that runs over both the section and the glass."""
    return cv2.circle(np.zeros((448, 512), np.uint8), (290, 224), 165, 1, round(width_um / MPP)).astype(bool)


def kept_cells(masks, cell_px=CELL_PX):
    """Return which cells the tiler would keep at its default limits, by row and column."""
    rows, columns = (side // cell_px for side in masks.tissue.shape)
    tissue, ink = (
        mask[: rows * cell_px, : columns * cell_px].reshape(rows, cell_px, columns, cell_px).mean(axis=(1, 3))
        for mask in (masks.tissue, masks.ink)
    )
    return (tissue >= 0.1) & (ink <= 0.005)


def read_rgb(path):
    with Image.open(path) as image:
        return np.array(image.convert("RGB"))


def smooth_noise(grain_px, seed=0):
    """Return smooth noise with a std of 1, of the slide's size."""
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(448, 512)), (0, 0), grain_px)
    return noise / noise.std()


def apply_dye(image, amount, colour):
    """Return the image as seen through this much of a dye, which has `colour` on glass."""
    transmittance = (np.array(colour) / GLASS) ** np.asarray(amount, float)[..., None]
    return (image * transmittance).round().astype(np.uint8)


def draw_lung(colour=PINK, strength=1.0, glass=GLASS):
    """Draw alveolar walls all over the slide."""
    return apply_dye(draw_slide(glass=glass), strength * np.exp(-((smooth_noise(3) / 0.4) ** 2)), colour)


def fade(image, strength, glass):
    """Scale an image's optical density against the glass by `strength`."""
    return (glass * (np.maximum(image, 1) / glass) ** strength).round().clip(0, 255).astype(np.uint8)


def distance_from_centre_um():
    y, x = np.ogrid[:448, :512]
    return MPP * np.hypot(x - 256, y - 224)


@pytest.mark.parametrize("glass", [GLASS, (255, 255, 255), (200, 200, 200), (240, 234, 220), (232, 222, 236)])
@pytest.mark.parametrize(("sigma", "vignette"), [(0, 0), (3, 0), (8, 0), (3, 0.25)])
def test_empty_glass_has_no_tissue(glass, sigma, vignette):
    y, x = np.ogrid[-1:1:448j, -1:1:512j]
    shading = 1 - vignette * (x**2 + y**2) / 2
    image = add_noise(draw_slide(glass=glass) * shading[..., None], sigma)
    image[:, :64] = 255
    masks = find_tissue(image, MPP)
    assert not kept_cells(masks).any()
    assert not masks.ink.any()


@pytest.mark.parametrize("colour", [PINK, PURPLE, (240, 205, 225), (100, 130, 200), (150, 100, 60), (70, 30, 110)])
@pytest.mark.parametrize("glass", [GLASS, (255, 255, 255)])
@pytest.mark.parametrize("sigma", [0, 4])
def test_drawn_block_is_tissue(colour, glass, sigma):
    masks = find_tissue(add_noise(draw_slide(colour, glass), sigma), MPP)
    assert (masks.tissue == section_mask()).mean() > 0.995
    assert not masks.ink.any()


def test_slide_of_nothing_but_tissue_keeps_its_pale_half():
    image = draw_slide(glass=PURPLE)
    image[:, :256] = (245, 215, 230)
    assert find_tissue(add_noise(image, 3), MPP).tissue.mean() > 0.99


def test_pale_walls_are_kept_beside_dense_tissue():
    image = draw_slide(PURPLE)
    image[:, :64:4] = (225, 195, 218)
    assert find_tissue(add_noise(image, 1), MPP).tissue[:, :64:4].mean() > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("colour", [PINK, (170, 170, 205)], ids=["eosin", "haematoxylin"])
@pytest.mark.parametrize("strength", [0.4, 0.2])
@pytest.mark.parametrize("glass", [GLASS, (255, 255, 255), (238, 230, 212)])
def test_faint_lung_is_tissue_with_or_without_glass_around_it(colour, strength, glass):
    everywhere = draw_lung(colour, strength, glass)
    masks = find_tissue(add_noise(everywhere, 1), MPP)
    assert kept_cells(masks).mean() > 0.98
    within_glass = draw_slide(everywhere[SECTION], glass)
    kept = kept_cells(find_tissue(add_noise(within_glass, 1), MPP))
    section = section_mask()[::CELL_PX, ::CELL_PX]
    assert kept[section].mean() > 0.98
    assert not kept[~section].any()


@pytest.mark.parametrize("mpp", [4, 30])
def test_faint_lung_is_tissue_at_other_scales(mpp):
    image = cv2.resize(draw_lung(strength=0.2)[:192, :192], None, fx=MPP / mpp, fy=MPP / mpp)
    assert kept_cells(find_tissue(image, mpp), int(CELL_PX * MPP / mpp)).all()


def test_a_faded_part_is_kept_beside_a_strongly_stained_one():
    image = draw_lung(strength=0.15)
    image[:, :200] = draw_lung(PURPLE)[:, :200]
    assert kept_cells(find_tissue(image, MPP)).all()


@pytest.mark.parametrize("glass", [GLASS, (240, 234, 220)])
@pytest.mark.parametrize("flaw", ["mottle", "dust", "uneven tint", "tile shading", "grey noise"])
def test_flawed_glass_has_no_faint_tissue(glass, flaw):
    columns = np.broadcast_to(np.arange(512), (448, 512))
    amount, colour = {
        "mottle": (0.1 * np.abs(smooth_noise(2)), (150, 150, 150)),
        "dust": (smooth_noise(1) > 2.3, (200, 200, 200)),
        "uneven tint": (columns / 512, (241, 238, 232)),
        "tile shading": ((columns % 24 / 12 - 1) ** 2, (238, 238, 236)),
        "grey noise": (0.05 * np.abs(smooth_noise(0.3)), (100, 100, 100)),
    }[flaw]
    image = add_noise(apply_dye(draw_slide(glass=glass), amount, colour), 2)
    assert not kept_cells(find_tissue(image, MPP)).any()


def draw_septum(colour, width_um):
    """Draw a ring of collagen or elastin in dense tissue. It is made of fibres, with clefts between them."""
    image = draw_slide(glass=(200, 110, 140))
    image[ring_mask(width_um)] = (225, 210, 225)
    image[ring_mask(width_um) & (smooth_noise(0.7) > -1.0)] = colour
    return image


@pytest.mark.parametrize("width_um", [60, 300, 700])
@pytest.mark.parametrize(
    "colour",
    [(30, 80, 190), (90, 140, 210), (40, 150, 140), (30, 25, 35), (85, 40, 40)],
    ids=["aniline blue", "pale blue", "light green", "Verhoeff", "orcein"],
)
def test_septa_and_elastic_laminae_are_tissue(colour, width_um):
    assert kept_cells(find_tissue(draw_septum(colour, width_um), MPP)).all()


@pytest.mark.parametrize("pen", ["green", "black"])
@pytest.mark.parametrize("colour", [(90, 140, 210), (85, 40, 40)], ids=["trichrome", "orcein"])
def test_pen_that_crosses_a_septum_is_ink_and_the_septum_is_not(pen, colour):
    image = draw_septum(colour, 400)
    image[200:240] = PENS[pen]
    ink = find_tissue(image, MPP).ink
    assert ink[200:240].all()
    assert not ink[:170].any()


@pytest.mark.slow
@pytest.mark.parametrize("width_um", [350, 580, 900, 2500])
@pytest.mark.parametrize("pen", [(0, 0, 0), (25, 25, 30), (60, 45, 62)])
def test_a_black_dot_is_ink(width_um, pen):
    dot = distance_from_centre_um() <= width_um / 2
    for image in (draw_lung(), draw_slide(PINK), draw_slide()):
        ink = find_tissue(add_noise(apply_dye(image, dot, pen), 2), MPP).ink
        assert ink[dot].all()
        assert not ink[distance_from_centre_um() > width_um / 2 + 300].any()


@pytest.mark.slow
@pytest.mark.parametrize("width_um", [580, 1000, 2500])
@pytest.mark.parametrize("seed", range(3))
def test_anthracosis_is_tissue(width_um, seed):
    """Carbon lies in specks, which merge in the middle of a macule."""
    specks = smooth_noise(0.8, seed) + 0.5 * smooth_noise(4, seed) > 4 * distance_from_centre_um() / width_um - 1.8
    image = apply_dye(draw_lung(), specks, (22, 20, 22))
    assert kept_cells(find_tissue(image, MPP)).all()


def test_a_coverslip_edge_over_tissue_is_ink():
    image = cv2.line(draw_lung(), (0, 100), (511, 130), (70, 70, 70), 3)
    assert find_tissue(image, MPP).ink[115, 256]


@pytest.mark.slow
@pytest.mark.parametrize("pen", PENS)
@pytest.mark.parametrize("width_um", [300, 1500])
@pytest.mark.parametrize("tissue", [PINK, PURPLE])
def test_stroke_is_ink_on_glass_and_tissue(pen, width_um, tissue):
    image = draw_slide(tissue)
    stroke = ring_mask(width_um)
    image[stroke] = PENS[pen]
    masks = find_tissue(add_noise(image, 2), MPP)
    assert masks.ink[stroke].mean() > 0.99
    assert not masks.ink[~ring_mask(width_um + 700)].any()
    assert masks.tissue[section_mask() & ~masks.ink].all()
    assert not (masks.tissue & masks.ink).any()


@pytest.mark.parametrize("pen", [*PENS.values(), (60, 60, 60)])
def test_broad_strokes_that_cross_are_not_a_block(pen):
    image = draw_slide(PINK)
    strokes = cv2.line(ring_mask(1500).astype(np.uint8), (20, 30), (480, 420), 1, round(1500 / MPP)).astype(bool)
    image[strokes] = pen
    assert find_tissue(image, MPP).ink[strokes].all()


@pytest.mark.parametrize("mpp", [4, 8, 30, None])
def test_stroke_is_found_at_other_scales(mpp):
    image = draw_slide(PINK)
    image[ring_mask(600)] = PENS["red"]
    scale = MPP / (mpp or MPP)
    masks = find_tissue(cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA), mpp)
    assert masks.ink.mean() == pytest.approx(1.25 * ring_mask(600).mean(), rel=0.2)


@pytest.mark.parametrize("level", [0, 15])
@pytest.mark.parametrize("mpp", [0.5, MPP])
def test_unscanned_black_is_ink(level, mpp):
    image = draw_slide(PINK)
    image[:, :180] = level
    masks = find_tissue(image, mpp)
    assert masks.ink[:, :180].all()
    assert masks.tissue[64:384, 360:416].all()


def test_coverslip_edge_is_ink():
    image = draw_slide(PINK)
    image[20:23] = 110
    masks = find_tissue(image, MPP)
    assert masks.ink[20:23].all()
    assert np.array_equal(masks.tissue, section_mask())


@pytest.mark.parametrize(
    ("colour", "radius_um"),
    [((25, 22, 25), 120), ((60, 30, 110), 500), ((200, 40, 55), 700)],
    ids=["anthracosis", "lymphoid aggregate", "blood"],
)
def test_dark_parts_of_tissue_are_not_ink(colour, radius_um):
    image = cv2.circle(draw_slide(PINK), (256, 224), round(radius_um / MPP), colour, cv2.FILLED)
    assert not find_tissue(add_noise(image, 3), MPP).ink.any()


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (3, 2), (40, 1)])
@pytest.mark.parametrize("mpp", [0.25, 30, None])
@pytest.mark.parametrize("colour", [PINK, (0, 0, 0), (255, 255, 255)])
def test_tiny_images(shape, mpp, colour):
    image = np.full((*shape, 3), colour, np.uint8)
    masks = find_tissue(image, mpp)
    assert masks.ink.shape == shape
    assert np.array_equal(masks.tissue, np.full(shape, colour == PINK))
    assert focus_score(image) == 0


def test_stained_share():
    assert tissue_fraction(add_noise(draw_slide(PINK), 2)) == pytest.approx(section_mask().mean())


def test_focus_falls_with_blur_but_not_with_area_or_stain():
    blobs = cv2.GaussianBlur(np.random.default_rng(0).normal(size=(256, 256)), (0, 0), 2) > 0
    patch = np.where(blobs[..., None], PURPLE, GLASS).astype(np.uint8)
    blurred = [cv2.GaussianBlur(patch, (0, 0), sigma) for sigma in (0.5, 1, 2, 4, 8)]
    scores = [focus_score(image) for image in (patch, *blurred)]
    assert (np.diff(scores) < 0).all()
    sparse = patch.copy()
    sparse[50:] = GLASS
    assert focus_score(sparse) == pytest.approx(scores[0], rel=0.1)
    assert focus_score(patch // 2 + 122) == pytest.approx(scores[0], rel=0.1)


@pytest.mark.parametrize("name", THUMBNAILS)
def test_real_lung_circled_in_pen(shared_data, name):
    masks = find_tissue(read_rgb(shared_data / "pen" / f"thumbnail_{name}.jpg"), 25)
    *pen, pale, dense, glass = THUMBNAILS[name]
    kept = kept_cells(masks, 20)
    assert all(masks.ink[y, x] for x, y in pen)

    def is_kept(x, y):
        return kept[y // 20, x // 20]

    assert is_kept(*pale)
    assert is_kept(*dense)
    assert not is_kept(*glass)
    assert masks.ink.mean() < 0.1


def test_real_pen_is_ink_where_it_lies_wholly_on_rough_tissue(shared_data):
    image = read_rgb(shared_data / "pen" / "thumbnail_00026.jpg")
    ink = find_tissue(image, 25).ink
    pen = cv2.erode(ink.view(np.uint8), np.ones((9, 9), np.uint8)).view(bool)
    for part in (np.s_[:200, 480:680], np.s_[160:360, 640:840]):
        assert find_tissue(image[part].copy(), 25).ink[pen[part]].mean() > 0.99


@pytest.mark.parametrize("stain", STAINS)
def test_recoloured_lung_is_not_ink(shared_data, stain):
    image = read_rgb(shared_data / "pen" / "thumbnail_00004.jpg")[160:400, 160:640]  # dense tissue, inside the pen
    density = -np.log(np.maximum(image, 1) / GLASS)
    amounts = (density @ np.linalg.pinv([(0.65, 0.70, 0.29), (0.07, 0.99, 0.11)])).clip(0)
    masks = find_tissue((GLASS * np.exp(-amounts @ STAINS[stain])).astype(np.uint8), 25)
    assert kept_cells(masks, 20).mean() > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("mpp", [2.5, 25])
def test_a_real_blot_is_ink_however_wide(shared_data, mpp):
    masks = find_tissue(read_rgb(shared_data / "pen" / "biopsy-with-ink.jpg"), mpp)
    assert masks.ink[800:880, 3780:3900].all()
    assert not masks.ink[:, :3400].any()


def test_real_alveolar_walls_are_kept(shared_data):
    masks = find_tissue(read_rgb(shared_data / "slides" / "lung-overview.jpg"), None)
    assert kept_cells(masks).mean() > 0.9
    assert not masks.ink.any()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["00010", "00021", "00034"])
@pytest.mark.parametrize("strength", [0.5, 0.25])
def test_real_lung_keeps_its_cells_when_it_fades(shared_data, name, strength):
    image = read_rgb(shared_data / "pen" / f"thumbnail_{name}.jpg")
    fresh = find_tissue(image, 25)
    faded = np.where(fresh.ink[..., None], image, fade(image, strength, np.full(3, 244.0)))
    before = kept_cells(fresh, 20)
    after = kept_cells(find_tissue(faded, 25), 20)
    assert after[before].mean() > 0.97
    assert after.sum() < 1.05 * before.sum()


@pytest.mark.parametrize(
    ("name", "mpp", "margin_px", "patches"),
    [
        ("lung-pale-counterstain.jpg", 3.48, 0, 24),
        ("septa-as-trichrome.png", 4.05, 512, 64),
        ("septa-as-trichrome.png", 7.7, 512, 256),
    ],
)
def test_every_cell_of_real_pale_lung_and_of_real_septa_is_tiled(shared_data, tmp_path, name, mpp, margin_px, patches):
    pixels = np.pad(read_rgb(shared_data / "slides" / name), ((0, margin_px), (0, margin_px), (0, 0)), "symmetric")
    tifffile.imwrite(tmp_path / "slide.tif", pixels, tile=(256, 256))
    assert len(wsi_ipf.tile(tmp_path / "slide.tif", tmp_path / "store", mpp=mpp, size=32).store) == patches
