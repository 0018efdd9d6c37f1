"""CZI scenes and sub-blocks, and colour: as ZEN displays it, or as stored for the models trained on that."""

import numpy as np
import pytest
from pylibCZIrw import czi
from sample_data import TINY_SETTINGS, psnr, stain_texture, write_table
from sample_slides import read_whole_slide, tile_into_patches, tissue_section, write_czi, write_raw_czi

import wsi_ipf
from wsi_ipf.pathology.slides.base import Box
from wsi_ipf.pathology.slides.formats import open_slide

DISPLAYED = tissue_section(320, 256)


def camera_samples(gamma=0.45, white=255, low=0.0, high=1.0, displayed=DISPLAYED):
    """Return the samples that a camera must have stored for ZEN to display `displayed`."""
    samples = np.rint(white * (low + (high - low) * (displayed / 255) ** (1 / gamma)))
    return samples.astype("u1" if white == 255 else "u2")


def assert_displayed(path):
    assert np.abs(read_whole_slide(path).astype(int) - DISPLAYED).max() <= 3


@pytest.mark.parametrize(
    ("gamma", "low", "high"), [(0.45, 0, 1), (0.7, 0, 1), (1.3, 0, 1), (1, 0.1, 0.9), (0.45, 0.02, 0.7)]
)
def test_gamma_and_black_and_white_points_are_applied(gamma, low, high, tmp_path):
    display = f"<Low>{low}</Low><High>{high}</High><Gamma>{gamma}</Gamma>"
    assert_displayed(write_raw_czi(tmp_path / "a.czi", camera_samples(gamma, low=low, high=high), display=display))


def test_the_cameras_gamma_serves_only_without_a_display_setting(tmp_path):
    camera = "<HardwareSetting><GammaDefault>0.45</GammaDefault></HardwareSetting>"
    assert_displayed(write_raw_czi(tmp_path / "a.czi", camera_samples(), other=camera))
    assert_displayed(write_raw_czi(tmp_path / "b.czi", DISPLAYED, display="", other=camera))


def test_a_drawn_curve_passes_through_its_points(tmp_path):
    greys = np.tile(np.array([0, 51, 153, 255], np.uint8)[:, None, None], (1, 4, 3))
    path = write_raw_czi(tmp_path / "a.czi", greys, display="<Mode>Spline</Mode><Points>0.2,0.4 0.6,0.8</Points>")
    assert read_whole_slide(path)[:, 0, 0].tolist() == [0, 102, 204, 255]


@pytest.mark.parametrize("declared", [None, 8, 12, 14, 16])
@pytest.mark.parametrize("used", [10, 12, 14, 16])
def test_the_bits_in_use_set_the_brightness_whatever_is_declared(used, declared, tmp_path):
    samples = camera_samples(white=2**used - 1)
    assert_displayed(write_raw_czi(tmp_path / "a.czi", samples, bits=declared, display="<Gamma>0.45</Gamma>"))


@pytest.mark.parametrize("declared", [None, 12, 16])
def test_an_unscanned_border_of_65535_is_white_and_darkens_nothing(declared, tmp_path):
    samples = camera_samples(white=4095)
    samples[:20] = 65535
    pixels = read_whole_slide(write_raw_czi(tmp_path / "a.czi", samples, bits=declared, display="<Gamma>0.45</Gamma>"))
    assert pixels[:20].min() == 255
    assert np.abs(pixels[20:].astype(int) - DISPLAYED[20:]).max() <= 3


@pytest.mark.parametrize("high", [0.8, 0.8 * 4095 / 65535])
def test_a_white_point_may_count_from_the_cameras_range_or_the_sample_types(high, tmp_path):
    display = f"<High>{high}</High><Gamma>0.45</Gamma>"
    assert_displayed(write_raw_czi(tmp_path / "a.czi", camera_samples(white=4095, high=0.8), bits=12, display=display))


@pytest.mark.parametrize(("white", "bits", "scale"), [(255, 8, 1), (4095, 12, 255 / 4095), (4095, None, 255 / 65535)])
def test_stored_colour_ignores_the_display_setting(white, bits, scale, tmp_path):
    samples = camera_samples(white=white)
    path = write_raw_czi(tmp_path / "a.czi", samples, bits=bits, display="<High>0.6</High><Gamma>0.45</Gamma>")
    np.testing.assert_array_equal(read_whole_slide(path, czi_colour="stored"), np.rint(samples * scale))


@pytest.mark.parametrize("compression", [1, 4])
def test_a_raw_block_that_is_flagged_as_compressed_is_read(compression, tmp_path):
    path = write_raw_czi(tmp_path / "a.czi", DISPLAYED, compression=compression)
    np.testing.assert_array_equal(read_whole_slide(path), DISPLAYED)


@pytest.mark.slow
def test_a_released_model_gets_stored_pixels_and_a_new_one_displayed_ones(released, tmp_path):
    rows = []
    for case in range(4):
        samples = camera_samples(displayed=tissue_section(320, 256, seed=case))
        write_raw_czi(tmp_path / f"{case}.czi", samples, display="<Gamma>0.45</Gamma>", mpp=7.7)
        rows.append((f"new{case}", ("IPF", "NSIP")[case % 2], f"{case}.czi"))
    wsi_ipf.tile(write_table(tmp_path / "cohort.csv", rows), tmp_path / "store", size=16)
    wsi_ipf.train(tmp_path / "store", tmp_path / "new", **TINY_SETTINGS)
    displayed = tissue_section(320, 256, seed=9)
    stored = camera_samples(displayed=displayed)
    slide = write_raw_czi(tmp_path / "unseen.czi", stored, display="<Gamma>0.45</Gamma>", mpp=7.7)

    for model, expected in ((released / "model", stored), (tmp_path / "new", displayed)):
        output = tmp_path / f"by-{model.name}"
        wsi_ipf.predict(model, slide, output, patch_um=492.8)
        (table,) = (path for path in output.rglob("patches.csv") if path.with_name("parts").is_dir())
        patches = wsi_ipf.Store.open(table.parent).view().load()
        assert psnr(patches.mean((0, 1, 2)), expected.mean((0, 1))) > 35, model.name


def test_one_scene_keeps_the_grid_of_all_scenes(tmp_path):
    scenes = {2: (-900, -50, stain_texture(560, 280)), 4: (-60, 230, stain_texture(560, 560, 1))}
    path = write_czi(tmp_path / "a.czi", scenes, mpp=1.76)  # a cell is 280 px
    assert wsi_ipf.slide_info(path)["scenes"][1] == {"scene": 4, "x": 840, "y": 280, "width": 560, "height": 560}
    patches = tile_into_patches(path, tmp_path, size=32, scene=4)
    assert set(patches) == {(x, y, 280) for x in (840, 1120) for y in (280, 560)}
    with pytest.raises(wsi_ipf.InputError, match=r"no scene 0\. Choose from 2, 4"):
        tile_into_patches(path, tmp_path, scene=0)


@pytest.mark.parametrize("name", ["fluorescence-bgr24.czi", "axioscan-7-channels.czi"])
def test_zeiss_files_decode_as_libczi_decodes_them(name, shared_data):
    path = shared_data / "slides" / name
    with open_slide(path) as slide, czi.open_czi(str(path)) as reference:
        level = slide.levels[0]
        decoded = {level.decode(tile, shrink=1).tobytes() for tile in level.tiles(Box(0, 0, 1, 1))}
        expected = {reference.read(plane={"C": channel})[..., ::-1].tobytes() for channel in reference.pixel_types}
    assert decoded == expected
