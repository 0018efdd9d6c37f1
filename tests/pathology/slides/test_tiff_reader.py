"""Padded TIFF levels, the fallbacks to OpenSlide and tiffslide, and the TIFF files that are refused."""

import cv2
import numpy as np
import pytest
import tifffile
from sample_slides import (
    RGB_TILES,
    assert_reads_as,
    downsample_image,
    overwrite_tiff_tag,
    pad_to_multiple,
    tissue_section,
    write_pyramid,
)

import wsi_ipf
from wsi_ipf.pathology.slides import openslide_reader
from wsi_ipf.pathology.slides.base import WindowLevel
from wsi_ipf.pathology.slides.formats import open_slide

PIXELS = tissue_section(600, 440)
LEVELS = [PIXELS, downsample_image(PIXELS, 2), downsample_image(PIXELS, 4)]


def test_levels_that_are_padded_to_whole_tiles_keep_their_scale(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as file:
        file.write(PIXELS, subifds=2, tile=(128, 128))
        for level in LEVELS[1:]:
            file.write(pad_to_multiple(level, 128), subfiletype=1, tile=(128, 128))
    assert [level["downsample"] for level in wsi_ipf.slide_info(tmp_path / "a.ome.tif")["levels"]] == [1, 2, 4]
    assert_reads_as(tmp_path / "a.ome.tif", PIXELS)


def test_other_colours_go_to_openslide(tmp_path):
    palette = np.linspace((120, 40, 140), (255, 255, 255), 256).astype("u1")
    indices = PIXELS[..., 1]
    tifffile.imwrite(tmp_path / "palette.tif", indices, tile=(128, 128), colormap=palette.T.astype("u2") * 257)
    assert_reads_as(tmp_path / "palette.tif", palette[indices])
    ycbcr = cv2.cvtColor(PIXELS, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]]
    tifffile.imwrite(tmp_path / "ycbcr.tif", ycbcr, **RGB_TILES | {"photometric": "ycbcr"}, subsampling=(1, 1))
    assert_reads_as(tmp_path / "ycbcr.tif", PIXELS)


def test_other_compressions_go_to_tiffslide(tmp_path):
    path = write_pyramid(tmp_path / "a.tif", LEVELS, compression="lerc")
    with open_slide(path) as slide:
        assert isinstance(slide.levels[0], WindowLevel)
    assert_reads_as(path, PIXELS, min_psnr=60)


def write_ventana(path, overlap):
    """Write a Ventana BIF file that OpenSlide refuses, whose first two tiles overlap by `overlap` pixels."""
    scan = '<iScan Magnification="20" ScanRes="0.465"/>'
    joint = f'<TileJointInfo Tile1="1" Tile2="2" Direction="LEFT" OverlapX="{overlap}" OverlapY="0" Confidence="100"/>'
    layout = (
        f'<EncodeInfo><SlideInfo>{scan}</SlideInfo><SlideStitchInfo><ImageInfo AOIScanned="1" Width="128" '
        f'Height="128" NumRows="4" NumCols="5" Pos-X="0" Pos-Y="0">{joint}</ImageInfo></SlideStitchInfo>'
        '<AoiOrigin><AOI0 OriginX="0" OriginY="0"/></AoiOrigin></EncodeInfo>'
    )
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        for pixels, name, xml in ((PIXELS[:99], "Label_Image", scan), (PIXELS, "level=0 mag=20 quality=90", layout)):
            file.write(pixels, description=name, extratags=[(700, 1, len(xml), xml.encode(), False)], **RGB_TILES)
    return path


def test_a_ventana_file_that_openslide_refuses_is_read_unless_its_tiles_overlap(tmp_path):
    path = write_ventana(tmp_path / "a.bif", overlap=0)
    assert_reads_as(path, PIXELS)
    assert wsi_ipf.slide_info(tmp_path / "a.bif")["mpp"] == 0.465
    with pytest.raises(wsi_ipf.InputError, match=r"b\.bif: its layout is not supported"):
        open_slide(write_ventana(tmp_path / "b.bif", overlap=20))


def test_an_old_openslide_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(openslide_reader.openslide, "__library_version__", "4.0.0")
    with pytest.raises(wsi_ipf.InputError, match=r"a\.bif: needs OpenSlide 4\.0\.1"):
        open_slide(write_ventana(tmp_path / "a.bif", overlap=0))


def test_only_a_damaged_file_is_called_corrupt(tmp_path, run):
    tifffile.imwrite(tmp_path / "inks.tif", np.dstack([PIXELS, PIXELS[..., 0]]), photometric="separated")
    tifffile.imwrite(tmp_path / "unknown.tif", PIXELS, **RGB_TILES)
    overwrite_tiff_tag(tmp_path / "unknown.tif", "Compression", 40000)
    (tmp_path / "other.vsi").write_bytes(bytes(99))
    whole = write_pyramid(tmp_path / "whole.tif", [PIXELS]).read_bytes()
    (tmp_path / "cut.tif").write_bytes(whole[: len(whole) // 2])
    for name in ("inks.tif", "unknown.tif", "other.vsi", "cut.tif"):
        status, output = run("tile", tmp_path / name, "-o", tmp_path / "store", "--mpp", 4)
        assert status == 2, output
        assert name in output, output
        assert ("corrupt" in output) == (name == "cut.tif"), output
