"""OME-TIFF and OME-Zarr files give all of their scenes, and nothing else."""

import json
from itertools import product

import numpy as np
import pytest
import tifffile
from sample_data import psnr, stain_texture
from sample_slides import (
    RGB_TILES,
    downsample_image,
    read_whole_slide,
    tile_into_patches,
    tissue_section,
    write_bioformats2raw,
    write_ome_tiff,
)

import wsi_ipf

MPP = 3.85  # a cell is 128 px
FIRST = tissue_section(400, 300)
SECOND = tissue_section(530, 270, seed=1)
LABEL_PHOTO = stain_texture(300, 200, seed=2, colour=(60, 200, 60))


@pytest.fixture(params=[(write_ome_tiff, "a.ome.tif"), (write_bioformats2raw, "a.zarr")], ids=["tiff", "zarr"])
def write(request, tmp_path):
    writer, name = request.param
    return lambda *images: writer(tmp_path / name, images)


def read_scenes(path):
    """Return each scene's box by its number."""
    return {scene.pop("scene"): scene for scene in wsi_ipf.slide_info(path)["scenes"]}


def tile_slide(path, **settings):
    return tile_into_patches(path, path.parent, size=128, **settings)


def test_each_scene_is_cut_from_its_own_corner(write):
    path = write(("one", FIRST, MPP), ("two", SECOND, MPP))
    expected = {}
    for box, pixels in zip(read_scenes(path).values(), (FIRST, SECOND), strict=True):
        for x, y in product(range(0, pixels.shape[1] - 127, 128), (0, 128)):
            expected[box["x"] + x, box["y"] + y, 128] = pixels[y : y + 128, x : x + 128]
    assert len(expected) == 6 + 8
    np.testing.assert_equal(tile_slide(path), expected)


@pytest.mark.slow
@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize(
    "photo",
    [
        ("label image", np.tile(LABEL_PHOTO, (3, 3, 1)), MPP),
        ("a.vsi - macro image", LABEL_PHOTO, MPP),
        ("Overview", LABEL_PHOTO, MPP),
        ("a.svs #3", LABEL_PHOTO, None),
        ("image_0", np.tile(LABEL_PHOTO, (3, 3, 1)), 16.4),
    ],
    ids=lambda photo: photo[0],
)
def test_a_label_or_macro_image_is_no_scene(photo, position, write):
    images = [("label_study.czi #1", FIRST, MPP), ("label_study.czi #2", SECOND, MPP)]
    images.insert(position, photo)
    assert list(read_scenes(write(*images))) == [number for number in range(3) if number != position]


LABEL_NAMES = [
    "Macro_Image_01",
    "Label (RGB)",
    "label image (RGB)",
    "Label - slide 12",
    "SlideLabel",
    "LABELIMAGE",
    "S12 barcode, rotated",
    "label.jpg",
    "lung_macro.vsi - macro",
    "SlidePreview",
    "Overview scan 2x",
    "mask image",
]
SCAN_NAMES = [
    ("lung_macro",),
    ("lung_macro.svs",),
    ("S1", "tumour map"),
    ("S1", "macrophages"),
    ("lung_macro 1", "lung_macro 2"),
    ("label_study.czi", "label_study.czi #2"),
]


@pytest.mark.slow
def test_a_label_is_known_by_a_word_anywhere_in_its_name(tmp_path):
    for name in LABEL_NAMES:
        for file in ("a.ome.tif", "label.ome.tif", "lung_macro.ome.tif"):
            path = write_ome_tiff(tmp_path / file, [(name, LABEL_PHOTO, MPP), ("S1", FIRST, MPP)])
            assert read_scenes(path) == {}, (name, file)
            assert wsi_ipf.slide_info(path)["width"] == 400, (name, file)


@pytest.mark.parametrize("label", [[], [("label image", LABEL_PHOTO, MPP)]], ids=["alone", "beside a label"])
@pytest.mark.parametrize("names", SCAN_NAMES, ids=str)
def test_a_scan_may_have_such_a_word_in_its_name(names, label, tmp_path):
    scans = [(name, pixels, MPP) for name, pixels in zip(names, (FIRST, SECOND), strict=False)]
    path = write_ome_tiff(tmp_path / "a.ome.tif", scans + label)
    assert list(read_scenes(path)) == ([0, 1] if len(names) == 2 else [])
    np.testing.assert_array_equal(read_whole_slide(path, scene=0), FIRST)


def test_a_tiny_scene_with_the_scans_pixel_size_is_kept(write):
    path = write(("one", np.tile(FIRST, (3, 3, 1)), MPP), ("two", SECOND[:90, :100], MPP))
    assert list(read_scenes(path)) == [0, 1]


def test_images_without_names_or_pixel_sizes_must_be_chosen(write):
    path = write(("Image0", FIRST, None), ("Image1", LABEL_PHOTO, None))
    with pytest.raises(wsi_ipf.InputError, match=r"tissue or a label.*scene 0: 400 x 300 px.*--scene"):
        tile_slide(path, mpp=MPP)
    assert len(tile_slide(path, mpp=MPP, scene=0)) == 6


def write_pages(path, pages, ome=False):
    """Write a TIFF from (pixels, tifffile options) pairs, giving every page the scan's resolution tags."""
    with tifffile.TiffWriter(path, ome=ome) as file:
        for pixels, options in pages:
            tags = {"resolution": (1e4 / MPP,) * 2, "resolutionunit": "CENTIMETER", "metadata": {} if ome else None}
            file.write(pixels, **RGB_TILES | tags | options)
    return path


