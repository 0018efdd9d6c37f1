"""Every format's patches against the pixels that were written or a second reader, and `info`."""

import json
import subprocess
import sys

import numpy as np
import openslide
import pytest
import tifffile
import zarr
from PIL import Image
from pylibCZIrw import czi
from sample_data import area_average, psnr, stain_texture
from sample_slides import downsample_image, tile_into_patches, write_aperio_pyramid, write_czi, write_scn

import wsi_ipf

MPP = 1.76  # a cell is 280 px, and is stored at 32 px: the paper's reduction of 8.75
PIXELS = stain_texture(1403, 843, grain=12)


def svs(folder):
    return write_aperio_pyramid(folder / "a.svs", PIXELS, MPP)


def ome_tiff(folder, planar=False):
    path = folder / "a.ome.tif"
    options = {"tile": (128, 128), "photometric": "rgb", "compression": "zlib"}
    nm = MPP * 1000
    metadata = {"PhysicalSizeX": nm, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": nm, "PhysicalSizeYUnit": "nm"}
    label = np.zeros((600, 900, 3), np.uint8)
    levels = [PIXELS, downsample_image(PIXELS, 4)]
    if planar:
        levels = [np.moveaxis(level, 2, 0) for level in levels]
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(label, metadata={"Name": "label", "PhysicalSizeX": 9, "PhysicalSizeY": 9})
        file.write(levels[0], subifds=1, metadata=metadata, **options)
        file.write(levels[1], subfiletype=1, **options)
    return path


def planar_ome_tiff(folder):
    return ome_tiff(folder, planar=True)


def stripped_tiff(folder):
    tifffile.imwrite(folder / "a.TIF", PIXELS, rowsperstrip=50, resolution=(1e4 / MPP,) * 2, resolutionunit=3)
    return folder / "a.TIF"


def ome_zarr(folder, version=3):
    group = zarr.open_group(folder / "a.ome.zarr", mode="w", zarr_format=version)
    datasets = []
    for index, factor in enumerate((1, 2)):
        channels_first = np.moveaxis(downsample_image(PIXELS, factor), 2, 0)
        group.create_array(str(index), data=channels_first[None, :, None])
        scale = {"type": "scale", "scale": [1, 1, 1, MPP * factor, MPP * factor]}
        datasets.append({"path": str(index), "coordinateTransformations": [scale]})
    pyramid = {
        "axes": [{"name": name} for name in "tcz"] + [{"name": name, "unit": "micrometer"} for name in "yx"],
        "datasets": datasets,
    }
    group.attrs.update({"ome": {"multiscales": [pyramid]}} if version == 3 else {"multiscales": [pyramid]})
    return folder / "a.ome.zarr"


def older_ome_zarr(folder):
    return ome_zarr(folder, version=2)


def jpeg_xr_czi(folder, steps=(1, 2, 4, 8)):
    # The second scene's pyramid is out of step with the first's.
    return write_czi(folder / "a.czi", {3: (-5000, 77, PIXELS[:, :701]), 5: (-4299, 77, PIXELS[:, 701:])}, MPP, steps)


def czi_in_steps_of_three(folder):
    return jpeg_xr_czi(folder, (1, 3, 9))


def flat_czi(folder):
    return jpeg_xr_czi(folder, (1,))


def libczi(compression, scale=1):
    """Return a writer that uses Zeiss's own library, in 16 bits if the samples are scaled up."""

    def write(folder):
        with czi.create_czi(str(folder / "a.czi"), compression_options=compression) as file:
            bgr = PIXELS[..., ::-1].astype(np.uint8 if scale == 1 else np.uint16) * scale
            file.write(np.ascontiguousarray(bgr[:, :900]), location=(-30, -20), scene=0)
            file.write(np.ascontiguousarray(bgr[:, 900:]), location=(870, -20), scene=1)
            file.write_metadata(scale_x=MPP / 1e6, scale_y=MPP / 1e6)
        return folder / "a.czi"

    write.__name__ = f"{compression}{scale}"
    return write


def leica_with_bounds(folder):
    return write_scn(folder / "a.scn", PIXELS[:840, :1400], MPP, (1002, 517))


WRITERS = [
    svs,
    ome_tiff,
    planar_ome_tiff,
    stripped_tiff,
    ome_zarr,
    older_ome_zarr,
    leica_with_bounds,
    jpeg_xr_czi,
    czi_in_steps_of_three,
    flat_czi,
    libczi("uncompressed:"),
    libczi("zstd0:"),
    libczi("zstd1:"),
    libczi("zstd1:PreProcess=HiLoByteUnpack", 257),
]


@pytest.mark.slow
@pytest.mark.parametrize("write", WRITERS, ids=lambda write: write.__name__)
def test_patches_match_an_area_average_of_what_was_written(write, tmp_path):
    path = write(tmp_path)
    assert wsi_ipf.slide_info(path)["mpp"] == pytest.approx(MPP)
    patches = tile_into_patches(path, tmp_path, size=32)
    assert set(patches) == {(x, y, 280) for x in range(0, 1121, 280) for y in range(0, 561, 280)}
    for (x, y, size), patch in patches.items():
        on_seam = path.suffix == ".czi" and x < 701 < x + size  # each scene's pyramid drops its last few columns
        expected = area_average(PIXELS[y : y + size, x : x + size], 32, 32)
        assert psnr(patch, expected) > (25 if on_seam else 31), (x, y)


@pytest.mark.slow
def test_a_picture_with_a_pixel_size_is_a_slide(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    patches = tile_into_patches(tmp_path / "a.png", tmp_path, mpp=MPP, size=280)
    np.testing.assert_array_equal(patches[1120, 560, 280], PIXELS[560:840, 1120:1400])


def test_the_test_czi_is_one_that_libczi_reads(tmp_path):
    with czi.open_czi(str(jpeg_xr_czi(tmp_path))) as file:
        assert psnr(file.read()[..., ::-1], PIXELS) > 35


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cell_px"),
    [
        ("CMU-1-Small-Region.svs", 988),
        ("tcga-jpeg2000-no-mpp.svs", 1100),
        ("lymph-node-flat-no-mpp.tif", 700),
        ("camelyon-wsi.dcm", 256),
    ],
)
def test_real_slides_agree_with_openslide(name, cell_px, shared_data, tmp_path):
    path = shared_data / "slides" / name
    patches = tile_into_patches(path, tmp_path, patch_px=cell_px)
    assert patches
    with openslide.OpenSlide(path) as reference:
        for (x, y, size), patch in patches.items():
            full = np.asarray(reference.read_region((x, y), 0, (size, size)).convert("RGB"))
            assert psnr(patch, area_average(full, 256, 256)) > 27


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("fluorescence-bgr24.czi", "not fluorescence"),
        ("gray16-two-scenes-pyramid.czi", "a fluorescence channel"),
        ("axioscan-7-channels.czi", "7 channels"),
        ("boxes-72dpi.tiff", "--mpp"),
        ("tcga-jpeg2000-no-mpp.svs", "--mpp"),
    ],
)
def test_real_files_are_refused_by_cause(name, cause, shared_data, tmp_path, run):
    status, text = run("tile", shared_data / "slides" / name, "-o", tmp_path / "store")
    assert status == 2
    assert name in text
    assert cause in text


def test_info_describes_a_slide(tmp_path, run):
    _, printed = run("info", svs(tmp_path), "--json")
    info = json.loads(printed)
    assert info["format"] == "aperio"
    assert info["width"] == 1403
    assert info["height"] == 843
    assert info["mpp"] == MPP
    assert [level["downsample"] for level in info["levels"]] == [1, 4]


@pytest.mark.slow
def test_info_tile_and_help_never_import_torch(tmp_path):
    path = svs(tmp_path)
    for arguments in (["--help"], ["info", path], ["tile", path, "-o", tmp_path / "store"]):
        process = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "wsi_ipf", *arguments],
            capture_output=True,
            text=True,
            check=True,
        )
        imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
        assert "typer" in imported
        assert "torch" not in imported
