"""Every layout that the fast path takes, and what becomes of the others."""

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from sample_data import psnr
from sample_slides import (
    RGB_TILES,
    downsample_image,
    encode_jpeg,
    pad_to_multiple,
    read_whole_slide,
    split_into_tiles,
    tissue_section,
    write_pyramid,
)

import wsi_ipf
from wsi_ipf.pathology.slides import openslide_reader
from wsi_ipf.pathology.slides.base import WindowLevel
from wsi_ipf.pathology.slides.formats import open_slide

PIXELS = tissue_section(600, 440)
LEVELS = [PIXELS, downsample_image(PIXELS, 2), downsample_image(PIXELS, 4)]
CODECS = ["none", "lzw", "packbits", "adobe_deflate", "deflate", "zstd", "lzma", "webp", "png", "jpegxl", "jpegxr"]


def assert_right(path, expected=PIXELS, least=33):
    for downsample in (1, 4):
        assert psnr(read_whole_slide(path, downsample), downsample_image(expected, downsample)) > least, downsample


def retag(path, name, value):
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[0].tags[name].overwrite(value)
    return path


def ycbcr(pixels):
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]]


def jpeg_2000(level):
    return [
        bytes(imagecodecs.jpeg2k_encode(tile, codecformat="j2k", reversible=True)) for tile in split_into_tiles(level)
    ]


@pytest.mark.parametrize("codec", [*CODECS, "jpeg", "jpeg2000"])
@pytest.mark.parametrize("chunks", [{"tile": (64, 176)}, {"rowsperstrip": 48}], ids=["tiles", "strips"])
def test_each_compression(codec, chunks, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, compression=codec, **chunks)
    assert_right(tmp_path / "a.tif")


def test_strips_of_one_row_are_averaged(tmp_path):
    striped = PIXELS.copy()
    striped[::2] //= 2
    tifffile.imwrite(tmp_path / "a.tif", striped, rowsperstrip=1, compression="lzw")
    assert_right(tmp_path / "a.tif", striped, least=45)


@pytest.mark.parametrize("bits", [12, 16])
def test_an_unscanned_border_of_65535_is_white_and_darkens_nothing(bits, tmp_path):
    samples, expected = np.rint(PIXELS / 255 * (2**bits - 1)).astype("u2"), PIXELS.copy()
    samples[:150], expected[:150] = 65535, 255
    tifffile.imwrite(tmp_path / "a.tif", samples, **RGB_TILES)
    np.testing.assert_array_equal(read_whole_slide(tmp_path / "a.tif"), expected)


@pytest.mark.parametrize("codec", ["jpeg", "lzw"])
def test_a_white_hole_in_a_coarse_level_is_made_from_the_finer_one(codec, tmp_path):
    holed = LEVELS[1].copy()
    holed[:128, 128:256] = 255
    path = write_pyramid(tmp_path / "a.tif", [PIXELS, holed], compression=codec)
    assert psnr(read_whole_slide(path, 2), LEVELS[1]) > 33


@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize("byteorder", "<>")
def test_deep_samples_are_scaled_by_the_bits_in_use(bits, byteorder, tmp_path):
    samples = np.rint(PIXELS / 255 * (2**bits - 1)).astype("u2")
    tifffile.imwrite(tmp_path / "a.tif", samples, byteorder=byteorder, **RGB_TILES)
    np.testing.assert_array_equal(read_whole_slide(tmp_path / "a.tif"), PIXELS)


@pytest.mark.parametrize("kind", ["unassalpha", "assocalpha", "unspecified"])
def test_a_fourth_sample(kind, tmp_path):
    alpha = np.full((*PIXELS.shape[:2], 1), 1.0)
    alpha[:100], alpha[100:200] = 0, 0.6
    colours = PIXELS * alpha if kind == "assocalpha" else PIXELS
    samples = np.rint(np.dstack([colours, 255 * alpha])).astype("u1")
    tifffile.imwrite(tmp_path / "a.tif", samples, extrasamples=[kind], **RGB_TILES)
    on_white = np.rint(PIXELS * alpha + 255 * (1 - alpha)).astype("u1")
    assert_right(tmp_path / "a.tif", PIXELS if kind == "unspecified" else on_white, least=45)


@pytest.mark.parametrize("code", [33003, 33004, 33005])
def test_jpeg_2000_of_rgb_as_bio_formats_writes_it(code, tmp_path):
    assert_right(write_pyramid(tmp_path / "a.tif", LEVELS, jpeg_2000, compression=code))


def test_jpeg_2000_as_libvips_writes_it(tmp_path):
    twice_converted = downsample_image(ycbcr(ycbcr(PIXELS).copy()), 2)
    assert_right(write_pyramid(tmp_path / "a.tif", [ycbcr(PIXELS), twice_converted], jpeg_2000, compression=33004))


def test_a_real_libvips_file(shared_data):
    colour = read_whole_slide(shared_data / "slides/libvips-jpeg2000.tif", 4)[:246, :370].mean((0, 1))
    assert colour == pytest.approx([180, 139, 168], abs=2)


@pytest.mark.parametrize("samples", [PIXELS, ycbcr(PIXELS)], ids=["rgb", "ycbcr"])
def test_planar_jpeg_that_is_tagged_ycbcr(samples, tmp_path):
    tiles = [encode_jpeg(tile[..., plane]) for plane in range(3) for tile in split_into_tiles(samples)]
    options = RGB_TILES | {"planarconfig": "separate", "compression": "jpeg"}
    tifffile.imwrite(tmp_path / "a.tif", iter(tiles), shape=(3, 440, 600), dtype="u1", **options)
    assert_right(retag(tmp_path / "a.tif", "PhotometricInterpretation", 6))


