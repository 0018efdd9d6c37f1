"""The report of `predict`, read as its reader would: from the page's own words and pictures."""

import base64
import html
import io
import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from sample_data import TINY_SETTINGS, psnr, read_rows, stain_texture, write_small_slide, write_table
from scipy.special import logit

import wsi_ipf
from wsi_ipf.pathology.classifiers import references
from wsi_ipf.pathology.prediction import report
from wsi_ipf.workflow.artifacts import Artifact

pytestmark = pytest.mark.slow

SIDE = 128
SPOT = 32
# The new case's patches, by the row and column of their spot among 4 x 4.
SPOTS = {"a": (0, 2), "b": (2, 1), "c": (3, 3), "plain": None}
SETTINGS = TINY_SETTINGS | {"input_px": SIDE, "folds": 2, "discriminant": True, "views": 2, "tiling": {"size": SIDE}}


def write_patch(path, seed, spot):
    pixels = stain_texture(SIDE, SIDE, seed)
    if spot:
        top, left = SPOT * np.array(spot)
        pixels[top : top + SPOT, left : left + SPOT] = stain_texture(SPOT, SPOT, [*seed, 1], (70, 30, 130))
    Image.fromarray(pixels).save(path)
    return path


def spotted_study(root, out, **settings):
    """Nothing but a spot, anywhere in the patch, tells IPF from NSIP."""
    wsi_ipf.run_study(root / "cohort.csv", out, **SETTINGS | {"arms": ["frozen"]} | settings)
    return out / "model"


@pytest.fixture(scope="module")
def spots(tmp_path_factory):
    root = tmp_path_factory.mktemp("spots")
    rows = []
    for case, index in np.ndindex(4, 5):
        spot = divmod((5 * case + 3 * index) % 16, 4) if case % 2 else None
        path = write_patch(root / f"t{case}-{index}.png", [case, index], spot)
        rows.append((f"TRAINED-{case}", "IPF" if spot else "NSIP", path, 50 + 9 * (case % 2) + case))
    write_table(root / "cohort.csv", rows, ("case", "label", "path", "age"))
    new = [("<new>", "", write_patch(root / f"{name}.png", [9, n], SPOTS[name]), 66) for n, name in enumerate(SPOTS)]
    table = write_table(root / "new.csv", new, ("case", "label", "path", "age"))
    return SimpleNamespace(root=root, new=table, model=spotted_study(root, root / "study"))


def predicted(model, inputs, out, **options):
    wsi_ipf.predict(model, inputs, out, **options)
    return (out / "report.html").read_text()


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", "", page)).split())


def pictures(page, kind):
    encoded = re.findall(rf'<img class="{kind}" src="data:image/jpeg;base64,([^"]+)"', page)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(data))).resize((SIDE, SIDE))) for data in encoded]


def file_shown(picture, folder):
    return max(folder.glob("*.png"), key=lambda path: psnr(picture, np.asarray(Image.open(path)))).stem


def orangeness(picture):
    return (picture[..., 0].astype(float) - picture[..., 2]).reshape(4, SPOT, 4, SPOT).mean((1, 3))


def test_it_shows_the_spots_that_decided_and_the_patch_against(spots, tmp_path, run):
    status, printed = run("predict", spots.model, spots.new, "-o", tmp_path, "--training-store", spots.model.parent)
    page = (tmp_path / "report.html").read_text()
    assert status == 0
    assert f"The report is {tmp_path / 'report.html'}" in printed
    assert "<new>" not in page
    for sentence in (
        "The model calls case <new> IPF",
        "learned from 2 IPF and 2 NSIP cases",
        "Of its 4 patches, 3 spoke for this call and 1 against it.",
        "4. Against: for NSIP",
        "This page shows other patients' tissue",
    ):
        assert sentence in words(page)
    scores = {row["slide"]: float(row["probability"]) for row in read_rows(tmp_path / "patches.csv")}
    shown = [file_shown(picture, spots.root) for picture in pictures(page, "patch")]
    assert shown == sorted(scores, key=scores.get, reverse=True)
    *of_spots, of_plain = map(orangeness, pictures(page, "evidence"))
    assert [divmod(int(cells.argmax()), 4) for cells in of_spots] == [SPOTS[name] for name in shown[:3]]
    assert of_plain.mean() < -20


def test_the_positive_class_is_orange_in_a_negative_case_too(spots, tmp_path):
    plain = [write_patch(tmp_path / f"p{n}.png", [8, n], None) for n in range(2)]
    table = write_table(tmp_path / "t.csv", [("x", "IPF", path) for path in (*plain, spots.root / "b.png")])
    page = predicted(spots.model, table, tmp_path / "out")
    assert "Your label is IPF, not the call." in words(page)
    assert divmod(int(orangeness(pictures(page, "evidence")[2]).argmax()), 4) == SPOTS["b"]


