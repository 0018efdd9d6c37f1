"""A CZI is tiled as ZEN displays it, and as stored for the models that were trained on that."""

import numpy as np
import pytest
from sample_data import TINY_SETTINGS, psnr, write_table
from sample_slides import read_whole_slide, tissue_section, write_raw_czi

import wsi_ipf

SHOWN = tissue_section(320, 256)


def linear(gamma=0.45, white=255, low=0.0, high=1.0, shown=SHOWN):
    """What a camera stored, for ZEN to show `shown`."""
    return np.rint(white * (low + (high - low) * (shown / 255) ** (1 / gamma))).astype("u1" if white == 255 else "u2")


def assert_shown(path):
    assert np.abs(read_whole_slide(path).astype(int) - SHOWN).max() <= 3


@pytest.mark.parametrize(
    ("gamma", "low", "high"), [(0.45, 0, 1), (0.7, 0, 1), (1.3, 0, 1), (1, 0.1, 0.9), (0.45, 0.02, 0.7)]
)
def test_gamma_and_black_and_white_points_are_applied(gamma, low, high, tmp_path):
    display = f"<Low>{low}</Low><High>{high}</High><Gamma>{gamma}</Gamma>"
    assert_shown(write_raw_czi(tmp_path / "a.czi", linear(gamma, 255, low, high), display=display))


def test_the_cameras_gamma_serves_only_without_a_display_setting(tmp_path):
    camera = "<HardwareSetting><GammaDefault>0.45</GammaDefault></HardwareSetting>"
    assert_shown(write_raw_czi(tmp_path / "a.czi", linear(), other=camera))
    assert_shown(write_raw_czi(tmp_path / "b.czi", SHOWN, display="", other=camera))


def test_a_drawn_curve_passes_through_its_points(tmp_path):
    greys = np.tile(np.array([0, 51, 153, 255], np.uint8)[:, None, None], (1, 4, 3))
    path = write_raw_czi(tmp_path / "a.czi", greys, display="<Mode>Spline</Mode><Points>0.2,0.4 0.6,0.8</Points>")
    assert read_whole_slide(path)[:, 0, 0].tolist() == [0, 102, 204, 255]


@pytest.mark.parametrize("declared", [None, 8, 12, 14, 16])
@pytest.mark.parametrize("used", [10, 12, 14, 16])
def test_the_bits_in_use_set_the_brightness_whatever_is_declared(used, declared, tmp_path):
    assert_shown(write_raw_czi(tmp_path / "a.czi", linear(white=2**used - 1), declared, "<Gamma>0.45</Gamma>"))


@pytest.mark.parametrize("declared", [None, 12, 16])
def test_an_unscanned_border_of_65535_is_white_and_darkens_nothing(declared, tmp_path):
    samples = linear(white=4095)
    samples[:20] = 65535
    pixels = read_whole_slide(write_raw_czi(tmp_path / "a.czi", samples, declared, "<Gamma>0.45</Gamma>"))
    assert pixels[:20].min() == 255
    assert np.abs(pixels[20:].astype(int) - SHOWN[20:]).max() <= 3


@pytest.mark.parametrize("high", [0.8, 0.8 * 4095 / 65535])
def test_a_white_point_may_count_from_the_cameras_range_or_the_sample_types(high, tmp_path):
    display = f"<High>{high}</High><Gamma>0.45</Gamma>"
    assert_shown(write_raw_czi(tmp_path / "a.czi", linear(white=4095, high=0.8), 12, display))


@pytest.mark.parametrize(("white", "bits", "scale"), [(255, 8, 1), (4095, 12, 255 / 4095), (4095, None, 255 / 65535)])
def test_stored_colour_ignores_the_display_setting(white, bits, scale, tmp_path):
    samples = linear(white=white)
    path = write_raw_czi(tmp_path / "a.czi", samples, bits, "<High>0.6</High><Gamma>0.45</Gamma>")
    np.testing.assert_array_equal(read_whole_slide(path, czi_colour="stored"), np.rint(samples * scale))


@pytest.mark.parametrize("compression", [1, 4])
def test_a_raw_block_that_is_flagged_as_compressed_is_read(compression, tmp_path):
    np.testing.assert_array_equal(
        read_whole_slide(write_raw_czi(tmp_path / "a.czi", SHOWN, compression=compression)), SHOWN
    )


def test_a_released_model_gets_stored_pixels_and_a_new_one_displayed_ones(released, tmp_path):
    rows = []
    for case in range(4):
        samples = linear(shown=tissue_section(320, 256, seed=case))
        write_raw_czi(tmp_path / f"{case}.czi", samples, display="<Gamma>0.45</Gamma>", mpp=7.7)
        rows.append((f"new{case}", ("IPF", "NSIP")[case % 2], f"{case}.czi"))
    wsi_ipf.tile(write_table(tmp_path / "cohort.csv", rows), tmp_path / "store", size=16)
    wsi_ipf.train(tmp_path / "store", tmp_path / "new", **TINY_SETTINGS)
    shown = tissue_section(320, 256, seed=9)
    slide = write_raw_czi(tmp_path / "unseen.czi", linear(shown=shown), display="<Gamma>0.45</Gamma>", mpp=7.7)

    for model, expected in ((released / "model", linear(shown=shown)), (tmp_path / "new", shown)):
        output = tmp_path / f"by-{model.name}"
        wsi_ipf.predict(model, slide, output, patch_um=492.8)
        (table,) = (path for path in output.rglob("patches.csv") if path.with_name("parts").is_dir())
        patches = wsi_ipf.Store.open(table.parent).view().load()
        assert psnr(patches.mean((0, 1, 2)), expected.mean((0, 1))) > 35, model.name