@pytest.mark.parametrize("ome", [False, True])
def test_pages_that_only_their_tags_describe_must_be_chosen(ome, tmp_path):
    path = write_pages(tmp_path / "a.tif", [(FIRST, {}), (SECOND, {})], ome=ome)
    with pytest.raises(wsi_ipf.InputError, match=r"tissue or a label.*--scene"):
        tile_slide(path)
    assert len(tile_slide(path, scene=0)) == 6
    np.testing.assert_array_equal(read_whole_slide(path, scene=1), SECOND)


def test_a_plain_tiffs_label_and_thumbnail_are_no_scenes(tmp_path):
    associated = [
        (LABEL_PHOTO, {"description": "label 300x200"}),
        (LABEL_PHOTO[:99], {"subfiletype": 1}),
        (downsample_image(FIRST, 7), {}),
    ]
    path = write_pages(tmp_path / "a.tif", [(FIRST, {}), *associated])
    assert read_scenes(path) == {}
    np.testing.assert_array_equal(read_whole_slide(path), FIRST)


def test_resolution_tags_serve_only_where_the_ome_xml_has_no_pixel_size(tmp_path):
    for stated, expected in (({}, pytest.approx(MPP)), ({"PhysicalSizeX": 2}, 2), ({"PhysicalSizeX": 352.8}, None)):
        path = write_pages(tmp_path / "a.ome.tif", [(FIRST, {"metadata": stated})], ome=True)
        assert wsi_ipf.slide_info(path)["mpp"] == expected
    path = write_pages(tmp_path / "a.ome.tif", [(FIRST, {"resolution": (300, 300), "resolutionunit": 2})], ome=True)
    assert wsi_ipf.slide_info(path)["mpp"] is None


def test_one_scan_beside_its_label_is_a_plain_slide(write):
    path = write(("label", LABEL_PHOTO, None), ("scan", FIRST, MPP))
    assert read_scenes(path) == {}  # so its content digest is the file's, as in released stores
    np.testing.assert_array_equal(read_whole_slide(path), FIRST)


def test_a_lone_label_is_refused(write):
    with pytest.raises(wsi_ipf.InputError, match="only a label"):
        read_scenes(write(("label image", LABEL_PHOTO, MPP)))


def test_levels_that_were_written_as_images_are_not_scenes(write):
    same_shape = tissue_section(200, 150, seed=3)
    path = write(
        ("#1", FIRST, MPP),
        ("#2", downsample_image(FIRST, 2), MPP),
        ("#3", downsample_image(FIRST, 4), None),
        ("#4", same_shape, MPP),
    )
    assert list(read_scenes(path)) == [0, 3]
    assert psnr(read_whole_slide(path, 4, scene=0), downsample_image(FIRST, 4)) > 60


def test_scenes_of_different_pixel_sizes_are_cut_one_by_one(write):
    path = write(("one", FIRST, MPP), ("two", SECOND, MPP / 2))
    with pytest.raises(wsi_ipf.InputError, match=r"differ in pixel size.*--scene"):
        tile_slide(path)
    assert len(tile_slide(path, scene=1)) == 2
    with pytest.raises(wsi_ipf.InputError, match=r"no scene 2\. Choose from 0, 1"):
        tile_slide(path, scene=2)


@pytest.mark.slow
@pytest.mark.parametrize("declared", [True, False])
def test_a_fluorescent_scene_is_refused_and_the_other_can_be_chosen(declared, write):
    glowing = np.zeros_like(SECOND)
    glowing[50:150, 100:300, 1] = 200
    second = ("two", SECOND, MPP, {"Fluor": "DAPI"}) if declared else ("two", glowing, MPP)
    path = write(("one", FIRST, MPP), second)
    with pytest.raises(wsi_ipf.InputError, match="fluorescence"):
        tile_slide(path)
    assert len(tile_slide(path, scene=0)) == 6


def test_qupath_regions_count_from_their_scenes_corner(write, tmp_path):
    path = write(("one", FIRST, MPP), ("two", SECOND, MPP))
    square = {"type": "Polygon", "coordinates": [[[128, 0], [256, 0], [256, 128], [128, 128], [128, 0]]]}
    (tmp_path / "a.geojson").write_text(json.dumps({"type": "Feature", "geometry": square, "properties": {}}))
    (patch,) = tile_slide(path, scene=1, roi=tmp_path / "a.geojson").values()
    np.testing.assert_array_equal(patch, SECOND[:128, 128:256])


@pytest.mark.slow
def test_each_scene_gets_geojson_from_its_own_corner(released, tmp_path):
    path = write_ome_tiff(tmp_path / "a.ome.tif", [("one", FIRST, MPP), ("two", SECOND, MPP)])
    wsi_ipf.predict(released / "model", path, tmp_path / "out", patch_um=492.8)
    for scene, count in ((0, 6), (1, 8)):
        (file,) = (tmp_path / "out").rglob(f"*.scene-{scene}.geojson")
        features = json.loads(file.read_text())["features"]
        corners = [feature["geometry"]["coordinates"][0][0] for feature in features]
        assert len(corners) == count
        assert min(corners) == [0, 0]


def test_a_file_that_lost_its_last_bytes_is_not_taken_for_a_plain_tiff(tmp_path):
    path = write_ome_tiff(tmp_path / "a.ome.tif", [("one", FIRST, MPP), ("two", SECOND, MPP)])
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(wsi_ipf.InputError, match="truncated"):
        read_scenes(path)


def test_deep_brightfield_samples(write):
    path = write(("scan", FIRST.astype("u2") * 16, MPP, {"IlluminationType": "Transmitted"}))
    assert psnr(read_whole_slide(path), FIRST) > 45
