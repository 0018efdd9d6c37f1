"""Each reader's patches against the pixels that were written, or against a second reader."""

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
from sample_data import area_average, psnr, stain_texture, tissue_on_glass
from sample_slides import write_czi, write_scn

import wsi_ipf
from wsi_ipf.pathology.demo.slides import write_svs
from wsi_ipf.pathology.slides import canvas
from wsi_ipf.pathology.slides.base import Box, composite_on_white, level_downsample
from wsi_ipf.pathology.slides.formats import open_slide

MPP = 1.76  # a cell is 280 px, and is stored at 32 px: the paper's reduction of 8.75
PIXELS = stain_texture(1403, 843, grain=12)


def reduced(pixels, factor):
    rows, columns = (side // factor for side in pixels.shape[:2])
    return area_average(pixels[: rows * factor, : columns * factor], columns, rows)


def svs(folder):
    path = folder / "a.svs"
    with tifffile.TiffWriter(path) as file:
        for factor in (1, 16, 4):
            tile = None if factor == 16 else (240, 240)
            file.write(
                reduced(PIXELS, factor),
                tile=tile,
                compression="jpeg",
                description=f"Aperio Image\r\n|MPP = {MPP}",
                metadata=None,
            )
    return path


def ome_tiff(folder, planar=False):
    path, options = folder / "a.ome.tif", {"tile": (128, 128), "photometric": "rgb", "compression": "zlib"}
    metadata = {
        f"PhysicalSize{axis}{unit}": value for axis in "XY" for unit, value in (("", MPP * 1000), ("Unit", "nm"))
    }
    levels = [np.moveaxis(level, 2, 0) if planar else level for level in (PIXELS, reduced(PIXELS, 4))]
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(
            np.zeros((600, 900, 3), np.uint8), metadata={"Name": "label", "PhysicalSizeX": 9, "PhysicalSizeY": 9}
        )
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
    for name, factor in enumerate((1, 2)):
        group.create_array(str(name), data=np.moveaxis(reduced(PIXELS, factor), 2, 0)[None, :, None])
    pyramid = {
        "axes": [{"name": name} for name in "tcz"] + [{"name": name, "unit": "micrometer"} for name in "yx"],
        "datasets": [
            {"path": str(n), "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 1, *[MPP * 2**n] * 2]}]}
            for n in (0, 1)
        ],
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
    *(svs, ome_tiff, planar_ome_tiff, stripped_tiff, ome_zarr, older_ome_zarr, leica_with_bounds),
    *(jpeg_xr_czi, czi_in_steps_of_three, flat_czi),
    *(libczi("uncompressed:"), libczi("zstd0:"), libczi("zstd1:"), libczi("zstd1:PreProcess=HiLoByteUnpack", 257)),
]


def tiled(path, folder, **settings):
    view = wsi_ipf.tile(path, folder / "store", **settings).store.view()
    return {(row.x, row.y, row.size): patch for row, patch in zip(view.rows(), view.patches(), strict=True)}


@pytest.mark.parametrize("write", WRITERS, ids=lambda write: write.__name__)
def test_patches_match_an_area_average_of_what_was_written(write, tmp_path):
    path = write(tmp_path)
    assert wsi_ipf.slide_info(path)["mpp"] == pytest.approx(MPP)
    patches = tiled(path, tmp_path, size=32)
    assert set(patches) == {(x, y, 280) for x in range(0, 1121, 280) for y in range(0, 561, 280)}
    for (x, y, size), patch in patches.items():
        on_seam = path.suffix == ".czi" and x < 701 < x + size  # each scene's pyramid drops its last few columns
        assert psnr(patch, area_average(PIXELS[y : y + size, x : x + size], 32, 32)) > (25 if on_seam else 31), (x, y)


def test_a_picture_with_a_pixel_size_is_a_slide(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    patches = tiled(tmp_path / "a.png", tmp_path, mpp=MPP, size=280)
    np.testing.assert_array_equal(patches[1120, 560, 280], PIXELS[560:840, 1120:1400])


def test_the_test_czi_is_one_that_libczi_reads(tmp_path):
    with czi.open_czi(str(jpeg_xr_czi(tmp_path))) as file:
        assert psnr(file.read()[..., ::-1], PIXELS) > 35


def test_one_scene_keeps_the_grid_of_all_scenes(tmp_path):
    scenes = {2: (-900, -50, stain_texture(560, 280)), 4: (-60, 230, stain_texture(560, 560, 1))}
    path = write_czi(tmp_path / "a.czi", scenes, MPP)
    assert wsi_ipf.slide_info(path)["scenes"][1] == {"scene": 4, "x": 840, "y": 280, "width": 560, "height": 560}
    assert set(tiled(path, tmp_path, size=32, scene=4)) == {(x, y, 280) for x in (840, 1120) for y in (280, 560)}
    with pytest.raises(wsi_ipf.InputError, match=r"no scene 0\. Choose from 2, 4"):
        tiled(path, tmp_path, scene=0)


def test_a_small_cache_changes_nothing(tmp_path, monkeypatch):
    path = svs(tmp_path)
    whole = tiled(path, tmp_path / "first", size=140, workers=1)
    monkeypatch.setattr(canvas, "CACHE_BYTES", 1)
    np.testing.assert_equal(tiled(path, tmp_path / "second", size=140, workers=5), whole)


@pytest.mark.parametrize(
    ("full", "level", "expected"),
    [
        ((72201, 59603), (18050, 14900), 4),
        ((72200, 59600), (1128, 931), 64),
        ((1000, 500), (334, 167), 3),
        ((1000, 500), (400, 200), 2.5),
    ],
)
def test_a_rounded_level_keeps_its_whole_downsample(full, level, expected):
    assert level_downsample(full, level) == expected


def test_transparent_pixels_turn_white():
    rgba = np.array([[[0, 0, 0, 0], [10, 20, 30, 255], [55, 55, 55, 51]]], np.uint8)
    assert composite_on_white(rgba).tolist() == [[[255] * 3, [10, 20, 30], [215] * 3]]


@pytest.mark.parametrize("dpi", [72, 96, 300, 600, 1200])
def test_a_print_resolution_is_no_pixel_size(dpi, tmp_path, run):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, tile=(256, 256), resolution=(dpi, dpi))
    status, text = run("tile", tmp_path / "a.tif", "-o", tmp_path / "store")
    assert (status, "--mpp" in text) == (2, True)


@pytest.mark.parametrize("mpp", [0, 352.8, -1, 1e-5])
def test_an_absurd_pixel_size_is_refused(mpp, tmp_path):
    write_svs(tmp_path / "a.svs", PIXELS, mpp)
    with pytest.raises(wsi_ipf.InputError, match="--mpp"):
        wsi_ipf.tile(tmp_path / "a.svs", tmp_path / "store")


def test_fluorescence_is_refused_but_black_surroundings_are_not(tmp_path):
    glowing = np.zeros_like(PIXELS)
    glowing[200:700, 300:1000, 1] = 200
    write_svs(tmp_path / "glowing.svs", glowing, MPP)
    tifffile.imwrite(tmp_path / "channels.ome.tif", np.zeros((4, 600, 600), np.uint16), metadata={"axes": "CYX"})
    for name in ("glowing.svs", "channels.ome.tif"):
        with pytest.raises(wsi_ipf.InputError, match="fluorescence"):
            wsi_ipf.tile(tmp_path / name, tmp_path / "refused", mpp=MPP)
    framed = np.zeros((3000, 3000, 3), np.uint8)
    framed[560:1680, 560:1680] = tissue_on_glass(1120, 1120, (280, 280, 560, 560))
    write_svs(tmp_path / "framed.svs", framed, MPP)
    assert set(tiled(tmp_path / "framed.svs", tmp_path, size=32)) == {
        (x, y, 280) for x in (840, 1120) for y in (840, 1120)
    }


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("CMU-1-Small-Region.svs", 988),
        ("tcga-jpeg2000-no-mpp.svs", 1100),
        ("lymph-node-flat-no-mpp.tif", 700),
        ("camelyon-wsi.dcm", 256),
    ],
)
def test_real_slides_agree_with_openslide(name, cell, shared_data, tmp_path):
    path = shared_data / "slides" / name
    patches = tiled(path, tmp_path, patch_px=cell)
    assert patches
    with openslide.OpenSlide(path) as second:
        for (x, y, size), patch in patches.items():
            full = np.asarray(second.read_region((x, y), 0, (size, size)).convert("RGB"))
            assert psnr(patch, area_average(full, 256, 256)) > 27


