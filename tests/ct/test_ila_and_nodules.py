"""ILA probability and nodules."""

import json
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from result_checks import assert_ready_for_a_paper
from sample_data import read_rows, write_table
from sample_scans import SERIES_UID, write_dicom_series
from sklearn.metrics import roc_curve

from classify.detection import Froc, rate_per_scan
from classify.metrics import ConfusionMatrix, youden_threshold
from wsi_ipf import InputError, ct
from wsi_ipf.ct.base.networks import BinaryClassifier
from wsi_ipf.ct.demo import write_phantom_cohorts
from wsi_ipf.ct.ila.case_models import resample_profile
from wsi_ipf.ct.ila.method import IlaMethod
from wsi_ipf.ct.ila.report import weighted_kappa
from wsi_ipf.ct.ila.slices import exclusion_reasons, read_slice_grades
from wsi_ipf.ct.lungs import find_lungs
from wsi_ipf.ct.nodules.candidates import find_candidates, non_max_suppression
from wsi_ipf.ct.nodules.method import NodulesMethod
from wsi_ipf.ct.nodules.networks import build_detector, extract_rois
from wsi_ipf.ct.nodules.reference import read_download_rows, read_lidc_nodules, read_reference_nodules
from wsi_ipf.ct.phantoms import Phantom
from wsi_ipf.ct.scans.scan import AcquisitionInfo, Scan
from wsi_ipf.ct.table import ScanRow

ILA = {"preset": "quick", "folds": 2, "input_px": 64, "trees": 10, "cnn_steps": 20, "fit": {"min_steps": 40}}
NODULES = {"preset": "quick", "folds": 2, "candidates": 30}


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    return write_phantom_cohorts(tmp_path_factory.mktemp("ct") / "phantoms", diffuse=0, graded=12)


@pytest.fixture(scope="module")
def outsider(tmp_path_factory):
    drawn, folder = Phantom(99), tmp_path_factory.mktemp("outsider")
    top = drawn.add_fibrosis("reticular", 30, 14)
    drawn.add_nodule(10, False)
    scan = drawn.to_scan("smooth")
    scan.write(scan.hu, folder / "new.nrrd")
    replace(scan, spacing=np.array([5, 0.8, 0.8])).write(scan.hu[::-1].copy(), folder / "thick.nrrd")
    return folder, top, drawn.nodules[0]


def blank(spacing=(2, 1, 1), **more):
    return Scan(np.zeros((20, 60, 60), np.int16), np.array(spacing, float), np.zeros(3), np.eye(3), **more)


@pytest.mark.parametrize(
    ("scan", "reason"),
    [
        (blank((3, 1, 1)), "3 mm thick"),
        (blank(acquisition=AcquisitionInfo((1.0,))), "more than they are thick"),
        (blank(acquisition=AcquisitionInfo((2.0, 2.5))), "differ in thickness"),
        (blank(stored_as="LIP"), "not axial"),
        *[(blank(acquisition=AcquisitionInfo(kernel=name)), name) for name in ("B70f", "LUNG", "Bl57d", "FC51", "YB")],
    ],
)
def test_each_rule_of_eligibility_gives_its_reason(scan, reason):
    (found,) = exclusion_reasons(scan, "")
    assert reason in found
    assert not any(exclusion_reasons(blank(), kernel) for kernel in ("", "B31f", "STANDARD", "FC08", "Br40d", "B"))


def test_profiles_are_cubic_and_stay_probabilities():
    np.testing.assert_allclose(resample_profile(np.linspace(0, 1, 9) ** 3), np.linspace(0, 1, 64) ** 3, atol=1e-12)
    assert np.ptp(resample_profile(np.array([0, 0, 0, 1, 1, 1.0]))) == 1


def test_slice_labels_go_by_position(tmp_path):
    path = write_table(
        tmp_path / "s.csv", [(-2, -6.4, "No-ILA"), (-6, "", "ila"), (-9.5, "", 1.0)], ("Z", "To Z", "label")
    )
    assert read_slice_grades(path, "a", -2.0 * np.arange(6)).tolist() == [-1, 0, 0, 2, -1, 1]
    with pytest.raises(InputError, match="not its number"):
        read_slice_grades(path, "a", 100 - 2.0 * np.arange(6))


@pytest.mark.parametrize("seed", range(5))
def test_the_youden_threshold_agrees_with_scikit_learn(seed):
    truth = np.arange(40) % 2 == 0
    scores = np.random.default_rng(seed).normal(truth, 1).round(1)
    false, true, _ = roc_curve(truth, scores)
    called = scores >= youden_threshold(truth, scores)
    assert called[truth].mean() - called[~truth].mean() == pytest.approx((true - false).max())


