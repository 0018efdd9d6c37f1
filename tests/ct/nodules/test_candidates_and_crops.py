"""The search for candidates and the study of cropped nodules, which share one phantom."""

from dataclasses import replace

import numpy as np
import pytest
from result_checks import assert_ready_for_a_paper
from sample_data import write_table

from wsi_ipf import InputError, LeakError, ct
from wsi_ipf.ct.lungs import find_lungs
from wsi_ipf.ct.nodules.candidates import find_candidates, non_max_suppression
from wsi_ipf.ct.nodules.crops import read_nodule_crop
from wsi_ipf.ct.nodules.reference import is_ground_glass, read_lidc_nodules
from wsi_ipf.ct.phantoms import Phantom
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.table import ScanRow

HEADER = ("case", "path", "mask", "texture")


def write_crop(folder, name, hu, seed=0):
    z, y, x = np.ix_(*(np.arange(count) - count // 2 for count in (5, 43, 43)))
    rng = np.random.default_rng(seed)
    inside = np.sqrt((2 * z) ** 2 + (0.7 * y) ** 2 + (0.7 * x) ** 2) < rng.uniform(3, 6)
    values = rng.normal(np.where(inside, hu, -850), 25).astype(np.int16)
    crop = Scan(values, np.array([2, 0.7, 0.7]), np.zeros(3), np.eye(3))
    crop.write(crop.hu, folder / f"{name}.nii.gz")
    crop.write(inside.view(np.uint8), folder / f"{name}-mask.nii.gz")
    return f"{name}.nii.gz", f"{name}-mask.nii.gz"


@pytest.fixture(scope="module")
def phantom():
    chest = Phantom(7)
    chest.add_nodule(9, True)
    chest.add_nodule(6, False)
    return chest, chest.to_scan("sharp")


@pytest.mark.slow
def test_the_learned_search_puts_a_faint_and_a_solid_nodule_first(phantom):
    chest, scan = phantom
    best = find_candidates(scan, chest.lungs)[["x", "y", "z"]].to_numpy()[:5]
    assert max(np.linalg.norm(best - nodule[:3], axis=1).min() for nodule in chest.nodules) < 2


@pytest.mark.parametrize("search", ["learned", "shells"])
def test_featureless_lungs_have_no_candidates(phantom, search):
    chest, scan = phantom
    flat = replace(scan, hu=np.full((6, *scan.hu.shape[1:]), -850, np.int16))
    assert find_candidates(flat, chest.lungs[:6], search=search).empty


def test_hits_on_neighbouring_slices_merge():
    positions = np.array([[0, 0, 0], [0, 0, 2.5], [0, 20, 0], [0, 20, 8]])
    assert non_max_suppression(positions, diameters=np.array([4, 4, 20, 4])) == [0, 2]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "position"), [("0001", (56.208, 86.343, -115.868)), ("0002-slab", (60, 71.5, -102))])
def test_real_nodules_are_among_the_best_candidates(shared_data, name, position):
    scan = ct.read_scan(shared_data / f"ct/lidc/LIDC-IDRI-{name}")
    candidates = find_candidates(scan, find_lungs(scan))
    assert len(candidates) <= 1000
    assert np.linalg.norm(candidates[["x", "y", "z"]].to_numpy()[:100] - position, axis=1).min() < 5
    annotated = read_lidc_nodules(shared_data / f"ct/lidc/LIDC-IDRI-{name[:4]}.xml", scan, min_readers=2)
    (nodule,) = [nodule for nodule in annotated if nodule.is_relevant]
    assert np.linalg.norm(np.subtract(nodule[:3], position)) < (2 if name == "0001" else 6)
    assert nodule.ground_glass == (name != "0001")


def test_what_is_no_crop_of_a_nodule_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match="give 1"):
        is_ground_glass(ScanRow("a", {}, {"texture": "0"}))
    path, mask = (tmp_path / name for name in write_crop(tmp_path, "a", -600))
    row = ScanRow("a", {"path": path, "mask": mask})
    crop, outline = read_nodule_crop(row)
    crop.write(0 * outline, mask)
    with pytest.raises(InputError, match=r"a-mask\.nii\.gz: does not outline"):
        read_nodule_crop(row)
    crop.write(crop.hu + 1024, path)
    with pytest.raises(InputError, match="Hounsfield"):
        read_nodule_crop(row)


@pytest.mark.slow
def test_a_study_of_crops_learns_ground_glass_by_case_and_its_model_reads_scans(phantom, tmp_path):
    rows = [(f"p{n // 2}", *write_crop(tmp_path, n, (0, -600)[n % 2], n), (5, 1)[n % 2]) for n in range(24)]
    table = write_table(tmp_path / "crops.csv", rows, HEADER)
    results = ct.run_study("nodules", table, tmp_path / "study", preset="quick", folds=2)
    assert (results.cases.groupby("case")["fold"].nunique() == 1).all()
    assert results.metrics["results"]["network"]["auc"]["value"] > 0.95
    assert_ready_for_a_paper(results.path, "roc")
    assert results.cases["threshold_hu"].between(-400, -200).all()
    with pytest.raises(LeakError):
        ct.evaluate(tmp_path / "study/model", table, tmp_path / "evaluation", method="nodules")

    chest, scan = phantom
    scan.write(scan.hu, tmp_path / "new.nrrd")
    predicted = ct.predict(tmp_path / "study/model", tmp_path / "new.nrrd", tmp_path / "out", method="nodules")
    findings = predicted.tables["findings"]
    centres = findings[["x", "y", "z"]].to_numpy()
    nearest = [np.linalg.norm(centres - nodule[:3], axis=1).argmin() for nodule in chest.nodules]
    assert (findings["ground_glass"][nearest] > 0.5).tolist() == [True, False]
