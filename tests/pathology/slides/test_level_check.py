"""A pyramid whose levels disagree is refused, and no sound one is."""

import cv2
import numpy as np
import pytest
import sample_slides
from PIL import Image
from sample_data import GLASS, tissue_on_glass
from sample_slides import downsample_image, tissue_section, write_czi, write_pyramid

import wsi_ipf

PIXELS = tissue_section(1280, 1024)


def shift_lower_two_thirds(level):
    shifted = np.roll(level, 20, 1)
    shifted[: len(level) // 3] = level[: len(level) // 3]
    return shifted


def replace_with_another_slide(level):
    rows, columns = level.shape[:2]
    return cv2.resize(tissue_section(1280, 1024, seed=1), (columns, rows), interpolation=cv2.INTER_AREA)


FAULTS = {
    "shifted": lambda level: np.roll(level, 6, 1),
    "shifted far": lambda level: np.roll(level, 40, 0),
    "scaled": lambda level: cv2.resize(level, None, fx=1.04, fy=1.04)[: level.shape[0], : level.shape[1]],
    "flipped": lambda level: level[::-1],
    "blank": lambda level: np.full_like(level, GLASS),
    "recoloured": lambda level: level[..., [1, 0, 2]],
    "red for blue": lambda level: level[..., ::-1],
    "two thirds shifted": shift_lower_two_thirds,
    "another slide's": replace_with_another_slide,
}


def write_and_count_levels(path, levels, **options):
    write_pyramid(path, levels, **options)
    return len(wsi_ipf.slide_info(path)["levels"])


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("faulty_index", [1, 2])
def test_a_level_that_disagrees_is_refused_by_name(fault, faulty_index, tmp_path):
    levels = [downsample_image(PIXELS, factor) for factor in (1, 2, 4)]
    levels[faulty_index] = FAULTS[fault](levels[faulty_index])
    with pytest.raises(wsi_ipf.InputError, match=r"a\.tif: its pyramid level at downsample [24] does not match"):
        write_and_count_levels(tmp_path / "a.tif", levels)


@pytest.mark.parametrize("fault", ["shifted far", "blank"])
@pytest.mark.parametrize("corner", [(330, 340), (2700, 900), (1100, 1700)])
def test_a_little_tissue_is_found_wherever_it_lies(corner, fault, tmp_path):
    pixels = tissue_on_glass(3072, 2048, (*corner, 200, 160), grain=12)
    coarse = downsample_image(pixels, 2)
    assert write_and_count_levels(tmp_path / "sound.tif", [pixels, coarse], compression="jpeg") == 2
    with pytest.raises(wsi_ipf.InputError, match="downsample 2 does not match"):
        write_and_count_levels(tmp_path / "a.tif", [pixels, FAULTS[fault](coarse)], compression="jpeg")


@pytest.mark.parametrize("fault", ["shifted far", "red for blue"])
def test_a_czi_is_refused_when_tiled_and_when_described(fault, tmp_path, monkeypatch):
    average = sample_slides.area_average

    def faulty_average(pixels, width, height):
        return pixels if width == pixels.shape[1] else FAULTS[fault](average(pixels, width, height))

    monkeypatch.setattr(sample_slides, "area_average", faulty_average)
    path = write_czi(tmp_path / "a.czi", {0: (0, 0, tissue_section())}, mpp=1.76)
    with pytest.raises(wsi_ipf.InputError, match="downsample 4 does not match"):
        wsi_ipf.tile(path, tmp_path / "store", size=32)
    with pytest.raises(wsi_ipf.InputError, match="does not match"):
        wsi_ipf.slide_info(path)


def draw_sound_slides():
    rng = np.random.default_rng(0)
    thin_walls = np.full_like(PIXELS, GLASS)
    for _ in range(12):
        cv2.line(thin_walls, *rng.integers(0, 1200, (2, 2)).tolist(), (190, 110, 170), 2)
    return {
        "tissue": PIXELS,
        "blank": np.full_like(PIXELS, GLASS),
        "grainy glass": rng.integers(230, 250, PIXELS.shape, np.uint8),
        "noise": rng.integers(0, 255, PIXELS.shape, np.uint8),
        "speck": tissue_on_glass(1280, 1024, (700, 300, 20, 20)),
        "thin walls": thin_walls,
        "repeating": np.tile(PIXELS[100:132, 100:132], (32, 40, 1)),
    }


def downsample_with_stretch(pixels, factor):
    """Crop three pixels before reducing, as a scanner that rounds its levels' sizes does."""
    return cv2.resize(pixels[:-3, :-3], (1280 // factor, 1024 // factor), interpolation=cv2.INTER_AREA)


REDUCERS = {
    "average": downsample_image,
    "nearest": lambda pixels, factor: pixels[::factor, ::factor],
    "stretched": downsample_with_stretch,
}


@pytest.mark.slow
@pytest.mark.parametrize("reducer", REDUCERS)
def test_sound_slides_open_however_their_levels_were_made(reducer, tmp_path):
    for name, pixels in draw_sound_slides().items():
        levels = [pixels, *(REDUCERS[reducer](pixels, factor) for factor in (2, 4, 8))]
        assert write_and_count_levels(tmp_path / f"{name}.tif", levels, compression="jpeg") == 4


@pytest.mark.slow
@pytest.mark.parametrize("reducer", ["average", "nearest"])
def test_real_sections_open(reducer, shared_data, tmp_path):
    for path in [shared_data / "slides/lung-overview.jpg", *sorted(shared_data.glob("pen/*.jpg"))]:
        pixels = np.asarray(Image.open(path).convert("RGB"))
        levels = [pixels, *(REDUCERS[reducer](pixels, factor) for factor in (4, 16))]
        options = {"compression": "jpeg", "compressionargs": {"level": 30}}
        assert write_and_count_levels(tmp_path / f"{path.stem}.tif", levels, **options) == 3
