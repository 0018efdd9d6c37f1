"""`ct lungs` writes a mask with its picture, and returns the volumes."""

import pytest
from PIL import Image
from sample_scans import coarse_phantom

from wsi_ipf import ct

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def scan_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("lungs") / "chest.nii"
    scan, _ = coarse_phantom()
    scan.write(scan.hu, path)
    return path


def test_a_mask_gets_a_picture_that_replaces_none_of_the_users(scan_file, tmp_path, run):
    Image.new("L", (4, 4)).save(tmp_path / "mine.png")
    status, printed = run("ct", "lungs", scan_file, "-o", tmp_path / "mine.nii.gz")
    assert status == 2, printed
    assert "mine.png: exists" in printed
    for _ in range(2):
        status, printed = run("ct", "lungs", scan_file, "-o", tmp_path / "lungs.nii.gz")
        assert status == 0, printed
        assert "truncated" in printed
        (tmp_path / "lungs.nii.gz").unlink()
    assert Image.open(tmp_path / "lungs.png").width > 1000


def test_the_volumes_print_briefly(scan_file, tmp_path):
    volumes = ct.segment_lungs(scan_file, tmp_path / "lungs.nii")
    assert list(volumes) == ["lung_ml", "right_ml", "left_ml", "truncated", "mask_in_doubt"]
    assert len(repr(volumes)) < 200