@pytest.mark.parametrize("features_kept", [True, False])
def test_the_neighbours_are_the_nearest_that_trained_it(spots, tmp_path, features_kept):
    study = shutil.copytree(spots.model.parent, tmp_path / "moved")
    if not features_kept:
        shutil.rmtree(study / "work")
    page = predicted(study / "model", spots.new, tmp_path / "out", training_store=study)
    model = wsi_ipf.load_model(spots.model)
    files = sorted(spots.root.glob("t*.png"))

    def features(paths):
        images = torch.from_numpy(np.stack([Image.open(path) for path in paths])).permute(0, 3, 1, 2)
        return model.features(images).detach().numpy()

    known = features(files)
    new = features(spots.root / f"{file_shown(p, spots.root)}.png" for p in pictures(page, "patch"))
    std = known.std(0, ddof=1)
    distances = np.linalg.norm((new[:, None] - known) / (std + 0.1 * std.mean()), axis=2)
    neighbours = [file_shown(picture, spots.root) for picture in pictures(page, "alike")]
    shown_distances = distances[range(4), [files.index(spots.root / f"{name}.png") for name in neighbours[:4]]]
    assert shown_distances == pytest.approx(distances.min(1), rel=0.1)  # scoring may be in 16 bits
    captions = re.findall(r"<strong>(\w+)</strong>, case TRAINED-(\d)", page)
    assert captions == [("IPF" if int(name[1]) % 2 else "NSIP", name[1]) for name in neighbours]
    assert all(first[1] != second[1] for first, second in zip(neighbours[:4], neighbours[4:], strict=True))


def test_a_sample_is_called_one_and_a_patch_of_it_finds_itself(spots, tmp_path, monkeypatch):
    monkeypatch.setattr(references, "REFERENCE_PATCHES", 8)
    store = spots.model.parent / "store"
    model = wsi_ipf.train(store, tmp_path / "model", **TINY_SETTINGS).path
    view = wsi_ipf.Store.open(store).view()
    patch_path = view.sample_balanced(8).entries[5].path
    page = predicted(model, patch_path, tmp_path / "out", training_store=store)
    assert "among 8 of the 20 patches that trained it" in words(page)
    np.testing.assert_array_equal(pictures(page, "alike")[0], pictures(page, "patch")[0])


@pytest.mark.parametrize("command", [wsi_ipf.predict, wsi_ipf.evaluate])
def test_no_file_of_the_results_holds_anything_of_a_training_case(command, spots, tmp_path):
    table = write_table(tmp_path / "t.csv", [("new", "IPF", spots.root / "a.png")])
    command(spots.model, table, tmp_path / "out")
    content = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    lineage = Artifact.open(spots.model).lineage
    secrets = ["TRAINED", 'class="alike"', *lineage.cases, *lineage.sources, *lineage.patches, *lineage.fingerprints]
    assert [secret for secret in secrets if secret.encode() in content] == []


def test_no_other_patient_is_shown_unasked_by_an_export_or_from_another_store(spots, tmp_path):
    study = shutil.copytree(spots.model.parent, tmp_path / "study")
    copy = wsi_ipf.export(study / "model", tmp_path / "copy").rename(study / "copy")
    pages = {
        "This is an exported model": predicted(copy, spots.new, tmp_path / "a"),
        "again with --training-store": predicted(study / "model", spots.new, tmp_path / "b"),
        "Similar training patches are not": predicted(
            study / "model", spots.new, tmp_path / "d", training_store="none"
        ),
    }
    with pytest.raises(wsi_ipf.InputError, match="exported model"):
        predicted(copy, spots.new, tmp_path / "c", training_store=study / "store")
    shutil.rmtree(study / "store")  # the same cases, labels and counts, with one patch changed
    rows = [list(row.values())[:3] for row in read_rows(spots.root / "cohort.csv")]
    rows[7][2] = spots.root / "a.png"
    wsi_ipf.tile(write_table(tmp_path / "other.csv", rows), study / "store", size=SIDE)
    for reason, page in pages.items():
        assert reason in words(page)
        assert "TRAINED" not in page
        assert "other patients" not in page
        assert len(pictures(page, "evidence")) == 4
        assert pictures(page, "alike") == []
    with pytest.raises(wsi_ipf.InputError, match="does not hold the 20 patches"):
        predicted(spots.model, spots.new, tmp_path / "c", training_store=study / "store")
    assert not (tmp_path / "c").exists()


def test_labels_that_may_have_changed_since_training_are_not_vouched_for(spots, tmp_path):
    rows = [(entry.case, "COP", entry.path) for entry in wsi_ipf.Store.open(spots.model.parent / "store").entries]
    backwards = wsi_ipf.tile(write_table(tmp_path / "b.csv", rows[::-1]), tmp_path / "backwards", size=SIDE).store.path
    with pytest.raises(wsi_ipf.InputError, match="in another order"):
        predicted(spots.model, spots.new, tmp_path / "out", training_store=backwards)
    store = wsi_ipf.tile(write_table(tmp_path / "t.csv", rows), tmp_path / "store", size=SIDE).store.path
    page = words(predicted(spots.model, spots.new, tmp_path / "out", training_store=store))
    assert "COP, case TRAINED" in page
    assert "could not be checked against the labels" in page


