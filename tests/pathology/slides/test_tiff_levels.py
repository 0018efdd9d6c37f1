"""Every TIFF layout that the fast path decodes."""

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from sample_data import psnr, tissue_on_glass
from sample_slides import (
    RGB_TILES,
    assert_reads_as,
    downsample_image,
    encode_jpeg,
    overwrite_tiff_tag,
    read_whole_slide,
    split_into_tiles,
    tissue_section,
    write_pyramid,
)

import wsi_ipf

PIXELS = tissue_section(600, 440)
LEVELS = [PIXELS, downsample_image(PIXELS, 2), downsample_image(PIXELS, 4)]
CODECS = ["none", "lzw", "packbits", "adobe_deflate", "deflate", "zstd", "lzma", "webp", "png", "jpegxl", "jpegxr"]


def to_ycbcr(pixels):
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]]


def encode_jpeg_2000(level):
    return [
        bytes(imagecodecs.jpeg2k_encode(tile, codecformat="j2k", reversible=True)) for tile in split_into_tiles(level)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("codec", [*CODECS, "jpeg", "jpeg2000"])
@pytest.mark.parametrize("chunks", [{"tile": (64, 176)}, {"rowsperstrip": 48}], ids=["tiles", "strips"])
def test_each_compression(codec, chunks, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, compression=codec, **chunks)
    assert_reads_as(tmp_path / "a.tif", PIXELS)


def test_strips_of_one_row_are_averaged(tmp_path):
    striped = PIXELS.copy()
    striped[::2] //= 2
    tifffile.imwrite(tmp_path / "a.tif", striped, rowsperstrip=1, compression="lzw")
    assert_reads_as(tmp_path / "a.tif", striped, min_psnr=45)


@pytest.mark.parametrize("bits", [12, 16])
def test_an_unscanned_border_of_65535_is_white_and_darkens_nothing(bits, tmp_path):
    samples = np.rint(PIXELS / 255 * (2**bits - 1)).astype("u2")
    samples[:150] = 65535
    expected = PIXELS.copy()
    expected[:150] = 255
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
    alpha[:100] = 0
    alpha[100:200] = 0.6
    colours = PIXELS * alpha if kind == "assocalpha" else PIXELS
    samples = np.rint(np.dstack([colours, 255 * alpha])).astype("u1")
    tifffile.imwrite(tmp_path / "a.tif", samples, extrasamples=[kind], **RGB_TILES)
    on_white = np.rint(PIXELS * alpha + 255 * (1 - alpha)).astype("u1")
    assert_reads_as(tmp_path / "a.tif", PIXELS if kind == "unspecified" else on_white, min_psnr=45)


@pytest.mark.parametrize("code", [33003, 33004, 33005])
def test_jpeg_2000_of_rgb_as_bio_formats_writes_it(code, tmp_path):
    path = write_pyramid(tmp_path / "a.tif", LEVELS, encode_jpeg_2000, compression=code)
    assert_reads_as(path, PIXELS)


def test_jpeg_2000_as_libvips_writes_it(tmp_path):
    twice_converted = downsample_image(to_ycbcr(to_ycbcr(PIXELS).copy()), 2)
    path = write_pyramid(tmp_path / "a.tif", [to_ycbcr(PIXELS), twice_converted], encode_jpeg_2000, compression=33004)
    assert_reads_as(path, PIXELS)


@pytest.mark.slow
def test_a_real_libvips_file(shared_data):
    colour = read_whole_slide(shared_data / "slides/libvips-jpeg2000.tif", 4)[:246, :370].mean((0, 1))
    assert colour == pytest.approx([180, 139, 168], abs=2)


@pytest.mark.parametrize("samples", [PIXELS, to_ycbcr(PIXELS)], ids=["rgb", "ycbcr"])
def test_planar_jpeg_that_is_tagged_ycbcr(samples, tmp_path):
    tiles = [encode_jpeg(tile[..., plane]) for plane in range(3) for tile in split_into_tiles(samples)]
    options = RGB_TILES | {"planarconfig": "separate", "compression": "jpeg"}
    tifffile.imwrite(tmp_path / "a.tif", iter(tiles), shape=(3, 440, 600), dtype="u1", **options)
    path = overwrite_tiff_tag(tmp_path / "a.tif", "PhotometricInterpretation", 6)
    assert_reads_as(path, PIXELS)


def without_app_marker(stream):
    """Remove a JPEG stream's first segment, which declares its colour space."""
    return stream[:2] + stream[4 + int.from_bytes(stream[4:6]) :]


@pytest.mark.parametrize(
    "encode",
    [
        encode_jpeg,
        lambda tile: without_app_marker(encode_jpeg(tile, subsampling="420")),
        # This converts nothing, which is how Aperio stores RGB.
        lambda tile: without_app_marker(encode_jpeg(tile, colorspace="ycbcr", subsampling="444")),
    ],
    ids=["jfif", "subsampled", "unconverted"],
)
def test_jpeg_that_is_tagged_rgb(encode, tmp_path):
    def encode_level(level):
        return map(encode, split_into_tiles(level))

    path = write_pyramid(tmp_path / "a.tif", [PIXELS], encode_level, compression="jpeg")
    overwrite_tiff_tag(path, "PhotometricInterpretation", 2)
    assert_reads_as(path, PIXELS)


def test_jpeg_tiles_that_stop_at_the_edge_are_not_stretched(tmp_path):
    def encode(level):
        return [encode_jpeg(level[y : y + 128, x : x + 128]) for y in range(0, 440, 128) for x in range(0, 600, 128)]

    path = write_pyramid(tmp_path / "a.tif", [PIXELS], encode, compression="jpeg")
    assert_reads_as(path, PIXELS)


@pytest.mark.parametrize("sparse", [(0,), (1,), (2,), (1, 2), (0, 1, 2)])
def test_an_empty_tile_comes_from_the_finer_level_or_is_white(sparse, tmp_path):
    sparse_widths = [LEVELS[index].shape[1] for index in sparse]

    def encode(level):
        tiles = [encode_jpeg(tile) for tile in split_into_tiles(level)]
        return [b"", *tiles[1:]] if level.shape[1] in sparse_widths else tiles

    path = write_pyramid(tmp_path / "a.tif", LEVELS, encode, compression="jpeg")
    holed = PIXELS.copy()
    holed[:128, :128] = 255
    expected_fine = holed if 0 in sparse else PIXELS
    expected_coarse = holed if sparse == (0, 1, 2) else PIXELS
    assert psnr(read_whole_slide(path), expected_fine) > 33
    assert psnr(read_whole_slide(path, 4), downsample_image(expected_coarse, 4)) > 33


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
