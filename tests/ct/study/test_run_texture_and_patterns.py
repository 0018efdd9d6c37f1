"""Studies of `ct texture` and `ct patterns`, and the other tests that need their cohort of phantoms."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from result_checks import assert_ready_for_a_paper
from sample_data import read_rows, write_table
from sample_scans import PATIENT_NAME, SERIES_UID, write_dicom_series
from skimage.feature import graycomatrix, graycoprops
from skimage.measure import label

from wsi_ipf import InputError, LeakError, ct
from wsi_ipf.core.digests import case_digest
from wsi_ipf.core.errors import ScanError
from wsi_ipf.ct.annotations import read_point_positions
from wsi_ipf.ct.base import method
from wsi_ipf.ct.demo import write_phantom_cohorts
from wsi_ipf.ct.lungs import find_lungs
from wsi_ipf.ct.patterns.method import PatternsMethod
from wsi_ipf.ct.texture import features
from wsi_ipf.workflow.artifacts import Artifact

TEXTURE = {"preset": "quick", "folds": 2, "trees": 10, "stride_px": 10, "select_features": False}
PATTERNS_2D = {"preset": "quick", "folds": 2, "networks": ["bcnn-2d", "mstage-2d"], "trials": 5}


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    return write_phantom_cohorts(tmp_path_factory.mktemp("ct") / "phantoms", diffuse=8, graded=0)


@pytest.fixture(scope="module")
def scan_and_lungs(tables):
    scan = ct.read_scan(tables["texture"].with_name("phantom-03.nii.gz"))
    return scan, find_lungs(scan)


def edit_table(table, name, edit_row):
    rows = [edit_row(index, row) for index, row in enumerate(read_rows(table))]
    return write_table(table.with_name(name), [row.values() for row in rows], list(rows[0]))


@pytest.fixture(scope="module")
def texture_table(tables):
    def keep_two_reference_maps(index, row):
        return row if index in (2, 3) else row | {"reference": ""}

    return edit_table(tables["texture"], "few.csv", keep_two_reference_maps)


@pytest.fixture(scope="module")
def texture(texture_table, tmp_path_factory):
    return ct.run_study("texture", texture_table, tmp_path_factory.mktemp("texture"), **TEXTURE)


@pytest.fixture(scope="module")
def patterns(tables, tmp_path_factory):
    def edit_row(index, row):
        return row | {"label": row["label"] if index < 4 else "", "fold": index % 2, "kernel": "AB"[index // 4]}

    table = edit_table(tables["patterns"], "k.csv", edit_row)
    return ct.run_study("patterns", table, tmp_path_factory.mktemp("p"), **PATTERNS_2D)


@pytest.mark.slow
def test_window_features_agree_with_scikit_image(scan_and_lungs):
    scan, _ = scan_and_lungs
    plane = scan.hu[10]
    centres = np.random.default_rng(0).integers(20, 200, (25, 2))
    skimage_names = {
        "contrast": "contrast",
        "correlation": "correlation",
        "angular second moment": "ASM",
        "inverse difference moment": "homogeneity",
    }
    for (y, x), row in zip(centres, features.compute_texture_features(plane, centres), strict=True):
        window = plane[y - 10 : y + 10, x - 10 : x + 10]
        actual = dict(zip(features.TEXTURE_FEATURE_NAMES, row, strict=True))
        angles = np.arange(4) * np.pi / 4
        matrix = graycomatrix(features.quantise_hu(window, 32), [1], angles, 32, symmetric=True, normed=True)
        for name, skimage_name in skimage_names.items():
            by_direction = graycoprops(matrix, skimage_name)
            assert actual[f"{name} mean"] == pytest.approx(by_direction.mean(), abs=1e-6)
            assert actual[f"{name} deviation"] == pytest.approx(by_direction.std(), abs=1e-6)
        areas = np.bincount(label(window < -950, connectivity=1).ravel())[1:]
        assert actual["mean"] == pytest.approx(window.mean())
        assert actual["low-attenuation areas"] == pytest.approx(len(areas))
        assert actual["area deviation"] == pytest.approx(areas.std() if len(areas) else 0, abs=1e-4)


@pytest.mark.slow
def test_every_point_format_gives_the_same_point(scan_and_lungs, tmp_path):
    scan, lungs = scan_and_lungs
    xml = "<GeometryTopologyData><CoordinateSystem>{}</CoordinateSystem><Point><ChestType>6</ChestType><Coordinate>"
    xml += "<value>{}</value>" * 3 + "</Coordinate></Point></GeometryTopologyData>"
    points = [{"label": "Reticular-12", "position": [64, -4, -220]}, {"label": "x", "positionStatus": "undefined"}]
    files = {
        "plain.csv": "Points\n\nCase;X;Y;Z;Label\na;-64,0;4;-220;RETICULAR\nb;1;2;3;normal\n",
        "slicer.csv": "label,r,a,s,defined\nreticular-1,64,-4,-220,1\n",
        "cip.csv": "Region, Type, X point, Y point, Z point\nRightLung,Reticular,-64,4,-220",
        "ras.xml": xml.format("RAS", 64, -4, -220),
        "ijk.xml": xml.format("IJK", 80, 110, 10),
        "a.mrk.json": json.dumps({"markups": [{"coordinateSystem": "RAS", "controlPoints": points}]}),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        positions, classes = read_point_positions(tmp_path / name, "A", scan, lungs, PatternsMethod.vocabulary, ())
        np.testing.assert_allclose(positions, [[-64, 4, -220]], atol=1e-3, err_msg=name)
        assert classes.tolist() == [2]
    for name, value, names in (
        ("plain.nii", 3, {}),
        ("cip.nii", 6 * 256 + 2, {}),
        ("a.seg.nrrd", 1, {"Name": "reticular", "LabelValue": "1"}),
    ):
        values = np.zeros(scan.hu.shape, np.uint16)
        values[10, 109:112, 79:82] = value
        image = scan.to_sitk(values)
        for key, text in names.items():
            image.SetMetaData(f"Segment0_{key}", text)
        sitk.WriteImage(image, tmp_path / name)
        positions, classes = read_point_positions(tmp_path / name, "A", scan, lungs, PatternsMethod.vocabulary, ())
        np.testing.assert_allclose(positions.mean(0), [-64, 4, -220], atol=1e-3)
        assert set(classes) == {2}
    (tmp_path / "far.csv").write_text("x,y,z,label\n80,110,10,normal")
    with pytest.raises(InputError, match="outside the scan"):
        read_point_positions(tmp_path / "far.csv", "A", scan, lungs, PatternsMethod.vocabulary, ())


@pytest.mark.slow
def test_texture_learns_unseen_phantoms_in_every_design(texture):
    results = texture.metrics["results"]
    assert {name.partition(":")[0] for name in results} == {"integrated", "intra-scanner", "inter-scanner"}
    assert min(result["accuracy"]["value"] for result in results["integrated"].values()) > 0.85
    assert texture.metrics["agreement"]["stacking"]["region"]["value"] > 0.6
    assert_ready_for_a_paper(texture.path)
    assert (texture.tables["points"].groupby("case")["fold"].nunique() == 1).all()
    for scores in texture.path.glob("work/fold-*/*-scores-*"):
        held_out = {row["case"] for row in Artifact.open(scores).manifest["settings"]["rows"].values()}
        assert held_out
        assert Artifact.open(scores).lineage.cases.isdisjoint(map(case_digest, held_out))


@pytest.mark.slow
def test_texture_stays_at_chance_on_shuffled_labels_even_with_feature_selection(tables, tmp_path):
    def shuffle(index, row):
        points = read_rows(tables["texture"].with_name(row["points"]))
        labels = np.random.default_rng(index).permutation(["normal", "reticular"] * len(points))
        path = write_table(
            tmp_path / row["points"],
            [(p["x"], p["y"], p["z"], x) for p, x in zip(points, labels, strict=False)],
            list(points[0]),
        )
        return {"case": row["case"], "path": row["path"], "points": path}

    results = ct.run_study(
        "texture",
        edit_table(tables["texture"], "s.csv", shuffle),
        tmp_path / "out",
        **TEXTURE | {"select_features": True},
    )
    assert results.metrics["results"]["cross-validated"]["stacking"]["sn"]["value"] == pytest.approx(0.5, abs=0.07)


@pytest.mark.slow
def test_a_training_scan_is_refused_in_another_format_under_a_new_id(texture, scan_and_lungs, tmp_path):
    scan, _ = scan_and_lungs
    write_dicom_series(tmp_path / "again", replace(scan, hu=scan.hu[5:]))
    (tmp_path / "p.csv").write_text("x,y,z,label\n-64,4,-220,normal")
    table = write_table(tmp_path / "t.csv", [("new", "again", "p.csv")], ("case", "path", "points"))
    with pytest.raises(LeakError, match="new"):
        ct.evaluate(texture.path / "model", table, tmp_path / "out", different_patients=True)


@pytest.mark.slow
def test_a_moved_study_trains_nothing_again(texture, texture_table, tmp_path, run):
    moved = shutil.copytree(texture.path, tmp_path / "moved")
    before = sorted(path.name for path in moved.rglob("*"))
    assert ct.run_study("texture", texture_table, moved, **TEXTURE).metrics == texture.metrics
    assert sorted(path.name for path in moved.rglob("*")) == before
    assert "not of `ct ila`" in run("ct", "ila", "predict", moved / "model", "x.nii", "-o", tmp_path / "out")[1]


@pytest.mark.slow
def test_a_sorted_table_and_a_renamed_scan_fit_nothing_again(texture, texture_table, tmp_path):
    moved = shutil.copytree(texture.path, tmp_path / "moved")
    rows = read_rows(texture_table)[::-1]
    renamed = shutil.copyfile(texture_table.with_name(rows[0]["path"]), tmp_path / "renamed.nii.gz")
    rows[0]["path"] = renamed
    table = write_table(texture_table.with_name("sorted.csv"), [row.values() for row in rows], list(rows[0]))
    fitted = sorted(moved.glob("work/*/*/estimators.safetensors"))
    assert ct.run_study("texture", table, moved, **TEXTURE).metrics["earlier_looks"] == 0
    assert sorted(moved.glob("work/*/*/estimators.safetensors")) == fitted


@pytest.mark.slow
def test_a_failure_that_passes_is_not_kept(texture, texture_table, tmp_path, monkeypatch):
    def exhausted(row):
        raise ScanError("could not be read, for lack of memory.")

    moved = shutil.copytree(texture.path, tmp_path / "moved")
    shutil.rmtree(min(moved.glob("work/scans/*")))
    with monkeypatch.context() as patch:
        patch.setattr(method, "read_scan_and_lungs", exhausted)
        with pytest.raises(InputError, match="lack of memory"):
            ct.run_study("texture", texture_table, moved, **TEXTURE)
    assert ct.run_study("texture", texture_table, moved, **TEXTURE).metrics == texture.metrics


@pytest.mark.slow
def test_a_users_files_are_never_taken_for_results_and_other_results_are_kept(texture, scan_and_lungs, tmp_path):
    model = texture.path / "model"
    scan, _ = scan_and_lungs
    slab = replace(scan, hu=scan.hu[9:11])
    for name in ("p1/ct.nii", "p10/ct.nii"):
        slab.write(slab.hu, tmp_path / name)
    with pytest.raises(InputError, match="nothing to score"):
        ct.predict(model, tmp_path / "gone.nii", tmp_path)
    (tmp_path / "cases.csv").write_text("mine")
    with pytest.raises(InputError, match="would be overwritten"):
        ct.predict(model, tmp_path / "p1/ct.nii", tmp_path)
    ct.predict(model, tmp_path / "p1/ct.nii", tmp_path / "out")
    results = ct.predict(model, sorted(tmp_path.glob("p*/ct.nii")), tmp_path / "out")
    assert list(results.cases["case"]) == ["p1-ct", "p10-ct"]
    assert [len(read_rows(path)) for path in sorted(tmp_path.glob("out/**/cases.csv"))] == [2, 1]


def test_a_tables_problems_are_all_named_before_any_work(tmp_path, run):
    (tmp_path / "p.csv").write_text("x,y,z,label\n1,2,3,fibrosis")
    (tmp_path / "a.nii").touch()
    table = write_table(
        tmp_path / "t.csv", [("a", "a.nii", "p.csv"), ("b", "gone.nii", "p.csv")], ("case", "path", "points")
    )
    status, printed = run("ct", "texture", "study", table, "-o", tmp_path / "out")
    assert status == 2, printed
    for cause in ("gone.nii", "'fibrosis' is none of", "too few cases"):
        assert cause in printed
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_patterns_learns_unseen_phantoms_within_and_across_kernels(patterns):
    results = patterns.metrics["results"]
    assert results["integrated"]["ensemble-tpe"]["sn"]["value"] > 0.5
    assert patterns.metrics["primary"] == "combined"
    assert results["integrated"]["combined"]["sn"]["value"] >= results["integrated"]["histogram"]["sn"]["value"]
    assert "inter-kernel: A to B" in results
    assert_ready_for_a_paper(patterns.path, "roc")
    assert patterns.metrics["ila_score"]["auc_pooled"]["low"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("method", ["texture", "patterns"])
def test_predictions_on_gapped_dicom_overlay_it_carry_the_caveat_and_no_identifier(
    method, texture, patterns, scan_and_lungs, tmp_path
):
    scan, _ = scan_and_lungs
    gapped = replace(scan, hu=scan.hu[::5], spacing=scan.spacing * (5, 1, 1))
    model = (texture if method == "texture" else patterns).path / "model"
    series = write_dicom_series(tmp_path / SERIES_UID, gapped, signs=(-1, -1))
    results = ct.predict(model, [series, tmp_path / "gone"], tmp_path / "out")
    (case,) = read_rows(tmp_path / "out/cases.csv")
    (path,) = tmp_path.glob("out/scans/*/patterns.nii.gz")
    labels = sitk.ReadImage(path)
    report = (tmp_path / "out/report.html").read_text()
    assert len(results.failures) == 1
    assert case["seen_in_training"] == "content"
    assert labels.GetDirection()[0] == -1
    assert f"{float(case['normal_share']):.1%} normal" in report
    assert case["truncated"] == "yes"
    assert "lungs are truncated" in report
    normal_ml = np.count_nonzero(sitk.GetArrayFromImage(labels) == 1) * gapped.voxel_ml
    assert normal_ml == pytest.approx(float(case["normal_ml"]), abs=0.1)
    for text in (case["note"], labels.GetMetaData("descrip"), report):
        assert "drawn phantoms" in text
    for file in (tmp_path / "out").rglob("*"):
        written = str(file).encode() + (file.read_bytes() if file.is_file() else b"")
        assert SERIES_UID.encode() not in written
        assert PATIENT_NAME.encode() not in written


@pytest.mark.slow
def test_3d_networks_refuse_gapped_scans(scan_and_lungs):
    scan, lungs = scan_and_lungs
    gapped = replace(scan, spacing=np.array([10, 0.8, 0.8]))
    with pytest.raises(InputError, match="10 mm apart"):
        PatternsMethod({}).extract(gapped, lungs, None)
