"""DICOM slides that OpenSlide alone would misread."""

import pytest
from made import psnr
from made_slides import filled_out, item, jpeg, reduced, section, seen, write_dicom

import wsi_ipf

PIXELS = section(600, 440)
FLUORESCENT = [item(IlluminationTypeCodeSequence=[item(CodeValue="111743")])]


def test_padded_levels_take_their_scale_from_their_spacing(tmp_path):
    for factor in (1, 2, 4):
        write_dicom(tmp_path / f"{factor}.dcm", filled_out(reduced(PIXELS, factor), 128), 0.25 * factor)
    assert [level["downsample"] for level in wsi_ipf.slide_info(tmp_path / "2.dcm")["levels"]] == [1, 2, 4]
    assert psnr(seen(tmp_path / "1.dcm", 4)[:110, :150], reduced(PIXELS, 4)) > 32


@pytest.mark.parametrize("options", [{}, {"colorspace": "rgb", "outcolorspace": "rgb"}], ids=["jfif", "rgb"])
def test_frames_that_are_tagged_rgb(options, tmp_path):
    path = write_dicom(
        tmp_path / "a.dcm", PIXELS, 1, lambda tile: jpeg(tile, **options), PhotometricInterpretation="RGB"
    )
    assert psnr(seen(path), PIXELS) > 33


def test_a_folder_of_one_series_is_a_slide(tmp_path):
    write_dicom(tmp_path / "0-label", PIXELS[:128, :128], 40, ImageType=["ORIGINAL", "PRIMARY", "LABEL", "NONE"])
    write_dicom(tmp_path / "1-level", PIXELS, 1)
    (tmp_path / "notes.txt").write_text("scanned twice")
    assert psnr(seen(tmp_path), PIXELS) > 33
    write_dicom(tmp_path / "other.dcm", PIXELS, 1, SeriesInstanceUID="2.25.8")
    with pytest.raises(wsi_ipf.InputError, match="2 DICOM slides"):
        seen(tmp_path)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"OpticalPathSequence": FLUORESCENT}, "a fluorescence channel"),
        ({"NumberOfOpticalPaths": 3}, "3 channels"),
        ({"TotalPixelMatrixFocalPlanes": 3}, "focus stack of 3"),
        ({"SOPClassUID": "1.2.840.10008.5.1.4.1.1.2"}, "not a whole slide"),
        ({"encode": lambda tile: jpeg(tile, colorspace="rgb", outcolorspace="rgb")}, "tagged as YCbCr"),
    ],
)
def test_refusals_name_their_cause(fields, cause, tmp_path):
    with pytest.raises(wsi_ipf.InputError, match=rf"a\.dcm: .*{cause}"):
        seen(write_dicom(tmp_path / "a.dcm", PIXELS, 1, **fields))


def test_planes_in_files_of_their_own_are_a_focus_stack(tmp_path):
    for name in "ab":
        write_dicom(tmp_path / f"{name}.dcm", PIXELS, 1)
    with pytest.raises(wsi_ipf.InputError, match="focus stack of 2"):
        seen(tmp_path / "a.dcm")
