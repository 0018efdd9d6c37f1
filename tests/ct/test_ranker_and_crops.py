"""The learned search for nodules, and the study of cropped ones."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from result_checks import assert_ready_for_a_paper
from sample_data import write_table
from sklearn import metrics

from wsi_ipf import InputError, LeakError, ct
from wsi_ipf.ct.base.report import ReportContent
from wsi_ipf.ct.nodules import blobs
from wsi_ipf.ct.nodules.blobs import BlobRanker
from wsi_ipf.ct.nodules.candidates import find_candidates
from wsi_ipf.ct.nodules.crops import read_nodule_crop
from wsi_ipf.ct.nodules.method import NodulesMethod
from wsi_ipf.ct.nodules.reference import is_ground_glass
from wsi_ipf.ct.nodules.report import add_density_comparison
from wsi_ipf.ct.phantoms import Phantom
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.table import ScanRow

HEADER = ("case", "path", "mask", "texture")


def write_crop(folder, name, hu, seed=0):
    z, y, x = np.ix_(*(np.arange(count) - count // 2 for count in (5, 43, 43)))
    random = np.random.default_rng(seed)
    inside = np.sqrt((2 * z) ** 2 + (0.7 * y) ** 2 + (0.7 * x) ** 2) < random.uniform(3, 6)
    crop = Scan(
        random.normal(np.where(inside, hu, -850), 25).astype(np.int16), np.array([2, 0.7, 0.7]), np.zeros(3), np.eye(3)
    )
    crop.write(crop.hu, folder / f"{name}.nii.gz")
    crop.write(inside.view(np.uint8), folder / f"{name}-mask.nii.gz")
    return f"{name}.nii.gz", f"{name}-mask.nii.gz"


@pytest.fixture(scope="module")
def phantom():
    drawn = Phantom(7)
    drawn.add_nodule(9, True)
    drawn.add_nodule(6, False)
    return drawn, drawn.to_scan("sharp")


def test_the_learned_search_puts_a_faint_and_a_solid_nodule_first(phantom):
    drawn, scan = phantom
    best = find_candidates(scan, drawn.lungs)[["x", "y", "z"]].to_numpy()[:5]
    assert max(np.linalg.norm(best - nodule[:3], axis=1).min() for nodule in drawn.nodules) < 2


@pytest.mark.parametrize("search", ["learned", "shells"])
def test_featureless_lungs_have_no_candidates(phantom, search):
    flat = replace(phantom[1], hu=np.full((6, *phantom[1].hu.shape[1:]), -850, np.int16))
    assert find_candidates(flat, phantom[0].lungs[:6], search=search).empty


def test_a_blob_is_described_alike_from_the_opposite_side():
    rays = np.random.default_rng(0).normal(100, 80, (3, len(blobs.RADII), len(blobs.DIRECTIONS))).astype(np.float32)
    centre, in_lung = np.full(3, 300, np.float32), np.ones(rays.shape, bool)
    turned = np.roll(rays, len(blobs.HEMISPHERE), 2)
    np.testing.assert_allclose(*(blobs._shape_features(centre, own, in_lung) for own in (rays, turned)), atol=1e-4)


def test_older_models_and_patients_who_shaped_the_ranker_get_the_search_by_rule():
    method = NodulesMethod.from_preset("quick", None, {})
    cases = ["ours", "LIDC-IDRI-0001", BlobRanker.load_bundled().patients[-1].lower(), "scan-0123abcd"]
    rows = [ScanRow(case, {}, line=2) for case in cases]
    assert [method._search(row) for row in rows] == ["learned", "shells", "shells", "shells"]
    assert "3 scans" in method.warnings(rows)[0]
    assert NodulesMethod({}).recipe.search == "shells"


@pytest.mark.parametrize(
    ("text", "expected"), [("1", True), ("2.0", True), ("2,5", False), ("GGO", True), ("Part-solid", False)]
)
def test_textures_are_ratings_or_names(text, expected):
    assert is_ground_glass(ScanRow("a", {}, {"texture": text})) == expected


def test_what_is_no_crop_of_a_nodule_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match="give 1"):
        is_ground_glass(ScanRow("a", {}, {"texture": "0"}))
    path, mask = (tmp_path / name for name in write_crop(tmp_path, "a", -600))
    crop, outline = read_nodule_crop(row := ScanRow("a", {"path": path, "mask": mask}))
    crop.write(0 * outline, mask)
    with pytest.raises(InputError, match=r"a-mask\.nii\.gz: does not outline"):
        read_nodule_crop(row)
    crop.write(crop.hu + 1024, path)
    with pytest.raises(InputError, match="Hounsfield"):
        read_nodule_crop(row)


def test_figures_against_density_agree_with_scikit_learn():
    random, summary = np.random.default_rng(0), ReportContent()
    truth = random.random(120) < 0.2
    network, hu = (random.normal(0.3 + 0.4 * truth, 0.2)).round(1), random.normal(-300 - 300 * truth, 150)
    labels = np.where(truth, "ground glass", "solid")
    columns = {
        "case": np.arange(120) // 2,
        "label": labels,
        "ground_glass": network,
        "mean_hu": hu,
        "threshold_hu": -450,
    }
    add_density_comparison(pd.DataFrame(columns), summary)
    for name, scores, called in (("network", network, network >= 0.5), ("mean density", -hu, hu <= -450)):
        found, even = summary.metrics["results"][name], np.where(truth, 1 / truth.sum(), 1 / np.sum(~truth))
        assert found["auc"].value == pytest.approx(metrics.roc_auc_score(truth, scores))
        assert found["f_score"].value == pytest.approx(metrics.f1_score(truth, called))
        assert found["balanced_f_score"].value == pytest.approx(metrics.f1_score(truth, called, sample_weight=even))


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

    drawn, scan = phantom
    scan.write(scan.hu, tmp_path / "new.nrrd")
    findings = ct.predict(tmp_path / "study/model", tmp_path / "new.nrrd", tmp_path / "out", method="nodules").tables[
        "findings"
    ]
    nearest = [np.linalg.norm(findings[["x", "y", "z"]] - nodule[:3], axis=1).argmin() for nodule in drawn.nodules]
    assert (findings["ground_glass"][nearest] > 0.5).tolist() == [True, False]