def test_a_damaged_training_store_costs_no_score(spots, tmp_path):
    study = shutil.copytree(spots.model.parent, tmp_path / "study")
    for chunk in study.glob("store/parts/*/pixels.zarr/c/*"):
        shutil.rmtree(chunk)
    page = predicted(study / "model", spots.new, tmp_path / "out", training_store=study)
    assert len(pictures(page, "evidence")) == 4
    assert pictures(page, "alike") == []
    assert "the training store is damaged" in page


def test_attention_weighs_the_patches_as_it_did_for_the_score(spots, tmp_path):
    model = spotted_study(spots.root, tmp_path / "study", arms=["mil"], mil={"min_steps": 20})
    results = wsi_ipf.predict(model, spots.new, tmp_path / "out")
    shown = re.findall(r"weight ([\d.]+)%<br>Image (\w+)", (tmp_path / "out/report.html").read_text())
    weights = {name: float(share) / 100 for share, name in shown}
    probability_of = results.patches.set_index("slide")["probability"]
    assert sum(weights.values()) == pytest.approx(1, abs=0.01)
    expected = logit(results.cases["probability"][0])
    assert sum(weight * logit(probability_of[name]) for name, weight in weights.items()) == pytest.approx(
        expected, abs=0.03
    )


def test_the_clinical_terms_multiply_to_the_cases_odds(spots, tmp_path):
    model = spotted_study(spots.root, tmp_path / "study", covariates=["age"], primary="clinical+slide")
    (probability,) = wsi_ipf.predict(model, spots.new, tmp_path / "out").cases["probability"]
    page = (tmp_path / "out/report.html").read_text()
    terms = re.findall(r'<tr><td>([^<]+)</td><td>([^<]*)</td><td class="text">([\d.]+) for (\w+)</td>', page)
    assert [(name, value, side) for name, value, _, side in terms[:2]] == [
        ("The tissue", "", "IPF"),
        ("age", "66", "IPF"),
    ]
    total = sum(np.log(float(factor)) * (1 if side == "IPF" else -1) for *_, factor, side in terms)
    assert total == pytest.approx(logit(probability), abs=0.02)


@pytest.mark.parametrize(("arm", "reason", "patches"), [("colour", "overall colour", 4), ("count", "only counts", 0)])
def test_a_control_says_what_it_cannot_show(spots, tmp_path, arm, reason, patches):
    page = predicted(
        spotted_study(spots.root, tmp_path / "study", arms=[arm], primary=arm), spots.new, tmp_path / "out"
    )
    assert reason in page
    assert len(pictures(page, "patch")) == patches
    assert pictures(page, "evidence") == []


def test_it_opens_with_every_caveat_and_spends_its_pictures_on_them(lab, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "PATCH_BYTES", 1)
    (tmp_path / "bad.svs").write_text("bad")
    brown = write_small_slide(tmp_path / "brown.svs", colour=(150, 100, 40))
    rows = [("sound", "", lab.root / "new/new0.svs"), ("odd", "", brown), ("lost", "", tmp_path / "bad.svs")]
    page = predicted(lab.model, write_table(tmp_path / "t.csv", rows), tmp_path / "out")
    opening = words(page.split("<h2")[0])
    _, sound, odd = page.split("<section>")
    for caveat in (
        "1 other case could not be scored",
        "Unlike the training cases: odd.",
        "bad.svs",
        "No test of its accuracy",
    ):
        assert caveat in opening
    assert pictures(odd, "patch")
    assert pictures(sound, "patch") == []
    assert "<li>For IPF. new0 at x" in sound
    assert "1 of the 2 cases have pictures" in words(page)


def test_a_rerun_changes_nothing_and_a_folder_of_the_first_release_gains_a_report(released, tmp_path):
    arguments = released / "study/model", released / "store", tmp_path / "out"
    first = predicted(*arguments, training_store=released / "study")
    assert "Seen in training" in first
    first_case = first.split("<section>")[1]
    patch_pictures = pictures(first_case, "patch")
    neighbours = pictures(first_case, "alike")
    np.testing.assert_array_equal(neighbours[: len(patch_pictures)], patch_pictures)
    (tmp_path / "out/report.html").unlink()
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    (tmp_path / "out/manifest.json").write_text(json.dumps(manifest | {"details": {"overlays": []}}))
    for _ in range(2):
        assert predicted(*arguments, training_store=released / "study") == first
    assert not list(tmp_path.glob("out/earlier-*"))
