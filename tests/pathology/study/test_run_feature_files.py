"""`study --features`, and its model, on files as other programs write them."""

import json
import shutil

import h5py
import numpy as np
import pytest
import torch
from sample_data import TINY_SETTINGS, read_rows, write_patch_cohort, write_slide_cohort, write_small_slide, write_table

import wsi_ipf
from wsi_ipf.pathology.store import feature_parts
from wsi_ipf.workflow.near_duplicates.sketches import EXTREMES_PREFIX, match_sketches, sketch_features

CORNERS = np.array([(x, y) for y in (64, 128, 192) for x in (64, 128, 192, 256)])  # the tissue of `small_slide`
QUICK = {"preset": "quick", "folds": 2, "arms": ["frozen"]}


def random_bag(case, shift=0.0, width=16):
    return np.random.default_rng(case).normal(shift, 1, (len(CORNERS), width)).astype(np.float32)


def write_features(path, features, layout="trident", corners=CORNERS, encoder="uni_v1"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        if layout == "stamp":
            file["feats"] = features.astype(np.float16)
            file["coords"] = corners * 7.7
            file.attrs.update(unit="um", tile_size_um=492.8, tile_size_px=224, extractor=encoder)
            return
        file["features"] = features
        file["coords"] = corners
        if layout == "trident":
            file["features"].attrs["encoder"] = encoder
            file["coords"].attrs.update(patch_size=256, patch_size_level0=64, target_magnification=20)


def write_feature_cohort(folder, cases=6, layout="trident", effect=2.0):
    for case in range(cases):
        write_features(folder / f"features/s{case}.h5", random_bag(case, effect * (case % 2 == 0)), layout)
    return write_table(folder / "cohort.csv", [(f"s{n}", ("IPF", "NSIP")[n % 2], f"s{n}.svs") for n in range(cases)])


def run_feature_study(folder, **settings):
    return wsi_ipf.run_study(folder / "cohort.csv", folder / "study", features=folder / "features", **QUICK | settings)


def overlay_boxes(path):
    features = json.loads(path.read_text())["features"]
    rings = [tile["geometry"]["coordinates"][0] for tile in features if tile["properties"]["objectType"] == "tile"]
    return {(*ring[0], *ring[2]) for ring in rings}


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "with_slides"), [("trident", False), ("clam", False), ("stamp", True)])
def test_each_layout_gives_statistics_and_overlays_in_place(layout, with_slides, tmp_path):
    if with_slides:
        write_slide_cohort(tmp_path, 4)
    write_feature_cohort(tmp_path, 4, layout)
    assert run_feature_study(tmp_path).metrics["results"][0]["case"]["auc"] == 1
    assert overlay_boxes(tmp_path / "study/overlays/s1.geojson") == {(x, y, x + 64, y + 64) for x, y in CORNERS}


@pytest.mark.slow
def test_pages_name_no_folder_of_failed_files_and_the_viewer_asks_for_no_slide_that_it_cannot_know(tmp_path):
    write_feature_cohort(tmp_path)
    (tmp_path / "features/s4.h5").unlink()
    (tmp_path / "features/s5.h5").write_text("cut")
    results = run_feature_study(tmp_path, skip_failed=True)
    reasons = " ".join(results.tables["cases"]["left_out"])
    assert "features has no s4.h5" in reasons
    assert " s5.h5: cannot be read" in reasons
    assert str(tmp_path) not in reasons + json.dumps(results.metrics)
    with wsi_ipf.Viewer(results.path) as viewer:
        assert b"scored without the slide" in viewer.answer("localhost", f"/{viewer.secret}/slides/0")[2]


@pytest.mark.slow
def test_microns_are_not_placed_without_a_pixel_size(tmp_path):
    write_feature_cohort(tmp_path, 4, "stamp")
    assert run_feature_study(tmp_path).patches["x"].isna().all()
    assert not (tmp_path / "study/overlays").exists()


@pytest.mark.slow
def test_random_labels_stay_at_chance(tmp_path):
    write_feature_cohort(tmp_path, 80, "stamp", effect=0)
    for case in range(80):  # each case is easy to recognise, and says nothing of its label
        write_features(
            tmp_path / f"features/s{case}.h5", random_bag(case, 3 * random_bag(100 + case, width=64)[0], 64), "stamp"
        )
    results = run_feature_study(tmp_path, arms=["frozen", "mil"], mil={"epochs": 5, "min_steps": 50}).metrics["results"]
    assert [abs(run["case"]["auc"] - 0.5) < 0.2 for run in results] == [True, True], results


