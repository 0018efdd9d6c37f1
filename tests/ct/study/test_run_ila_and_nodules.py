"""Studies of `ct ila` and `ct nodules`, which share one cohort of phantoms."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from result_checks import assert_ready_for_a_paper
from sample_data import read_rows, write_table

from wsi_ipf import InputError, ct
from wsi_ipf.ct.base.networks import BinaryClassifier
from wsi_ipf.ct.demo import write_phantom_cohorts
from wsi_ipf.ct.ila.method import IlaMethod
from wsi_ipf.ct.lungs import find_lungs
from wsi_ipf.ct.nodules.method import NodulesMethod
from wsi_ipf.ct.phantoms import Phantom
from wsi_ipf.ct.table import ScanRow

pytestmark = pytest.mark.slow

ILA = {"preset": "quick", "folds": 2, "input_px": 64, "trees": 10, "cnn_steps": 20, "fit": {"min_steps": 40}}
NODULES = {"preset": "quick", "folds": 2, "candidates": 30}


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    return write_phantom_cohorts(tmp_path_factory.mktemp("ct") / "phantoms", diffuse=0, graded=12)


@pytest.fixture(scope="module")
def outsider(tmp_path_factory):
    """A phantom outside the cohort, also written with slices that are too thick for `ct ila`."""
    folder = tmp_path_factory.mktemp("outsider")
    phantom = Phantom(99)
    fibrosis_top = phantom.add_fibrosis("reticular", 30, 14)
    phantom.add_nodule(10, False)
    scan = phantom.to_scan("smooth")
    scan.write(scan.hu, folder / "new.nrrd")
    replace(scan, spacing=np.array([5, 0.8, 0.8])).write(scan.hu[::-1].copy(), folder / "thick.nrrd")
    return SimpleNamespace(
        path=folder / "new.nrrd", thick_path=folder / "thick.nrrd", fibrosis_top=fibrosis_top, nodule=phantom.nodules[0]
    )


def test_ila_learns_unseen_phantoms_from_profiles_that_its_networks_did_not_train_on(
    tables, outsider, tmp_path, monkeypatch
):
    train = IlaMethod._train_slice_network
    probabilities = BinaryClassifier.probabilities
    was_trained_on = []

    def record_training(self, name, labels, scans, *rest):
        network = train(self, name, labels, scans, *rest)
        network.trained_on = {scan["images"].tobytes() for scan in scans}
        return network

    def record_scoring(self, images):
        if hasattr(self, "trained_on"):
            was_trained_on.append(images.tobytes() in self.trained_on)
        return probabilities(self, images)

    monkeypatch.setattr(IlaMethod, "_train_slice_network", record_training)
    monkeypatch.setattr(BinaryClassifier, "probabilities", record_scoring)
    rows = [*read_rows(tables["ila"]), {**read_rows(tables["ila"])[0], "case": "t", "path": outsider.thick_path}]
    table = write_table(tables["ila"].with_name("more.csv"), [row.values() for row in rows], list(rows[0]))
    results = ct.run_study("ila", table, tmp_path / "study", **ILA)
    assert was_trained_on
    assert not any(was_trained_on)
    assert len(results.metrics["results"]) == 12
    assert_ready_for_a_paper(results.path, "roc", "probabilities")
    assert results.metrics["results"]["3-2-forest"]["auc"]["value"] >= 0.85
    assert "5 mm thick" in results.failures[0]

    predicted = ct.predict(tmp_path / "study/model", outsider.path, tmp_path / "out")
    assert predicted.tables["slices"]["z"].is_monotonic_decreasing
    assert predicted.cases["suspicious_z_1"][0] <= outsider.fibrosis_top
    table = write_table(tmp_path / "one.csv", [("new", "ILA", outsider.path)])
    evaluated = ct.evaluate(tmp_path / "study/model", table, tmp_path / "evaluation")
    assert evaluated.cases["probability"][0] == pytest.approx(predicted.cases["probability"][0])


def test_annotations_that_fit_no_scan_or_no_lung_are_refused(outsider, tmp_path):
    path = write_table(tmp_path / "n.csv", [(7, 0, -40, -200, 6)], ("case", "x", "y", "z", "diameter_mm"))
    scan = ct.read_scan(outsider.path)
    files = {"path": outsider.path, "nodules": path}
    for case, cause in (("8", "no rows for case 8"), ("007", "outside the lungs")):
        with pytest.raises(InputError, match=cause):
            NodulesMethod({}).extract(scan, find_lungs(scan), ScanRow(case, files))


def test_nodules_are_learned_for_unseen_phantoms(tables, outsider, tmp_path):
    results = ct.run_study("nodules", tables["nodules"], tmp_path / "study", **NODULES)
    assert results.metrics["among_candidates"] >= 54
    assert results.metrics["froc"]["score"]["value"] > 0.5
    assert results.metrics["ground_glass"][4]["f_score"] > 0.7
    assert_ready_for_a_paper(results.path, "froc")

    predicted = ct.predict(tmp_path / "study/model", outsider.path, tmp_path / "out")
    (markups,) = json.loads((tmp_path / "out/scans/new/findings.mrk.json").read_text())["markups"]
    positions = np.array([point["position"] for point in markups["controlPoints"]])
    assert np.linalg.norm(positions - outsider.nodule[:3], axis=1).min() < 3
    assert "drawn phantoms" in markups["controlPoints"][0]["description"]
    assert len(list(tmp_path.glob("out/scans/new/*.png"))) == len(predicted.tables["findings"]) == len(positions)
