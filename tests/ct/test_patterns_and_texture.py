"""Point files, texture features, the seven networks, and the two studies that learn from points."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from result_checks import assert_ready_for_a_paper
from sample_data import read_rows, write_table
from sample_scans import PATIENT_NAME, SERIES_UID, write_dicom_series
from skimage.feature import graycomatrix, graycoprops
from skimage.measure import label
from sklearn import metrics
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import SVC, SVR

from classify.metrics import MulticlassMetrics, per_class_metrics
from classify.training import EarlyStopping
from wsi_ipf import InputError, LeakError, ct
from wsi_ipf.core.digests import case_digest
from wsi_ipf.core.errors import ScanError
from wsi_ipf.ct.annotations import read_point_file, read_point_positions
from wsi_ipf.ct.base import estimators, method
from wsi_ipf.ct.demo import write_phantom_cohorts
from wsi_ipf.ct.lungs import find_lungs
from wsi_ipf.ct.patterns import networks as pattern_networks
from wsi_ipf.ct.patterns.ensemble import majority_vote, search_ensemble_weights
from wsi_ipf.ct.patterns.method import PatternsMethod
from wsi_ipf.ct.patterns.networks import PATTERN_NETWORKS, PatternNetwork, SliceConv, predict_dense
from wsi_ipf.ct.texture import features
from wsi_ipf.ct.texture.method import label_map_agreement
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.devices import ComputeConfig

TEXTURE = {"preset": "quick", "folds": 2, "trees": 10, "stride_px": 10, "select_features": False}
FLAT = {"preset": "quick", "folds": 2, "networks": ["bcnn-2d", "mstage-2d"], "trials": 5}


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    return write_phantom_cohorts(tmp_path_factory.mktemp("ct") / "phantoms", diffuse=8, graded=0)


@pytest.fixture(scope="module")
def opened(tables):
    scan = ct.read_scan(tables["texture"].with_name("phantom-03.nii.gz"))
    return scan, find_lungs(scan)


def changed(table, name, change):
    rows = [change(number, row) for number, row in enumerate(read_rows(table))]
    return write_table(table.with_name(name), [row.values() for row in rows], list(rows[0]))


@pytest.fixture(scope="module")
def texture(tables, tmp_path_factory):
    table = changed(tables["texture"], "few.csv", lambda n, row: row | {"reference": row["reference"] * (n in (2, 3))})
    return ct.run_study("texture", table, tmp_path_factory.mktemp("texture"), **TEXTURE), table


@pytest.fixture(scope="module")
def patterns(tables, tmp_path_factory):
    def change(number, row):
        return row | {"label": row["label"] * (number < 4), "fold": number % 2, "kernel": "AB"[number // 4]}

    return ct.run_study("patterns", changed(tables["patterns"], "k.csv", change), tmp_path_factory.mktemp("p"), **FLAT)


def test_features_match_the_ibsi_reference_values(shared_data):
    image, mask = (
        sitk.GetArrayFromImage(sitk.ReadImage(shared_data / f"ct/ibsi/{n}.nii.gz")) for n in ("phantom", "mask")
    )
    levels, directed = np.where(mask > 0, image, features.IGNORED_LEVEL).astype(np.uint8), np.zeros((len(image), 4, 6))
    for plane, out in zip(levels, directed, strict=True):
        features.cooccurrence_features(plane, out)
    mean, deviation, skewness, kurtosis = features.intensity_moments(image[mask > 0].astype(float))
    tags = [f"cm_{name}" for name in ("energy", "contrast", "corr", "inv_diff_mom", "joint_entr")] + [
        "rlm_sre",
        "rlm_lre",
    ]
    values = [*directed.mean((0, 1))[:5], *np.mean([features.run_length_emphases(plane) for plane in levels], 0)]
    found = {f"{tag}_2D_avg": value for tag, value in zip(tags, values, strict=True)}
    found |= {"stat_mean": mean, "stat_var": deviation**2, "stat_skew": skewness, "stat_kurt": kurtosis}
    lines = [line.split(";") for line in (shared_data / "ct/ibsi/reference_values.csv").read_text().splitlines()]
    assert {tag: float(f"{value:.3g}") for tag, value in found.items()} == {
        t: float(v) for v, _, t in lines if t in found
    }


def test_window_features_agree_with_scikit_image(opened):
    plane, centres = opened[0].hu[10], np.random.default_rng(0).integers(20, 200, (25, 2))
    for (y, x), row in zip(centres, features.compute_texture_features(plane, centres), strict=True):
        window, found = (
            plane[y - 10 : y + 10, x - 10 : x + 10],
            dict(zip(features.TEXTURE_FEATURE_NAMES, row, strict=True)),
        )
        matrix = graycomatrix(features.quantise_hu(window, 32), [1], np.arange(4) * np.pi / 4, 32, True, True)
        for ours, theirs in (
            ("contrast",) * 2,
            ("correlation",) * 2,
            ("angular second moment", "ASM"),
            ("inverse difference moment", "homogeneity"),
        ):
            each = graycoprops(matrix, theirs)
            assert (found[f"{ours} mean"], found[f"{ours} deviation"]) == pytest.approx(
                (each.mean(), each.std()), abs=1e-6
            )
        areas = np.bincount(label(window < -950, connectivity=1).ravel())[1:]
        assert (found["mean"], found["low-attenuation areas"]) == pytest.approx((window.mean(), len(areas)))
        assert found["area deviation"] == pytest.approx(areas.std() if len(areas) else 0, abs=1e-4)


def test_measures_agree_with_scikit_learn_and_the_papers_table():
    random = np.random.default_rng(0)
    truth = random.integers(5, size=400)
    calls = np.where(random.random(400) < 0.6, truth, random.integers(5, size=400))
    found, perfect = (MulticlassMetrics(np.arange(400) % 20, truth, called, 6) for called in (calls, truth))
    assert found.estimates["accuracy"].value == pytest.approx(metrics.accuracy_score(truth, calls))
    assert found.estimates["sn"].value == pytest.approx(metrics.balanced_accuracy_score(truth, calls))
    assert perfect.estimates["accuracy"].low < 1
    assert perfect.compare_with(found, "accuracy", True)[1] < 0.01
    assert found.compare_with(found, "accuracy", True)[1] == 1
    normal = per_class_metrics(np.array([[8937, 1063], [351, 9649.0]]))  # the first row of its Table 5
    assert (normal["gm"][0], normal["ba"][0]) == pytest.approx((0.9286, 0.9293), abs=1e-4)
    opposite = label_map_agreement(np.ones(9, np.uint8), np.full(9, 2, np.uint8))
    assert opposite == pytest.approx({"region": 0, "area": 0, "area_as_printed": 2 / 3})


@pytest.mark.parametrize("classes", [[1, 4], [0, 2, 3, 5]])
def test_saved_estimators_answer_as_scikit_learn_does(classes, tmp_path):
    random = np.random.default_rng(0)
    truth = random.choice(classes, 200)
    x, new = random.normal(truth[:, None] / 3, 1, (200, 4)), random.normal(1, 2, (300, 4))
    svms, forests = [SVC(gamma=0.3), SVR(gamma=0.3)], [RandomForestClassifier(7), RandomForestRegressor(7)]
    for estimator in [*svms, *forests, GaussianNB(), LogisticRegression()]:
        estimators.save_estimators(estimators.estimator_to_arrays(estimator.fit(x, truth)), tmp_path)
        found = estimators.predict_from_arrays(estimators.load_estimators(tmp_path), new, 6)
        if isinstance(estimator, SVC):
            assert found.argmax(1).tolist() == estimator.predict(new).tolist()
        elif found.ndim == 2:
            np.testing.assert_allclose(found[:, classes], estimator.predict_proba(new), atol=1e-9)
        else:
            np.testing.assert_allclose(found, estimator.predict(new), atol=1e-9)


def test_every_point_format_gives_the_same_point(opened, tmp_path):
    scan, lungs = opened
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


def test_real_cip_points_of_other_types_must_be_excluded_by_name(shared_data):
    path = shared_data / "ct/cip/geometryTopologyData.xml"
    with pytest.raises(InputError, match=r"'type 2' is none of .* --exclude"):
        read_point_file(path, "", PatternsMethod.vocabulary, ())
    assert read_point_file(path, "", PatternsMethod.vocabulary, ["type 2"]) == [
        (("RAS", [2, 3.5, 3], "ground glass"), 1)
    ]


def test_stacked_slices_give_a_true_3d_convolution():
    layer, x = SliceConv(2, 4, 5), torch.randn(3, 2, 5, 9, 9)
    weight = layer.weight.unflatten(1, (3, 2)).transpose(1, 2)
    found = layer(x.permute(2, 0, 1, 3, 4).flatten(0, 1)).unflatten(0, (3, 3)).permute(1, 2, 0, 3, 4)
    torch.testing.assert_close(found, torch.nn.functional.conv3d(x, weight, layer.bias).relu())


@pytest.mark.parametrize("step", [8, 16])
def test_scoring_by_planes_equals_scoring_patch_by_patch(step):
    torch.manual_seed(0)
    grid = np.random.default_rng(0).integers(-1000, 0, (84, 130, 130)).astype(np.int16)
    points = np.random.default_rng(1).permutation(np.argwhere(np.ones((3, 3, 3))))[:15] * step + (24, 48, 48)
    networks = {name: PatternNetwork(name, 4, 8, (-500, 30)).eval() for name in PATTERN_NETWORKS}
    for name, found in predict_dense(networks, grid, points, step, ComputeConfig.for_device("cpu", 48)).items():
        expected = (
            networks[name](torch.from_numpy(pattern_networks.extract_views(grid, points, 48))).softmax(1).double()
        )
        assert expected.std(0).max() > 1e-3
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_the_sponge_model_conserves_mass():
    hu = pattern_networks.apply_sponge_model(torch.tensor([-850.0, 40]), torch.tensor(4000.0), torch.tensor(1000.0))
    assert hu.tolist() == [150 * 4000 / 5000 - 1000, 40]


@pytest.mark.parametrize("search", ["tpe", "random", "gp"])
def test_weights_favour_the_network_that_is_right_and_sum_to_one(search):
    truth = np.arange(60) % 3
    answers = {"right": 0.1 + 0.7 * torch.eye(3)[truth].double(), "wrong": torch.eye(3)[(truth + 1) % 3].double()}
    weights = search_ensemble_weights(answers, truth, search, 12, 0)
    assert (sum(weights.values()), weights["right"] > 0.6) == (pytest.approx(1), True)
    assert majority_vote(answers | {"again": answers["right"]}).tolist() == truth.tolist()


@pytest.mark.parametrize("name", ["googlenet", "vgg16", "vgg16-early", "vgg16-late"])
def test_baselines_answer_and_fused_ones_keep_their_trunk_fixed(name):
    network, patches = pattern_networks.BaselineNetwork(name, 8), torch.randn(2, 10, 48, 48)
    network(patches).square().sum().backward()
    assert (next(network.trunk.parameters()).grad is None) == (name in pattern_networks.FUSION_BASELINES)
    assert network.eval()(patches).shape == (2, 8)


def test_early_stopping_leaves_the_best_weights():
    class Counting:
        module, total_steps = torch.nn.Linear(1, 1).requires_grad_(False), 100
        device, optimisers = torch.device("cpu"), ()

        def step(self, run):
            return self.module.bias.add_(1)

    Counting.module.bias.zero_()
    stopper = EarlyStopping(Counting(), lambda: abs(Counting.module.bias.item() - 6), every=2, patience=3)
    while stopper.steps_done < stopper.total_steps:
        stopper.step()
    assert (stopper.steps_done, Counting.module.bias.item()) == (12, 6)


def test_texture_learns_unseen_phantoms_in_every_design(texture):
    results = texture[0].metrics["results"]
    assert {name.partition(":")[0] for name in results} == {"integrated", "intra-scanner", "inter-scanner"}
    assert min(found["accuracy"]["value"] for found in results["integrated"].values()) > 0.85
    assert texture[0].metrics["agreement"]["stacking"]["region"]["value"] > 0.6
    assert_ready_for_a_paper(texture[0].path)
    assert (texture[0].tables["points"].groupby("case")["fold"].nunique() == 1).all()
    for scores in texture[0].path.glob("work/fold-*/*-scores-*"):
        held_out = {row["case"] for row in Artifact.open(scores).manifest["settings"]["rows"].values()}
        assert held_out
        assert Artifact.open(scores).lineage.cases.isdisjoint(map(case_digest, held_out))


def test_texture_stays_at_chance_on_shuffled_labels_even_with_feature_selection(tables, tmp_path):
    def shuffle(number, row):
        points = read_rows(tables["texture"].with_name(row["points"]))
        labels = np.random.default_rng(number).permutation(["normal", "reticular"] * len(points))
        path = write_table(
            tmp_path / row["points"],
            [(p["x"], p["y"], p["z"], x) for p, x in zip(points, labels, strict=False)],
            list(points[0]),
        )
        return {"case": row["case"], "path": row["path"], "points": path}

    results = ct.run_study(
        "texture", changed(tables["texture"], "s.csv", shuffle), tmp_path / "out", **TEXTURE | {"select_features": True}
    )
    assert results.metrics["results"]["cross-validated"]["stacking"]["sn"]["value"] == pytest.approx(0.5, abs=0.07)


def test_a_training_scan_is_refused_in_another_format_under_a_new_id(texture, opened, tmp_path):
    write_dicom_series(tmp_path / "again", replace(opened[0], hu=opened[0].hu[5:]))
    (tmp_path / "p.csv").write_text("x,y,z,label\n-64,4,-220,normal")
    table = write_table(tmp_path / "t.csv", [("new", "again", "p.csv")], ("case", "path", "points"))
    with pytest.raises(LeakError, match="new"):
        ct.evaluate(texture[0].path / "model", table, tmp_path / "out", different_patients=True)


def test_a_moved_study_trains_nothing_again(texture, tmp_path, run):
    moved = shutil.copytree(texture[0].path, tmp_path / "moved")
    before = sorted(path.name for path in moved.rglob("*"))
    assert ct.run_study("texture", texture[1], moved, **TEXTURE).metrics == texture[0].metrics
    assert sorted(path.name for path in moved.rglob("*")) == before
    assert "not of `ct ila`" in run("ct", "ila", "predict", moved / "model", "x.nii", "-o", tmp_path / "out")[1]


def test_a_sorted_table_and_a_renamed_scan_fit_nothing_again(texture, tmp_path):
    moved, rows = shutil.copytree(texture[0].path, tmp_path / "moved"), read_rows(texture[1])[::-1]
    renamed = shutil.copyfile(texture[1].with_name(rows[0]["path"]), tmp_path / "renamed.nii.gz")
    rows[0]["path"] = renamed
    table = write_table(texture[1].with_name("sorted.csv"), [row.values() for row in rows], list(rows[0]))
    fitted = sorted(moved.glob("work/*/*/estimators.safetensors"))
    assert ct.run_study("texture", table, moved, **TEXTURE).metrics["earlier_looks"] == 0
    assert sorted(moved.glob("work/*/*/estimators.safetensors")) == fitted


def test_a_failure_that_passes_is_not_kept(texture, tmp_path, monkeypatch):
    def exhausted(row):
        raise ScanError("could not be read, for lack of memory.")

    moved = shutil.copytree(texture[0].path, tmp_path / "moved")
    shutil.rmtree(min(moved.glob("work/scans/*")))
    with monkeypatch.context() as patch:
        patch.setattr(method, "read_scan_and_lungs", exhausted)
        with pytest.raises(InputError, match="lack of memory"):
            ct.run_study("texture", texture[1], moved, **TEXTURE)
    assert ct.run_study("texture", texture[1], moved, **TEXTURE).metrics == texture[0].metrics


def test_a_users_files_are_never_taken_for_results_and_other_results_are_kept(texture, opened, tmp_path):
    model, slab = texture[0].path / "model", replace(opened[0], hu=opened[0].hu[9:11])
    for name in ("p1/ct.nii", "p10/ct.nii"):
        slab.write(slab.hu, tmp_path / name)
    with pytest.raises(InputError, match="nothing to score"):
        ct.predict(model, tmp_path / "gone.nii", tmp_path)
    (tmp_path / "cases.csv").write_text("mine")
    with pytest.raises(InputError, match="would be overwritten"):
        ct.predict(model, tmp_path / "p1/ct.nii", tmp_path)
    ct.predict(model, tmp_path / "p1/ct.nii", tmp_path / "out")
    assert list(ct.predict(model, sorted(tmp_path.glob("p*/ct.nii")), tmp_path / "out").cases["case"]) == [
        "p1-ct",
        "p10-ct",
    ]
    assert [len(read_rows(path)) for path in sorted(tmp_path.glob("out/**/cases.csv"))] == [2, 1]


def test_a_tables_problems_are_all_named_before_any_work(tmp_path, run):
    (tmp_path / "p.csv").write_text("x,y,z,label\n1,2,3,fibrosis")
    (tmp_path / "a.nii").touch()
    table = write_table(
        tmp_path / "t.csv", [("a", "a.nii", "p.csv"), ("b", "gone.nii", "p.csv")], ("case", "path", "points")
    )
    status, printed = run("ct", "texture", "study", table, "-o", tmp_path / "out")
    assert status == 2, printed
    assert all(cause in printed for cause in ("gone.nii", "'fibrosis' is none of", "too few cases"))
    assert not (tmp_path / "out").exists()


def test_patterns_learns_unseen_phantoms_within_and_across_kernels(patterns):
    results = patterns.metrics["results"]
    assert results["integrated"]["ensemble-tpe"]["sn"]["value"] > 0.5
    assert patterns.metrics["primary"] == "combined"
    assert results["integrated"]["combined"]["sn"]["value"] >= results["integrated"]["histogram"]["sn"]["value"]
    assert "inter-kernel: A to B" in results
    assert_ready_for_a_paper(patterns.path, "roc")
    assert patterns.metrics["ila_score"]["auc_pooled"]["low"] > 0


@pytest.mark.parametrize("method", ["texture", "patterns"])
def test_predictions_on_gapped_dicom_overlay_it_carry_the_mark_and_no_identifier(
    method, texture, patterns, opened, tmp_path
):
    gapped = replace(opened[0], hu=opened[0].hu[::5], spacing=opened[0].spacing * (5, 1, 1))
    model = (texture[0] if method == "texture" else patterns).path / "model"
    results = ct.predict(
        model, [write_dicom_series(tmp_path / SERIES_UID, gapped, signs=(-1, -1)), tmp_path / "gone"], tmp_path / "out"
    )
    (case,), (path,) = read_rows(tmp_path / "out/cases.csv"), tmp_path.glob("out/scans/*/patterns.nii.gz")
    labels = sitk.ReadImage(path)
    assert (len(results.failures), case["seen_in_training"], labels.GetDirection()[0]) == (1, "content", -1)
    assert f"{float(case['normal_share']):.1%} normal" in (tmp_path / "out/report.html").read_text()
    assert (case["truncated"], "lungs are truncated" in (tmp_path / "out/report.html").read_text()) == ("yes", True)
    assert np.count_nonzero(sitk.GetArrayFromImage(labels) == 1) * gapped.voxel_ml == pytest.approx(
        float(case["normal_ml"]), abs=0.1
    )
    report = (tmp_path / "out/report.html").read_text()
    assert all("drawn phantoms" in text for text in (case["note"], labels.GetMetaData("descrip"), report))
    for file in (tmp_path / "out").rglob("*"):
        written = str(file).encode() + (file.read_bytes() if file.is_file() else b"")
        assert SERIES_UID.encode() not in written
        assert PATIENT_NAME.encode() not in written


def test_3d_networks_refuse_gapped_scans(opened):
    with pytest.raises(InputError, match="10 mm apart"):
        PatternsMethod({}).extract(replace(opened[0], spacing=np.array([10, 0.8, 0.8])), opened[1], None)
