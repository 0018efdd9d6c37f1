"""Feature files as CLAM and the first STAMP leave them, read into a study's store."""

from argparse import Namespace

import h5py
import numpy as np
import pytest
import torch
from sample_data import write_table

import wsi_ipf
from wsi_ipf.core.threads import ThreadPool
from wsi_ipf.pathology.cohort.table import CohortRow
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.store.feature_files import (
    FeatureFile,
    FeatureSpace,
    describe_unstated_geometry,
    select_feature_files,
)
from wsi_ipf.pathology.store.inspection import inspect_feature_files

GRID = np.array([(x, y) for y in range(1, 4) for x in range(2, 6)])


def random_bag(case):
    return np.random.default_rng(case).normal(size=(len(GRID), 16)).astype(np.float32)


def write_hdf5(path, attributes=None, **datasets):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(datasets)
        file["coords"].attrs.update(attributes or {})
    return path


def write_clam_slide(root, case, folders=("h5_files", "pt_files", "patches"), level=0):
    """Write the files of a slide whose patches of 256 px overlap by half."""
    coords = GRID * 128 * 4**level
    for folder in folders:
        path = root / folder / f"s{case}.h5"
        if folder.endswith("patches"):
            attributes = {"patch_size": 256, "patch_level": level, "downsample": (4.0001**level,) * 2}
            write_hdf5(path, attributes, coords=coords)
        elif folder.endswith("h5_files"):
            write_hdf5(path, features=random_bag(case), coords=coords)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(torch.from_numpy(random_bag(case)), path.with_suffix(".pt"))


def read_cohort(folder, features, **options):
    rows = [(f"p{case}", ("IPF", "NSIP")[case % 2], f"s{case}.svs") for case in range(4)]
    table = write_table(folder / "cohort.csv", rows)
    settings = {"preset": "quick", "folds": 2, "arms": ["frozen"], **options}
    return wsi_ipf.tile_study(table, folder / "out", features=features, **settings).store.view(["p1"])


@pytest.mark.parametrize(
    ("folders", "given", "level"),
    [
        (("h5_files", "pt_files", "patches"), "", 0),
        (("h5_files", "pt_files", "patches"), "pt_files", 1),
        (("h5_files", "patches"), "h5_files", 0),
        (("pt_files", "patches"), "", 0),
        (("features/h5_files", "results/patches"), "features", 0),
    ],
)
def test_clams_overlapping_patches_have_their_stated_size(folders, given, level, tmp_path):
    for case in range(4):
        write_clam_slide(tmp_path / "clam", case, folders, level)
    view = read_cohort(tmp_path, tmp_path / "clam" / given)
    scale = 4**level
    assert [(row.x, row.y, row.size) for row in view.rows()] == [(x, y, 256 * scale) for x, y in GRID * 128 * scale]
    np.testing.assert_array_equal(view.features(), random_bag(1))


def test_a_size_is_not_taken_from_other_patches_of_that_name_and_the_guess_is_told(tmp_path):
    write_clam_slide(tmp_path, 0, ["h5_files"])
    write_clam_slide(tmp_path, 0, ["patches"], level=1)
    file = FeatureFile.open(tmp_path / "h5_files/s0.h5")
    assert file.cell_px is None
    assert "taken to be the step" in describe_unstated_geometry([file])[0]


def test_a_folder_gives_one_file_a_slide(tmp_path):
    write_clam_slide(tmp_path, 0)
    write_clam_slide(tmp_path, 1, ["pt_files", "patches"])
    write_clam_slide(tmp_path, 2, ["pt_files"])
    write_clam_slide(tmp_path, 3, ["flat"])
    write_hdf5(tmp_path / "flat/s3.h5", coords=GRID)
    write_clam_slide(tmp_path, 4, ["flat"])
    write_clam_slide(tmp_path, 5, ["checkpoints"])
    selected = [path.relative_to(tmp_path).as_posix() for path in select_feature_files(sorted(tmp_path.glob("*/*")))]
    assert selected == ["flat/s3.pt", "flat/s4.pt", "h5_files/s0.h5", "pt_files/s1.pt", "pt_files/s2.pt"]
    with pytest.raises(wsi_ipf.InputError, match=r"has no s2\.h5 beside it"):
        FeatureFile.open(tmp_path / "pt_files/s2.pt")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(Namespace(), "one tensor"), ({"a": torch.ones(12, 16)}, "one tensor"), (torch.ones(5, 16), "5 rows of features")],
)
def test_a_tensor_file_of_anything_else_is_refused(content, cause, tmp_path):
    write_clam_slide(tmp_path, 0)
    torch.save(content, tmp_path / "pt_files/s0.pt")
    with pytest.raises(wsi_ipf.InputError, match=cause):
        FeatureFile.open(tmp_path / "pt_files/s0.pt")


@pytest.mark.parametrize("from_its_cache", [False, True])
def test_the_first_stamps_tiles_are_256_microns_wide(from_its_cache, tmp_path):
    coords = 224 * (GRID[:, ::-1] if from_its_cache else GRID)
    for case in range(4):
        write_hdf5(tmp_path / f"stamp/s{case}.h5", feats=random_bag(case), coords=coords, augmented=np.zeros(12, bool))
    view = read_cohort(tmp_path, tmp_path / "stamp", mpp=0.5)
    placed = {
        (row.x, row.y, row.size): bytes(features) for row, features in zip(view.rows(), view.features(), strict=True)
    }
    assert placed == {(x, y, 512): bytes(row) for (x, y), row in zip(GRID * 512, random_bag(1), strict=True)}


def test_coordinates_of_no_known_unit_are_not_placed_and_that_is_told(tmp_path):
    file = FeatureFile.open(write_hdf5(tmp_path / "a.h5", feats=random_bag(0), coords=GRID * 300))
    assert "No overlay" in describe_unstated_geometry([file])[0]


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_file_that_is_open_in_this_process_is_read(mode, tmp_path):
    path = write_hdf5(tmp_path / "a.h5", features=random_bag(0), coords=GRID)
    with h5py.File(path, mode) as own:
        features, _ = FeatureFile.open(path).load()
        np.testing.assert_array_equal(features, own["features"])


@pytest.mark.parametrize(
    ("first", "second", "agree"),
    [("uni2", "uni2-h", True), ("uni_v1", "UNI", True), ("uni", "uni2", False), ("gigapath", "prov-gigapath", False)],
)
def test_programs_names_for_one_encoder_agree(first, second, agree):
    assert (FeatureSpace(8, first).describe_difference(FeatureSpace(8, second)) is None) == agree


@pytest.mark.parametrize(("mpp", "is_told"), [(None, True), (0.5, False)])
def test_widths_that_differ_in_pixels_are_told_if_no_pixel_size_can_check_them(mpp, is_told, tmp_path):
    for case in range(2):
        write_clam_slide(tmp_path, case, level=case)
    rows = [CohortRow(tmp_path / f"s{case}.svs") for case in range(2)]
    with ThreadPool(1) as workers:
        notices = inspect_feature_files(rows, tmp_path, TileSettings(), mpp, workers).notices
    assert any("1024 px wide" in notice for notice in notices) == is_told