def test_weighted_kappa_by_hand():
    # They are 1/6 of a grade apart on average, and would be 17/18 by chance.
    assert weighted_kappa(np.array([0, 0, 1, 1, 2, 2]), np.array([0, 0, 0, 1, 2, 2])).value == pytest.approx(14 / 17)


def test_ila_learns_unseen_phantoms_from_profiles_that_its_networks_did_not_train_on(
    tables, outsider, tmp_path, monkeypatch
):
    train, judge, judged = IlaMethod._slice_network, BinaryClassifier.probabilities, []

    def marking(self, name, labels, scans, *rest):
        network = train(self, name, labels, scans, *rest)
        network.trained_on = {scan["images"].tobytes() for scan in scans}
        return network

    def watching(self, images):
        if hasattr(self, "trained_on"):
            judged.append(images.tobytes() in self.trained_on)
        return judge(self, images)

    monkeypatch.setattr(IlaMethod, "_slice_network", marking)
    monkeypatch.setattr(BinaryClassifier, "probabilities", watching)
    rows = [*read_rows(tables["ila"]), {**read_rows(tables["ila"])[0], "case": "t", "path": outsider[0] / "thick.nrrd"}]
    table = write_table(tables["ila"].with_name("more.csv"), [row.values() for row in rows], list(rows[0]))
    results = ct.run_study("ila", table, tmp_path / "study", **ILA)
    assert judged
    assert not any(judged)
    assert len(results.metrics["results"]) == 12
    assert_ready_for_a_paper(results.path, "roc", "probabilities")
    assert results.metrics["results"]["3-2-forest"]["auc"]["value"] >= 0.85
    assert "5 mm thick" in results.failures[0]

    predicted = ct.predict(tmp_path / "study/model", outsider[0] / "new.nrrd", tmp_path / "out")
    assert predicted.tables["slices"]["z"].is_monotonic_decreasing
    assert predicted.cases["suspicious_z_1"][0] <= outsider[1]
    table = write_table(tmp_path / "one.csv", [("new", "ILA", outsider[0] / "new.nrrd")])
    evaluated = ct.evaluate(tmp_path / "study/model", table, tmp_path / "evaluation")
    assert evaluated.cases["probability"][0] == pytest.approx(predicted.cases["probability"][0])


def test_the_papers_counts_give_its_f_score():
    counts = ConfusionMatrix(252, 41, 29, 271)
    assert (counts.f_score, counts.precision) == pytest.approx((0.87805, 0.8968), abs=1e-5)


def test_froc_by_hand():
    scores = np.array([0.9, 0.7, 0.3, np.nan, 0.8, 0.5, 0.4, 0.2])
    froc = Froc(scores, np.arange(8) < 4, np.arange(8) % 4, np.ones(4)).estimates()
    assert [found.value for found in froc.values()] == pytest.approx([0.25, 0.5, 0.5, 0.75, 0.75, 0.75, 0.75, 4.25 / 7])


def test_no_false_positive_in_few_scans_still_has_an_interval():
    assert rate_per_scan(np.zeros(4), np.ones(4)) == pytest.approx((0, 0, -np.log(0.025) / 4))


def test_marks_that_fit_no_scan_or_no_lung_are_refused(outsider, tmp_path):
    path = write_table(tmp_path / "n.csv", [(7, 0, -40, -200, 6)], ("case", "x", "y", "z", "diameter_mm"))
    scan, files = ct.read_scan(outsider[0] / "new.nrrd"), {"path": outsider[0] / "new.nrrd", "nodules": path}
    for case, cause in (("8", "no rows for case 8"), ("007", "outside the lungs")):
        with pytest.raises(InputError, match=cause):
            NodulesMethod({}).extract(scan, find_lungs(scan), ScanRow(case, files))


def test_hits_on_neighbouring_slices_merge():
    assert non_max_suppression(np.array([[0, 0, 0], [0, 0, 2.5], [0, 20, 0], [0, 20, 8]]), np.array([4, 4, 20, 4])) == [
        0,
        2,
    ]


@pytest.mark.parametrize("name", ["alexnet", "googlenet"])
def test_a_region_holds_three_adjacent_slices(name):
    scan = blank((2, 0.7, 0.7))
    scan.hu[:], scan.hu[11, 20:22, 40:42] = -1024, 300
    images = extract_rois(scan, scan.index_to_lps([[10, 20.5, 40.5]]))
    assert np.argwhere(images[0]).tolist() == [[0, 31, 31], [0, 31, 32], [0, 32, 31], [0, 32, 32]]
    assert build_detector(name, 64).probabilities(images).shape == (1,)


