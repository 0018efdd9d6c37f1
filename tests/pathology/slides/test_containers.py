"""OME-TIFF and OME-Zarr files give all of their scenes, and nothing else."""

import json

import numpy as np
import pytest
from made import psnr, texture
from made_slides import reduced, section, seen, write_bioformats2raw, write_ome_tiff

import wsi_ipf

MPP = 3.85  # a cell is 128 px
FIRST, SECOND = section(400, 300), section(530, 270, seed=1)
PHOTO = texture(300, 200, seed=2, colour=(60, 200, 60))


@pytest.fixture(params=[(write_ome_tiff, "a.ome.tif"), (write_bioformats2raw, "a.zarr")], ids=["tiff", "zarr"])
def write(request, tmp_path):
    writer, name = request.param
    return lambda *images: writer(tmp_path / name, images)


def scenes(path):
    return {scene.pop("scene"): scene for scene in wsi_ipf.slide_info(path)["scenes"]}


def tiled(path, **settings):
    view = wsi_ipf.tile(path, path.with_name("store"), size=128, **settings).store.view()
    return {(x, y): patch for (_, _, _, x, y, *_), patch in zip(view.rows(), view.patches(), strict=True)}


def test_each_scene_is_cut_from_its_own_corner(write):
    path = write(("one", FIRST, MPP), ("two", SECOND, MPP))
    expected = {
        (box["x"] + x, box["y"] + y): pixels[y : y + 128, x : x + 128]
        for box, pixels in zip(scenes(path).values(), (FIRST, SECOND), strict=True)
        for x in range(0, pixels.shape[1] - 127, 128)
        for y in (0, 128)
    }
    assert len(expected) == 6 + 8
    np.testing.assert_equal(tiled(path), expected)


@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize(
    "photo",
    [
        ("label image", np.tile(PHOTO, (3, 3, 1)), MPP),
        ("a.vsi - macro image", PHOTO, MPP),
        ("Overview", PHOTO, MPP),
        ("a.svs #3", PHOTO, None),
        ("image_0", np.tile(PHOTO, (3, 3, 1)), 16.4),
    ],
    ids=lambda photo: photo[0],
)
def test_a_label_or_macro_image_is_no_scene(photo, position, write):
    images = [("label_study.czi #1", FIRST, MPP), ("label_study.czi #2", SECOND, MPP)]
    images.insert(position, photo)
    assert list(scenes(write(*images))) == [number for number in range(3) if number != position]


def test_one_scan_beside_its_label_is_a_plain_slide(write):
    path = write(("label", PHOTO, None), ("scan", FIRST, MPP))
    assert scenes(path) == {}  # so its content digest is the file's, as in released stores
    np.testing.assert_array_equal(seen(path), FIRST)


def test_a_lone_label_is_refused(write):
    with pytest.raises(wsi_ipf.InputError, match="only a label"):
        scenes(write(("label image", PHOTO, MPP)))


def test_levels_that_were_written_as_images_are_not_scenes(write):
    same_shape = section(200, 150, seed=3)
    path = write(
        ("#1", FIRST, MPP), ("#2", reduced(FIRST, 2), MPP), ("#3", reduced(FIRST, 4), None), ("#4", same_shape, MPP)
    )
    assert list(scenes(path)) == [0, 3]
    assert psnr(seen(path, 4, scene=0), reduced(FIRST, 4)) > 60


def test_scenes_of_different_pixel_sizes_are_cut_one_by_one(write):
    path = write(("one", FIRST, MPP), ("two", SECOND, MPP / 2))
    with pytest.raises(wsi_ipf.InputError, match=r"differ in pixel size.*--scene"):
        tiled(path)
    assert len(tiled(path, scene=1)) == 2
    with pytest.raises(wsi_ipf.InputError, match=r"no scene 2\. Choose from 0, 1"):
        tiled(path, scene=2)


@pytest.mark.parametrize("declared", [True, False])
def test_a_fluorescent_scene_is_refused_and_the_other_can_be_chosen(declared, write):
    glowing = np.zeros_like(SECOND)
    glowing[50:150, 100:300, 1] = 200
    second = ("two", SECOND, MPP, {"Fluor": "DAPI"}) if declared else ("two", glowing, MPP)
    path = write(("one", FIRST, MPP), second)
    with pytest.raises(wsi_ipf.InputError, match="fluorescence"):
        tiled(path)
    assert len(tiled(path, scene=0)) == 6


def test_qupath_regions_count_from_their_scenes_corner(write, tmp_path):
    path = write(("one", FIRST, MPP), ("two", SECOND, MPP))
    square = {"type": "Polygon", "coordinates": [[[128, 0], [256, 0], [256, 128], [128, 128], [128, 0]]]}
    (tmp_path / "a.geojson").write_text(json.dumps({"type": "Feature", "geometry": square, "properties": {}}))
    (patch,) = tiled(path, scene=1, roi=tmp_path / "a.geojson").values()
    np.testing.assert_array_equal(patch, SECOND[:128, 128:256])


def test_each_scene_gets_geojson_from_its_own_corner(released, tmp_path):
    path = write_ome_tiff(tmp_path / "a.ome.tif", [("one", FIRST, MPP), ("two", SECOND, MPP)])
    wsi_ipf.predict(released / "model", path, tmp_path / "out", patch_um=492.8)
    for scene, count in ((0, 6), (1, 8)):
        (file,) = (tmp_path / "out").rglob(f"*.scene-{scene}.geojson")
        corners = [feature["geometry"]["coordinates"][0][0] for feature in json.loads(file.read_text())["features"]]
        assert (len(corners), min(corners)) == (count, [0, 0])


def test_a_file_that_lost_its_last_bytes_is_not_taken_for_a_plain_tiff(tmp_path):
    path = write_ome_tiff(tmp_path / "a.ome.tif", [("one", FIRST, MPP), ("two", SECOND, MPP)])
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(wsi_ipf.InputError, match="truncated"):
        scenes(path)


def test_deep_brightfield_samples(write):
    path = write(("scan", FIRST.astype("u2") * 16, MPP, {"IlluminationType": "Transmitted"}))
    assert psnr(seen(path), FIRST) > 45
