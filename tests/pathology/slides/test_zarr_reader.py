"""OME-Zarr: 16-bit samples, alpha, and chunks that are damaged or were never written."""

import numpy as np
import pytest
import zarr
from sample_data import psnr
from sample_slides import downsample_image, read_whole_slide, tissue_section

import wsi_ipf

PIXELS = tissue_section(640, 512)


def write_zarr(path, levels, version=2, labels=("Red", "Green", "Blue"), **options):
    """Write an OME-Zarr whose levels halve. Zarr leaves out every chunk that is all black."""
    group = zarr.open_group(path, mode="w", zarr_format=version)
    options = {"chunks": (1, 128, 128)} | options
    datasets = []
    for index, level in enumerate(levels):
        group.create_array(str(index), data=np.moveaxis(level, 2, 0), fill_value=0, **options)
        mpp = 4 * 2**index
        datasets.append({"path": str(index), "coordinateTransformations": [{"type": "scale", "scale": [1, mpp, mpp]}]})
    axes = [{"name": "c"}, {"name": "y", "unit": "micrometer"}, {"name": "x", "unit": "micrometer"}]
    attributes = {
        "multiscales": [{"axes": axes, "datasets": datasets}],
        "omero": {"channels": [{"label": label} for label in labels]},
    }
    group.attrs.update({"ome": attributes} if version == 3 else attributes)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("bits", [12, 16])
def test_deep_samples_are_scaled_by_the_bits_in_use(bits, tmp_path):
    samples = np.rint(PIXELS / 255 * (2**bits - 1)).astype("u2")
    np.testing.assert_array_equal(read_whole_slide(write_zarr(tmp_path / "a.zarr", [samples])), PIXELS)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(16)], ids=["8 bits", "12 bits"])
@pytest.mark.parametrize("layout", [{}, {"version": 3, "shards": (3, 128, 128), "chunks": (3, 64, 64)}], ids=str)
def test_unwritten_chunks_are_white_at_every_level_and_ink_stays_black(layout, scale, tmp_path):
    stored = PIXELS.copy()
    stored[40:60, 40:60] = 0
    expected = stored.copy()
    stored[:, 384:] = 0
    expected[:, 384:] = 255
    path = write_zarr(tmp_path / "a.zarr", [stored * scale, downsample_image(stored, 2) * scale], **layout)
    for downsample in (1, 2):
        assert psnr(read_whole_slide(path, downsample), downsample_image(expected, downsample)) > 45, downsample


@pytest.mark.parametrize("codec", ["zlib", "gzip", "lzma", "bz2", "zstd", "blosc"])
def test_a_damaged_chunk_is_named_as_damage(codec, tmp_path):
    path = write_zarr(tmp_path / "a.zarr", [PIXELS[:256, :256]], compressors={"id": codec})
    (path / "0/1.1.1").write_bytes(b"x" * 100)
    with pytest.raises(wsi_ipf.InputError, match=r"a\.zarr: cannot be read .*corrupt"):
        wsi_ipf.tile(path, tmp_path / "store")


@pytest.mark.slow
@pytest.mark.parametrize("labels", [("R", "G", "B", "A"), ("0", "1", "2", "3"), ()], ids=str)
@pytest.mark.parametrize("version", [2, 3])
def test_rgba_is_laid_on_white(labels, version, tmp_path):
    stored = np.dstack([PIXELS, np.full(PIXELS.shape[:2], 255, np.uint8)])
    stored[:, 400:] = 0
    expected = PIXELS.copy()
    expected[:, 400:] = 255
    path = write_zarr(tmp_path / "a.zarr", [stored, downsample_image(stored, 2)], version, labels)
    np.testing.assert_array_equal(read_whole_slide(path), expected)
    output = tmp_path.with_name(f"{tmp_path.name}-store")
    assert len(wsi_ipf.tile(tmp_path, output, size=32).store) > 0


def test_rgba_of_16_bits_is_opaque_at_the_greatest_value(tmp_path):
    stored = np.dstack([np.rint(PIXELS / 255 * 4095), np.full(PIXELS.shape[:2], 65535)]).astype("u2")
    path = write_zarr(tmp_path / "a.zarr", [stored], labels=("Red", "Green", "Blue", "Alpha"))
    np.testing.assert_array_equal(read_whole_slide(path), PIXELS)


@pytest.mark.parametrize(
    ("fourth", "labels", "cause"),
    [(PIXELS[..., 0], (), "4 channels"), (0, (), "4 channels"), (255, ("DAPI", "FITC", "Cy5", "A"), "fluorescence ch")],
    ids=["signal", "empty", "dyes"],
)
def test_four_channels_that_are_not_rgba_are_refused(fourth, labels, cause, tmp_path):
    stored = np.dstack([PIXELS, np.full(PIXELS.shape[:2], fourth, np.uint8)])
    path = write_zarr(tmp_path / "a.zarr", [stored], labels=labels)
    assert cause in wsi_ipf.slide_info(path)["unusable"]