@pytest.mark.parametrize("copy", ["file", "shuffled", "half precision", "part", "extracted again", "one patch fewer"])
def test_a_slide_under_two_cases_is_refused(copy, tmp_path):
    write_feature_cohort(tmp_path)
    features = random_bag(0, 2)
    order = np.random.default_rng(0).permutation(12)
    copies = {
        "file": (features, CORNERS),
        "shuffled": (features[order], CORNERS[order]),
        "half precision": (features.astype(np.float16), CORNERS),
        "part": (features[3:9], CORNERS[3:9]),
        "extracted again": (features * (1 + 0.01 * random_bag(99)), CORNERS),
        "one patch fewer": ((features * (1 + 0.01 * random_bag(99)))[1:], CORNERS[1:]),
    }
    write_features(tmp_path / "features/s2.h5", copies[copy][0], corners=copies[copy][1])
    with pytest.raises(wsi_ipf.InputError, match="s0 and s2"):
        run_feature_study(tmp_path)


@pytest.mark.slow
def test_blank_patches_in_two_slides_are_no_leak(tmp_path):
    write_feature_cohort(tmp_path, 4, "stamp")
    for case, blanks in enumerate((1, 1, 3, 3)):
        write_features(
            tmp_path / f"features/s{case}.h5", np.vstack([np.ones((blanks, 16)), random_bag(case)[blanks:]]), "stamp"
        )
    assert len(run_feature_study(tmp_path).cases) == 4


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "has no s1.h5"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "s1.h5: cannot be read"),
        (lambda path: write_features(path, random_bag(1, width=8)), "8 features a patch, not 16"),
        (lambda path: write_features(path, random_bag(1), encoder="virchow2"), "the encoder virchow2"),
        (lambda path: write_features(path, random_bag(1) * np.nan), "s1.h5: holds values that are not numbers"),
        (lambda path: write_features(path, random_bag(1)[0]), "a row for each"),
        (lambda path: write_features(path, random_bag(1)[:5]), "5 rows of features"),
        (lambda path: write_features(path, random_bag(1), corners=CORNERS * 9), "has patches outside"),
        (
            lambda path: write_features(path, random_bag(1), "clam", CORNERS // 4),
            "fit its tissue at 4 times their coordinates",
        ),
        (lambda path: write_features(path, random_bag(1), "clam", CORNERS // 8 + (350, 280)), "lie on the glass of"),
    ],
)
def test_a_bad_file_is_named(damage, cause, tmp_path):
    write_feature_cohort(tmp_path)
    write_small_slide(tmp_path / "s1.svs")
    damage(tmp_path / "features/s1.h5")
    with pytest.raises(wsi_ipf.InputError, match=cause):
        run_feature_study(tmp_path)


@pytest.mark.slow
def test_the_command_runs_the_arms_that_need_no_pixels_and_its_model_takes_such_files(run, tmp_path):
    table = write_feature_cohort(tmp_path, 4, "stamp")
    model = tmp_path / "study/model"
    (tmp_path / "short.toml").write_text("folds = 2\nmil = {epochs = 1, min_steps = 2}")
    command = ("study", table, "-o", tmp_path / "study", "--features", tmp_path / "features")
    assert "cannot run: real" in run(*command, "--arms", "real,frozen")[1]
    status, output = run(*command, "--config", tmp_path / "short.toml")
    assert status == 0, output
    assert {row["arm"] for row in read_rows(tmp_path / "study/cases.csv")} == {"frozen", "mil", "count"}

    write_features(tmp_path / "new/ill.h5", random_bag(10, 2), "stamp")
    write_features(tmp_path / "new/well.h5", random_bag(11), "stamp")
    shutil.copy(tmp_path / "features/s0.h5", tmp_path / "new/known.h5")
    cases = wsi_ipf.predict(model, tmp_path / "new", tmp_path / "scored").cases.set_index("case")
    assert cases["call"].to_dict() == {"ill": "IPF", "known": "IPF", "well": "NSIP"}
    assert cases["seen_in_training"].to_dict() == {"ill": "no", "known": "content", "well": "no"}
    report = (tmp_path / "scored/report.html").read_text()
    assert "which hold no pixels" in report
    assert "<img" not in report
    assert "<li>For IPF. Patch " in report

    outside = write_table(tmp_path / "outside.csv", [("a", "IPF", "ill.svs"), ("b", "NSIP", "well.svs")])
    assert len(wsi_ipf.evaluate(model, outside, tmp_path / "evaluated", features=tmp_path / "new").cases) == 2
    write_features(tmp_path / "new/ill.h5", random_bag(0, 2) * (1 + 0.01 * random_bag(99)), "stamp")
    with pytest.raises(wsi_ipf.LeakError, match="Near copies"):
        wsi_ipf.evaluate(model, outside, tmp_path / "evaluated", features=tmp_path / "new")

    write_features(tmp_path / "other.h5", random_bag(12), "stamp", encoder="virchow2")
    for given, cause in (
        (tmp_path / "other.h5", "not the encoder uni_v1"),
        (write_small_slide(tmp_path / "x.svs"), "no encoder"),
    ):
        with pytest.raises(wsi_ipf.InputError, match=cause):
            wsi_ipf.predict(model, given, tmp_path / "refused")


@pytest.mark.slow
def test_own_files_carry_their_slides_to_the_guard(tiny_config, tmp_path):
    table = write_slide_cohort(tmp_path, 4)
    wsi_ipf.extract_features(table, tmp_path / "features", config=tiny_config)
    lineage = wsi_ipf.tile(table, tmp_path / "store").store.view().lineage
    for slide in tmp_path.glob("*.svs"):
        slide.unlink()
    assert "random-start" in run_feature_study(tmp_path).caveat_keys
    known = wsi_ipf.Store.open(tmp_path / "study/store").view().lineage
    assert lineage.sources <= known.sources
    assert lineage.fingerprints <= known.fingerprints
    write_small_slide(tmp_path / "s0.svs", seed=77)
    with pytest.raises(wsi_ipf.InputError, match="made from another slide"):
        run_feature_study(tmp_path)


@pytest.mark.slow
def test_own_files_of_ready_made_patches_serve_their_table(tiny_config, tmp_path):
    table = write_patch_cohort(tmp_path, 4)
    wsi_ipf.extract_features(table, tmp_path / "features", config=tiny_config)
    assert list(run_feature_study(tmp_path).cases["patches"]) == [4] * 4
    with pytest.raises(wsi_ipf.InputError, match="has no pixels"):
        wsi_ipf.train(tmp_path / "study/store", tmp_path / "model", **TINY_SETTINGS)
    with pytest.raises(wsi_ipf.InputError, match="has no pixels"):
        wsi_ipf.export(tmp_path / "study/store", tmp_path / "exported")
    with pytest.raises(wsi_ipf.InputError, match="has no pixels"):
        wsi_ipf.Store.open(tmp_path / "study/store").view().dataset()
    write_table(table, [tuple(row.values()) for row in read_rows(table)[1:]])
    with pytest.raises(wsi_ipf.InputError, match="other patches than those listed"):
        run_feature_study(tmp_path)


@pytest.mark.slow
def test_files_of_ready_made_patches_follow_their_table(tiny_config, tmp_path):
    rows = [(*row.values(), 50 + int(row["case"][1:]) ** 2) for row in read_rows(write_patch_cohort(tmp_path, 5, 2))]
    table = write_table(tmp_path / "cohort.csv", rows, ("case", "label", "path", "age"))
    wsi_ipf.extract_features(table, tmp_path / "features", config=tiny_config)
    wsi_ipf.tile_study(table, tmp_path / "study", features=tmp_path / "features", **QUICK)
    write_table(table, rows[:-2], ("case", "label", "path", "age"))
    wsi_ipf.tile_study(table, tmp_path / "study", features=tmp_path / "features", **QUICK)
    second = wsi_ipf.tile_study(tmp_path / "study", tmp_path / "second", covariates=["age"], **QUICK)
    assert list(second.store.view().by_case()) == ["p0", "p1", "p2", "p3"]


def test_files_that_state_no_scale_are_checked_by_their_slides_pixel_sizes(tmp_path):
    table = write_feature_cohort(tmp_path, 4, "clam")
    rows = [(*row.values(), mpp) for row, mpp in zip(read_rows(table), (0.5, 0.46, 0.5, 0.25), strict=True)]
    write_table(table, rows, ("case", "label", "path", "mpp"))
    with pytest.raises(wsi_ipf.InputError, match="16 µm in s3 and 32 µm"):
        run_feature_study(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["clam", "stamp"])
def test_a_model_refuses_files_whose_slides_show_another_magnification(layout, tmp_path):
    write_feature_cohort(tmp_path, 4, layout)
    study = run_feature_study(tmp_path, mpp=7.7)
    wsi_ipf.export(study.path / "model", tmp_path / "sent")
    write_features(tmp_path / "new.h5", random_bag(9), "clam")
    stated = {"patch_um": 492.8} if layout == "stamp" else {}
    for model in (study.path / "model", tmp_path / "sent"):
        with pytest.raises(wsi_ipf.InputError, match="246 µm wide in new, and the model's 49"):
            wsi_ipf.predict(model, tmp_path / "new.h5", tmp_path / "scored", mpp=3.85, **stated)
    other_scanner = wsi_ipf.predict(study.path / "model", tmp_path / "new.h5", tmp_path / "scored", mpp=7, **stated)
    assert len(other_scanner.cases) == 1


@pytest.mark.slow
def test_a_model_of_another_magnification_is_not_pooled(tmp_path):
    write_feature_cohort(tmp_path / "theirs", 20, "clam")
    model = wsi_ipf.export(run_feature_study(tmp_path / "theirs", mpp=0.5).path / "model", tmp_path / "sent")
    write_feature_cohort(tmp_path, 4, "clam")
    for case in range(4):
        write_features(tmp_path / f"features/s{case}.h5", random_bag(100 + case), "clam")
    with pytest.raises(wsi_ipf.InputError, match=r"another scale.*16 µm wide in s\d, and the model's 32 µm"):
        run_feature_study(tmp_path, mpp=0.25, pool=model)
    assert run_feature_study(tmp_path, mpp=0.46, pool=model).metrics["other_labs"]


@pytest.mark.slow
def test_a_tensor_without_its_coordinates_is_reported_among_the_scored_files(tmp_path):
    write_feature_cohort(tmp_path, 4, "clam")
    study = run_feature_study(tmp_path)
    write_features(tmp_path / "new/h5_files/whole.h5", random_bag(8), "clam")
    (tmp_path / "new/pt_files").mkdir()
    for case, name in enumerate(("whole", "alone"), 8):
        torch.save(torch.from_numpy(random_bag(case)), tmp_path / f"new/pt_files/{name}.pt")
    results = wsi_ipf.predict(study.path / "model", tmp_path / "new", tmp_path / "scored")
    assert list(results.cases["case"]) == ["whole"]
    assert "has no alone.h5 beside it" in " ".join(results.failures)


@pytest.mark.slow
def test_regions_choose_among_another_programs_patches(tmp_path):
    table = write_slide_cohort(tmp_path, 4)
    write_feature_cohort(tmp_path, 4)
    ring = [[0, 0], [192, 0], [192, 300], [0, 300], [0, 0]]
    outline = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": {}}
    (tmp_path / "left.geojson").write_text(json.dumps(outline))
    write_table(table, [(*row.values(), "left.geojson") for row in read_rows(table)], ("case", "label", "path", "roi"))
    assert set(run_feature_study(tmp_path).patches["x"]) == {64, 128}


@pytest.mark.parametrize("kept", [0.99, 0.9, 0.5])
def test_a_slide_is_known_after_another_extraction_that_kept_other_patches(kept):
    rng = np.random.default_rng(0)
    blanks = rng.normal(9, 0.01, (20, 5, 64))
    slides = np.concatenate([rng.normal(size=(20, 300, 64)), blanks], axis=1).astype(np.float32)
    known = {sketch: index for index, slide in enumerate(slides) for sketch in sketch_features(slide)}
    for index, slide in enumerate(slides):
        again = rng.permutation(slide + rng.normal(0, 0.02, slide.shape))[: int(kept * len(slide))]
        matches = match_sketches(sketch_features(again.astype(np.float32)), known)
        assert {known[sketch] for _, sketch in matches} == {index}


def test_two_versions_of_stamp_name_one_encoder(tmp_path):
    table = write_feature_cohort(tmp_path, 4, "stamp")
    for case, encoder in enumerate(["ctranspath-0a1b2c3d", "ctranspath-99ffe012", "ctranspath", "ctranspath"]):
        write_features(tmp_path / f"features/s{case}.h5", random_bag(case), "stamp", encoder=encoder)
    assert len(wsi_ipf.tile_study(table, tmp_path / "out", features=tmp_path / "features", **QUICK).store) == 48


def test_a_file_that_kept_the_glass_too_is_not_taken_for_misplaced(tmp_path):
    table = write_feature_cohort(tmp_path, 4)
    write_small_slide(tmp_path / "s0.svs")
    corners = np.array([(x, y) for y in range(0, 320, 64) for x in range(0, 384, 64)])
    write_features(tmp_path / "features/s0.h5", np.random.default_rng(9).normal(size=(30, 16)), corners=corners)
    assert len(wsi_ipf.tile_study(table, tmp_path / "out", features=tmp_path / "features", **QUICK).store) == 66


def test_a_released_store_gains_the_sketch_of_extremes_and_keeps_its_key(tmp_path, monkeypatch):
    def as_released(features):
        return frozenset(sketch for sketch in sketch_features(features) if not sketch.startswith(EXTREMES_PREFIX))

    arguments = write_feature_cohort(tmp_path, 4), tmp_path / "out"
    with monkeypatch.context() as patched:
        patched.setattr(feature_parts, "FEATURE_PART_VERSION", 1)
        patched.setattr(feature_parts, "sketch_features", as_released)
        before = wsi_ipf.tile_study(*arguments, features=tmp_path / "features", **QUICK).store
    after = wsi_ipf.tile_study(*arguments, features=tmp_path / "features", **QUICK).store
    assert after.key == before.key
    assert len(after.view().lineage.sketches) == 2 * 4
