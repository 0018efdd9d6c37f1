"""A file that is found by a slide's name must not be another patient's."""

import pytest
from sample_data import read_rows, write_small_slide, write_table

import wsi_ipf
from wsi_ipf.pathology.cohort.table import CohortRow
from wsi_ipf.pathology.store.inspection import FeatureFolder


def find_feature_file(root, files, slides):
    """Return the file of the first slide. Each is written as `case path`."""
    for name in files:
        (root / "features" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "features" / name).touch()
    rows = [CohortRow(root / path, case) for case, _, path in (slide.rpartition(" ") for slide in slides)]
    return FeatureFolder(root / "features", rows).find_file(rows[0]).relative_to(root / "features").as_posix()


@pytest.mark.parametrize(
    ("files", "slides"),
    [
        (["P77/HE.h5"], ["P12 slides/P12/HE.svs"]),
        (["P77/HE.h5"], ["slides/P12/HE.svs"]),
        (["P77/HE.svs.h5"], ["P12 slides/P12/HE.svs"]),
        (["P77/HE.h5"], ["P12 features/P12/HE.h5"]),
        (["uni/P77/scans/HE.h5"], ["P12 slides/P12/scans/HE.svs"]),
        (["077/Image_001.h5"], ["012 slides/012/Image_001.svs"]),
        (["Jones/HE.h5"], ["Smith slides/Smith/HE.svs"]),
        (["Jones/S-1234.h5"], ["Smith S-1234.svs", "Jones S-9999.svs"]),
        (["HE.h5", "P77-HE.h5"], ["P12 P12/HE.svs", "P77 P77/HE.svs"]),
        (["S20-77A/HE.h5"], ["P12 slides/S19-1234/HE.svs"]),
        (["Jones/HE.h5"], ["P12 slides/Smith/HE.svs"]),
        (["case77/HE_001.h5"], ["P12 slides/P12/HE_001.svs"]),
        (["case77/Image_0001.h5"], ["P12 slides/P12/Image_0001.svs"]),
        (["P77b/scan1/HE.h5"], ["P12 slides/P12/scan1/HE.svs"]),
        (["7/1.h5"], ["1 slides/1/1.svs"]),
    ],
)
def test_another_patients_file_is_refused(tmp_path, files, slides):
    with pytest.raises(wsi_ipf.SlideError, match="may be another slide's"):
        find_feature_file(tmp_path, files, slides)


@pytest.mark.parametrize(
    ("files", "slides"),
    [
        (["P12/HE.h5", "P77/HE.h5"], ["P12 slides/P12/HE.svs", "P77 slides/P77/HE.svs"]),
        (["uni/p-012/HE.h5", "uni/p-077/HE.h5"], ["P12 slides/P12/HE.svs"]),
        (["P12-HE.h5", "P77/HE.h5"], ["P12 slides/P12/HE.svs"]),
        (["HE.h5"], ["P12 slides/P12/HE.svs"]),
        (["h5_files/S-1234.h5"], ["P12 slides/P12/S-1234.svs"]),
        (["20x_256px/features_uni_v1/upper.h5"], ["P12 slides/upper.svs"]),
        (["h5_files/lungA.h5"], ["P1 slides/P1/lungA.svs", "P2 slides/P2/lungB.svs"]),
        (["224/S19-1234.h5"], ["P12 2024/slides/S19-1234.svs"]),
        (["batch1/P12_HE.h5"], ["P12 batch2/P12_HE.svs"]),
    ],
)
def test_a_slides_own_file_is_found(tmp_path, files, slides):
    assert find_feature_file(tmp_path, files, slides) == files[0]


def test_another_patients_folder_is_refused_when_it_is_given_itself(tmp_path):
    (tmp_path / "P77").mkdir()
    (tmp_path / "P77/HE.h5").touch()
    row = CohortRow(tmp_path / "slides/P12/HE.svs", "P12")
    with pytest.raises(wsi_ipf.SlideError, match="may be another slide's"):
        FeatureFolder(tmp_path / "P77", [row]).find_file(row)


@pytest.mark.parametrize(("folder", "expected"), [("P12", "scans/regions/P12/HE.geojson"), ("P77", None)])
def test_a_region_file_goes_to_no_other_patients_slide(tmp_path, folder, expected):
    write_small_slide(tmp_path / "scans/P12/HE.svs")
    (tmp_path / "scans/regions" / folder).mkdir(parents=True)
    (tmp_path / "scans/regions" / folder / "HE.geojson").write_text("{}")
    sheet = write_table(tmp_path / "sheet.csv", [("P12", "IPF")], ("case", "label"))
    wsi_ipf.init_cohort(tmp_path / "scans", sheet, tmp_path / "cohort.csv")
    assert read_rows(tmp_path / "cohort.csv")[0].get("roi") == expected
