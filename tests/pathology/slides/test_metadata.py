"""Fluorescence and focus stacks are known by the metadata, however bright the pixels are. So are pixel sizes."""

from html import escape

import numpy as np
import pytest
import tifffile
from sample_slides import RGB_TILES, read_whole_slide, tissue_section, write_ome_tiff, write_raw_czi, write_scn

import wsi_ipf
from wsi_ipf.pathology.demo.slides import write_svs

PIXELS = tissue_section(320, 256)
BRIGHTFIELD = [
    {},
    {"Fluor": "TL Brightfield"},
    {"Fluor": "H&E", "IlluminationType": "Transmitted"},
    {"ContrastMethod": "Brightfield", "EmissionWavelength": "550"},
    {"Name": "Brightfield", "EmissionWavelength": "550"},
    {"Name": "Brightfield", "Fluor": "None"},
    {"Fluor": "H&E"},
    {"Fluor": "Masson trichrome"},
]
FLUORESCENT = [
    {"Fluor": "DAPI"},
    {"IlluminationType": "Epifluorescence"},
    {"ContrastMethod": "Fluorescence"},
    {"AcquisitionMode": "LaserScanningConfocalMicroscopy"},
    {"ExcitationWavelength": "488"},
    {"Name": "FITC"},
    {"Name": "DAPI", "Fluor": "None"},
    {"Name": "Red", "EmissionWavelength": "610"},
    {"Fluor": "Eosin", "ContrastMethod": "Fluorescence"},
]


def ome_tiff(folder, fields):
    return write_ome_tiff(folder / "a.ome.tif", [("scan", PIXELS, 4, fields)])


def czi(folder, fields):
    channel = "".join(f"<{name}>{escape(value)}</{name}>" for name, value in fields.items())
    return write_raw_czi(folder / "a.czi", PIXELS, channel=channel)


def assert_refused(path, cause):
    with pytest.raises(wsi_ipf.InputError, match=rf"{path.name}: .*{cause}"):
        wsi_ipf.tile(path, path.with_name("store"), mpp=4)


@pytest.mark.parametrize("write", [ome_tiff, czi])
def test_channel_fields(write, tmp_path):
    for fields in BRIGHTFIELD:
        np.testing.assert_array_equal(read_whole_slide(write(tmp_path, fields)), PIXELS, str(fields))
    for fields in FLUORESCENT:
        assert_refused(write(tmp_path, fields), "a fluorescence channel")


@pytest.mark.parametrize("one_directory", [False, True], ids=["small", "as past 4 GB"])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)], ids=["8 bits", "16 bits"])
def test_imagej_composites(scale, one_directory, tmp_path):
    def write(*labels):
        planes = np.moveaxis(PIXELS * scale, 2, 0)
        metadata = {"axes": "CYX", "mode": "composite", "Labels": labels}
        tifffile.imwrite(tmp_path / "a.tif", planes, imagej=True, truncate=one_directory, metadata=metadata)
        return tmp_path / "a.tif"

    np.testing.assert_array_equal(read_whole_slide(write("Red", "Green", "Blue")), PIXELS)
    assert_refused(write("DAPI", "FITC", "Cy5"), "a fluorescence channel")


def test_aperio(tmp_path):
    tifffile.imwrite(tmp_path / "a.svs", PIXELS, description="Aperio Image\r\n|MPP = 4|Dye = DAPI", **RGB_TILES)
    assert_refused(tmp_path / "a.svs", "a fluorescence channel")


def test_qptiff(tmp_path):
    def write(mode):
        xml = f"<PerkinElmer-QPI-ImageDescription><Mode>im_{mode}</Mode></PerkinElmer-QPI-ImageDescription>"
        tifffile.imwrite(tmp_path / "a.qptiff", PIXELS, description=xml, software="PerkinElmer-QPI", **RGB_TILES)
        return tmp_path / "a.qptiff"

    np.testing.assert_array_equal(read_whole_slide(write("Brightfield")), PIXELS)
    assert_refused(write("Fluorescence"), "a fluorescence channel")


def test_leica(tmp_path):
    path = write_scn(tmp_path / "a.scn", PIXELS, mpp=4, corner=(10, 10))
    content = path.read_bytes().replace(b">brightfield<", b">fluorescence<")
    content = content.replace(b"2020-01-01", b"2020-1-01")  # so that the file's offsets still hold
    path.write_bytes(content)
    assert_refused(path, "a fluorescence channel")


def test_hamamatsu(tmp_path):
    tags = [(65420, "I", 1, 1, False), (271, "s", 0, "Hamamatsu", False), (65434, "s", 0, "FITC", False)]
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, extratags=tags, metadata=None)
    assert_refused(tmp_path / "a.tif", "a fluorescence channel")


def test_focus_stacks(tmp_path):
    stack = np.stack([PIXELS] * 3)
    tifffile.imwrite(tmp_path / "a.ome.tif", stack, photometric="rgb", metadata={"axes": "ZYXS"})
    tifffile.imwrite(tmp_path / "imagej.tif", stack, imagej=True, metadata={"axes": "ZYXS"})
    with tifffile.TiffWriter(tmp_path / "a.svs") as file:
        for pixels in (PIXELS, PIXELS[::4, ::4], PIXELS, PIXELS):
            file.write(pixels, description="Aperio Image\r\n|MPP = 4", **RGB_TILES)
    for name in ("a.ome.tif", "imagej.tif", "a.svs"):
        assert_refused(tmp_path / name, "focus stack of 3 planes")


@pytest.mark.parametrize(
    ("unit", "per_pixel"), [("micron", 0.5), ("um", 0.5), ("\\u00B5m", 0.5), ("nm", 500), ("mm", 5e-4), ("pixel", None)]
)
def test_imagej_units(unit, per_pixel, tmp_path):
    resolution = (1 / (per_pixel or 1),) * 2
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, imagej=True, resolution=resolution, metadata={"unit": unit})
    assert wsi_ipf.slide_info(tmp_path / "a.tif")["mpp"] == (pytest.approx(0.5) if per_pixel else None)


@pytest.mark.parametrize("dpi", [72, 96, 300, 600, 1200])
def test_a_print_resolution_is_no_pixel_size(dpi, tmp_path, run):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, tile=(256, 256), resolution=(dpi, dpi))
    status, text = run("tile", tmp_path / "a.tif", "-o", tmp_path / "store")
    assert status == 2
    assert "--mpp" in text


@pytest.mark.parametrize("mpp", [0, 352.8, -1, 1e-5])
def test_an_absurd_pixel_size_is_refused(mpp, tmp_path):
    write_svs(tmp_path / "a.svs", PIXELS, mpp)
    with pytest.raises(wsi_ipf.InputError, match="--mpp"):
        wsi_ipf.tile(tmp_path / "a.svs", tmp_path / "store")