def without_app_marker(stream):
    return stream[:2] + stream[4 + int.from_bytes(stream[4:6]) :]


@pytest.mark.parametrize(
    "encode",
    [
        encode_jpeg,
        lambda tile: without_app_marker(encode_jpeg(tile, subsampling="420")),
        lambda tile: without_app_marker(
            encode_jpeg(tile, colorspace="ycbcr", subsampling="444")
        ),  # as Aperio stores RGB
    ],
    ids=["jfif", "subsampled", "unconverted"],
)
def test_jpeg_that_is_tagged_rgb(encode, tmp_path):
    path = write_pyramid(
        tmp_path / "a.tif", [PIXELS], lambda level: map(encode, split_into_tiles(level)), compression="jpeg"
    )
    assert_right(retag(path, "PhotometricInterpretation", 2))


def test_jpeg_tiles_that_stop_at_the_edge_are_not_stretched(tmp_path):
    def encode(level):
        return [encode_jpeg(level[y : y + 128, x : x + 128]) for y in range(0, 440, 128) for x in range(0, 600, 128)]

    assert_right(write_pyramid(tmp_path / "a.tif", [PIXELS], encode, compression="jpeg"))


@pytest.mark.parametrize("sparse", [(0,), (1,), (2,), (1, 2), (0, 1, 2)])
def test_an_empty_tile_comes_from_the_finer_level_or_is_white(sparse, tmp_path):
    widths = [LEVELS[number].shape[1] for number in sparse]

    def encode(level):
        tiles = [encode_jpeg(tile) for tile in split_into_tiles(level)]
        return [b"", *tiles[1:]] if level.shape[1] in widths else tiles

    path = write_pyramid(tmp_path / "a.tif", LEVELS, encode, compression="jpeg")
    holed = PIXELS.copy()
    holed[:128, :128] = 255
    assert psnr(read_whole_slide(path), holed if 0 in sparse else PIXELS) > 33
    assert psnr(read_whole_slide(path, 4), downsample_image(holed if sparse == (0, 1, 2) else PIXELS, 4)) > 33


def test_levels_that_are_padded_to_whole_tiles_keep_their_scale(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as file:
        file.write(PIXELS, subifds=2, tile=(128, 128))
        for level in LEVELS[1:]:
            file.write(pad_to_multiple(level, 128), subfiletype=1, tile=(128, 128))
    assert [level["downsample"] for level in wsi_ipf.slide_info(tmp_path / "a.ome.tif")["levels"]] == [1, 2, 4]
    assert_right(tmp_path / "a.ome.tif")


def test_other_colours_go_to_openslide(tmp_path):
    palette = np.linspace((120, 40, 140), (255, 255, 255), 256).astype("u1")
    indices = PIXELS[..., 1]
    tifffile.imwrite(tmp_path / "palette.tif", indices, tile=(128, 128), colormap=palette.T.astype("u2") * 257)
    assert_right(tmp_path / "palette.tif", palette[indices])
    tifffile.imwrite(tmp_path / "ycbcr.tif", ycbcr(PIXELS), **RGB_TILES | {"photometric": "ycbcr"}, subsampling=(1, 1))
    assert_right(tmp_path / "ycbcr.tif")


def test_other_compressions_go_to_tiffslide(tmp_path):
    path = write_pyramid(tmp_path / "a.tif", LEVELS, compression="lerc")
    with open_slide(path) as slide:
        assert isinstance(slide.levels[0], WindowLevel)
    assert_right(path, least=60)


def write_ventana(path, overlap):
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
    assert_right(write_ventana(tmp_path / "a.bif", 0))
    assert wsi_ipf.slide_info(tmp_path / "a.bif")["mpp"] == 0.465
    with pytest.raises(wsi_ipf.InputError, match=r"b\.bif: its layout is not supported"):
        open_slide(write_ventana(tmp_path / "b.bif", 20))


@pytest.mark.parametrize(
    ("unit", "per_pixel"), [("micron", 0.5), ("um", 0.5), ("\\u00B5m", 0.5), ("nm", 500), ("mm", 5e-4), ("pixel", None)]
)
def test_imagej_units(unit, per_pixel, tmp_path):
    resolution = (1 / (per_pixel or 1),) * 2
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, imagej=True, resolution=resolution, metadata={"unit": unit})
    assert wsi_ipf.slide_info(tmp_path / "a.tif")["mpp"] == (pytest.approx(0.5) if per_pixel else None)


def test_only_a_damaged_file_is_called_corrupt(tmp_path, run):
    tifffile.imwrite(tmp_path / "inks.tif", np.dstack([PIXELS, PIXELS[..., 0]]), photometric="separated")
    tifffile.imwrite(tmp_path / "unknown.tif", PIXELS, **RGB_TILES)
    retag(tmp_path / "unknown.tif", "Compression", 40000)
    (tmp_path / "other.vsi").write_bytes(bytes(99))
    whole = write_pyramid(tmp_path / "whole.tif", [PIXELS]).read_bytes()
    (tmp_path / "cut.tif").write_bytes(whole[: len(whole) // 2])
    for name in ("inks.tif", "unknown.tif", "other.vsi", "cut.tif"):
        status, output = run("tile", tmp_path / name, "-o", tmp_path / "store", "--mpp", 4)
        assert (status, name in output, "corrupt" in output) == (2, True, name == "cut.tif"), output


def test_an_old_openslide_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(openslide_reader.openslide, "__library_version__", "4.0.0")
    with pytest.raises(wsi_ipf.InputError, match=r"a\.bif: needs OpenSlide 4\.0\.1"):
        open_slide(write_ventana(tmp_path / "a.bif", 0))