def lidc_xml(sessions):
    def roi(left, side, inclusion="TRUE"):
        corners = [(left, left), (left + side, left), (left + side, left + side), (left, left + side)]
        edges = "".join(f"<edgeMap><xCoord>{x}</xCoord><yCoord>{y}</yCoord></edgeMap>" for x, y in corners)
        return f"<roi><imageZposition>10</imageZposition><inclusion>{inclusion}</inclusion>{edges}</roi>"

    def nodule(parts):
        texture = "<characteristics><texture>1</texture></characteristics>"
        return f"<unblindedReadNodule>{texture}{''.join(roi(*part) for part in parts)}</unblindedReadNodule>"

    body = "".join(f"<readingSession>{''.join(map(nodule, nodules))}</readingSession>" for nodules in sessions)
    header = f"<ResponseHeader><SeriesInstanceUid>{SERIES_UID}</SeriesInstanceUid></ResponseHeader>"
    return f'<LidcReadMessage xmlns="http://www.nih.gov">{header}{body}</LidcReadMessage>'


def test_lidc_readers_are_counted_and_exclusions_are_cut_out(tmp_path):
    ring = [(10, 10), (13, 4, "FALSE")]
    (path := tmp_path / "a.xml").write_text(lidc_xml([[ring, [(40, 6)]], [ring], [ring], []]))
    agreed, lone = read_lidc_nodules(path, blank(acquisition=AcquisitionInfo(series=SERIES_UID)), 3)
    assert agreed == pytest.approx((15, 15, 10, np.cbrt((81 - 9) * 2 * 6 / np.pi), 1, 3, True))
    assert (lone.readers, lone.counts) == (1, False)
    with pytest.raises(InputError, match="Give the DICOM series"):
        read_lidc_nodules(path, blank(), 3)
    with pytest.raises(InputError, match="another series"):
        read_lidc_nodules(path, blank(acquisition=AcquisitionInfo(series="1.2")), 3)


def test_downloaded_folders_become_tables(tmp_path):
    write_dicom_series(tmp_path / "lidc/LIDC-IDRI-0042/study/series", blank())
    (tmp_path / "lidc/069.xml").write_text(lidc_xml([]))
    (row,) = read_download_rows(tmp_path / "lidc")
    assert (row.case, row.files["nodules"].name) == ("LIDC-IDRI-0042", "069.xml")

    (tmp_path / "luna/subset0").mkdir(parents=True)
    sitk.WriteImage(blank().to_sitk(blank().hu), tmp_path / f"luna/subset0/{SERIES_UID}.mhd")
    header = ("seriesuid", "coordX", "coordY", "coordZ", "diameter_mm")
    write_table(tmp_path / "luna/annotations.csv", [(SERIES_UID, 1, 2, 3, 6.5), ("1.2", 0, 0, 0, 9)], header)
    write_table(tmp_path / "luna/annotations_excluded.csv", [(SERIES_UID, 4, 5, 6, -1)], header)
    (row,) = read_download_rows(tmp_path / "luna")
    assert [(*found[:4], found.counts) for found in read_reference_nodules(row, blank(), 3)] == [
        (1, 2, 3, 6.5, True),
        (4, 5, 6, 10, False),
    ]
    assert SERIES_UID not in row.case + row.name


@pytest.mark.parametrize(("name", "position"), [("0001", (56.208, 86.343, -115.868)), ("0002-slab", (60, 71.5, -102))])
def test_real_nodules_are_among_the_best_candidates(shared_data, name, position):
    scan = ct.read_scan(shared_data / f"ct/lidc/LIDC-IDRI-{name}")
    candidates = find_candidates(scan, find_lungs(scan))
    assert len(candidates) <= 1000
    assert np.linalg.norm(candidates[["x", "y", "z"]].to_numpy()[:100] - position, axis=1).min() < 5
    (marked,) = [x for x in read_lidc_nodules(shared_data / f"ct/lidc/LIDC-IDRI-{name[:4]}.xml", scan, 2) if x.counts]
    assert np.linalg.norm(np.subtract(marked[:3], position)) < (2 if name == "0001" else 6)
    assert marked.ground_glass == (name != "0001")


def test_nodules_are_learned_for_unseen_phantoms(tables, outsider, tmp_path):
    results = ct.run_study("nodules", tables["nodules"], tmp_path / "study", **NODULES)
    assert results.metrics["among_candidates"] >= 54
    assert results.metrics["froc"]["score"]["value"] > 0.5
    assert results.metrics["ground_glass"][4]["f_score"] > 0.7
    assert_ready_for_a_paper(results.path, "froc")

    predicted = ct.predict(tmp_path / "study/model", outsider[0] / "new.nrrd", tmp_path / "out")
    (markups,) = json.loads((tmp_path / "out/scans/new/findings.mrk.json").read_text())["markups"]
    positions = np.array([point["position"] for point in markups["controlPoints"]])
    assert np.linalg.norm(positions - outsider[2][:3], axis=1).min() < 3
    assert "drawn phantoms" in markups["controlPoints"][0]["description"]
    assert len(list(tmp_path.glob("out/scans/new/*.png"))) == len(predicted.tables["findings"]) == len(positions)