@pytest.mark.parametrize("name", ["fluorescence-bgr24.czi", "axioscan-7-channels.czi"])
def test_zeiss_files_decode_as_libczi_decodes_them(name, shared_data):
    path = shared_data / "slides" / name
    with open_slide(path) as slide, czi.open_czi(str(path)) as second:
        level = slide.levels[0]
        ours = {level.decode(tile, 1).tobytes() for tile in level.tiles(Box(0, 0, 1, 1))}
        assert ours == {second.read(plane={"C": channel})[..., ::-1].tobytes() for channel in second.pixel_types}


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
    assert (status, name in text, cause in text) == (2, True, True)


def test_info_describes_a_slide(tmp_path, run):
    facts = json.loads(run("info", svs(tmp_path), "--json")[1])
    assert [facts[key] for key in ("format", "width", "height", "mpp")] == ["aperio", 1403, 843, MPP]
    assert [level["downsample"] for level in facts["levels"]] == [1, 4]


def test_info_tile_and_help_never_import_torch(tmp_path):
    path = svs(tmp_path)
    for arguments in (["--help"], ["info", path], ["tile", path, "-o", tmp_path / "store"]):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "wsi_ipf", *arguments],
            capture_output=True,
            text=True,
            check=True,
        )
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert ("typer" in imported, "torch" in imported) == (True, False)


@pytest.mark.parametrize("chunks", [{"tile": (48, 80)}, {"rowsperstrip": 50, "compression": "zlib"}])
@pytest.mark.parametrize(
    "layout",
    [{"photometric": "rgb", "planarconfig": "separate"}, {"metadata": {"axes": "CYX"}, "photometric": "minisblack"}],
)
def test_planar_colours_read_as_interleaved_ones(layout, chunks, tmp_path):
    pixels = tissue_on_glass(400, 330, (64, 64, 256, 192))
    tifffile.imwrite(tmp_path / "a.ome.tif", pixels.transpose(2, 0, 1), **layout, **chunks)
    tifffile.imwrite(tmp_path / "b.ome.tif", pixels, photometric="rgb")
    planar, interleaved = (
        wsi_ipf.tile(tmp_path / f"{name}.ome.tif", tmp_path / name, mpp=7.7, size=64).store for name in "ab"
    )
    assert len(planar) == 12
    np.testing.assert_array_equal(planar.view().load(), interleaved.view().load())
