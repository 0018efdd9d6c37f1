"""DICOM slides that OpenSlide alone would misread, and those that an archive has named."""

from functools import partial

import pytest
from sample_data import psnr, read_rows, write_table
from sample_slides import (
    dicom_dataset,
    downsample_image,
    encode_jpeg,
    pad_to_multiple,
    read_whole_slide,
    tissue_section,
    write_dicom_slide,
)

import wsi_ipf

PIXELS = tissue_section(600, 440)
CT_IMAGE_STORAGE = "1.2.840.10008.5.1.4.1.1.2"
FLUORESCENT = [dicom_dataset(IlluminationTypeCodeSequence=[dicom_dataset(CodeValue="111743")])]


def test_padded_levels_take_their_scale_from_their_spacing(tmp_path):
    for factor in (1, 2, 4):
        level = pad_to_multiple(downsample_image(PIXELS, factor), 128)
        write_dicom_slide(tmp_path / f"{factor}.dcm", level, mpp=0.25 * factor)
    assert [level["downsample"] for level in wsi_ipf.slide_info(tmp_path / "2.dcm")["levels"]] == [1, 2, 4]
    assert psnr(read_whole_slide(tmp_path / "1.dcm", 4)[:110, :150], downsample_image(PIXELS, 4)) > 32


@pytest.mark.parametrize("options", [{}, {"colorspace": "rgb", "outcolorspace": "rgb"}], ids=["jfif", "rgb"])
def test_frames_that_are_tagged_rgb(options, tmp_path):
    encode = partial(encode_jpeg, **options)
    path = write_dicom_slide(tmp_path / "a.dcm", PIXELS, mpp=1, encode=encode, PhotometricInterpretation="RGB")
    assert psnr(read_whole_slide(path), PIXELS) > 33


def test_a_folder_of_one_series_is_a_slide(tmp_path):
    write_dicom_slide(tmp_path / "0-label", PIXELS[:128, :128], 40, ImageType=["ORIGINAL", "PRIMARY", "LABEL", "NONE"])
    write_dicom_slide(tmp_path / "1-level", PIXELS, mpp=1)
    (tmp_path / "notes.txt").write_text("scanned twice")
    assert psnr(read_whole_slide(tmp_path), PIXELS) > 33
    write_dicom_slide(tmp_path / "other.dcm", PIXELS, mpp=1, SeriesInstanceUID="2.25.8")
    with pytest.raises(wsi_ipf.InputError, match="2 DICOM slides"):
        read_whole_slide(tmp_path)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"OpticalPathSequence": FLUORESCENT}, "a fluorescence channel"),
        ({"NumberOfOpticalPaths": 3}, "3 channels"),
        ({"TotalPixelMatrixFocalPlanes": 3}, "focus stack of 3"),
        ({"SOPClassUID": CT_IMAGE_STORAGE}, "not a whole slide"),
        ({"encode": lambda tile: encode_jpeg(tile, colorspace="rgb", outcolorspace="rgb")}, "tagged as YCbCr"),
    ],
)
def test_refusals_name_their_cause(fields, cause, tmp_path):
    with pytest.raises(wsi_ipf.InputError, match=rf"a\.dcm: .*{cause}"):
        read_whole_slide(write_dicom_slide(tmp_path / "a.dcm", PIXELS, mpp=1, **fields))


def test_planes_in_files_of_their_own_are_a_focus_stack(tmp_path):
    for name in "ab":
        write_dicom_slide(tmp_path / f"{name}.dcm", PIXELS, mpp=1)
    with pytest.raises(wsi_ipf.InputError, match="focus stack of 2"):
        read_whole_slide(tmp_path / "a.dcm")


def write_archive(folder, names):
    """Write two slides of two levels each under these names, beside files that are not slides."""
    for seed, (case, files) in enumerate(zip(("1", "2"), names, strict=True)):
        (folder / case).mkdir(parents=True)
        for factor, name in zip((1, 2), files, strict=True):
            pixels = downsample_image(tissue_section(600, 440, seed), factor)
            write_dicom_slide(folder / case / name, pixels, 4 * factor, SeriesInstanceUID=f"2.25.{case}")
    write_dicom_slide(folder / "CT0001", PIXELS, mpp=1, SOPClassUID=CT_IMAGE_STORAGE)
    (folder / "README").write_text("exported")
    return folder


UIDS = [[f"1.2.826.0.1.3680043.{slide}{level}" for level in (1, 2)] for slide in (1, 2)]


@pytest.mark.slow
@pytest.mark.parametrize("names", [[["IMGA", "IMGB"]] * 2, [["a.dicom", "b.dicom"]] * 2, UIDS], ids=str)
def test_files_without_the_suffix_are_slides_in_a_folder_and_a_table(names, tmp_path):
    archive = write_archive(tmp_path / "archive", names)
    assert len(wsi_ipf.slide_info(archive / "1" / names[0][1])["levels"]) == 2
    from_folder = wsi_ipf.tile(archive, tmp_path / "store", size=32)
    assert not from_folder.failures
    assert len(from_folder.store.view().by_case()) == 2

    sheet = write_table(tmp_path / "sheet.csv", [("1", "IPF"), ("2", "NSIP")], ("case", "label"))
    wsi_ipf.init_cohort(archive, sheet, tmp_path / "cohort.csv")
    paths_by_case = {row["case"]: row["path"] for row in read_rows(tmp_path / "cohort.csv")}
    assert paths_by_case == {"1": f"archive/1/{names[0][0]}", "2": f"archive/2/{names[1][0]}"}
    from_table = wsi_ipf.tile(tmp_path / "cohort.csv", tmp_path / "listed", size=32)
    assert len(from_table.store) == len(from_folder.store)


def test_slides_whose_uids_differ_only_at_the_end_are_different_cases(tmp_path):
    for seed, (name, _) in enumerate(UIDS):
        write_dicom_slide(tmp_path / name, tissue_section(600, 440, seed), 4, SeriesInstanceUID=f"2.25.{seed}")
    rows = wsi_ipf.init_cohort(tmp_path, None, tmp_path / "cohort.csv").rows
    assert [row.case for row in rows] == [name for name, _ in UIDS]


@pytest.mark.slow
def test_a_truncated_file_without_a_suffix_is_named(tmp_path):
    archive = write_archive(tmp_path / "archive", [["IMGA", "IMGB"]] * 2)
    (archive / "IMGC").write_bytes((archive / "1/IMGA").read_bytes()[:400])
    (failure,) = wsi_ipf.tile(archive, tmp_path / "store", size=32).failures
    assert "IMGC" in failure
