"""Exported models, generators and synthetic sets work as the originals do, and give no patient away."""

import re
import shutil
import socket
from types import SimpleNamespace

import numpy as np
import pytest
from sample_data import TINY_SETTINGS, read_rows, write_patch_cohort, write_table

import wsi_ipf
from wsi_ipf.core.digests import case_digest
from wsi_ipf.pathology.classifiers.model import SavedModel
from wsi_ipf.pathology.classifiers.predictor import Predictor
from wsi_ipf.pathology.sharing.layouts import LAYOUTS
from wsi_ipf.workflow.artifacts import Artifact

pytestmark = pytest.mark.slow

PREFIX = "H24-0471"
GUESSES = {case_digest(case).encode(): case for case in (f"H24-{number:05d}" for number in range(20_000))}
DIGEST = re.compile(rb"[0-9a-f]{32}")


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    """Its cases are the accession numbers H24-04710 to H24-04715."""
    root = tmp_path_factory.mktemp("clinic")
    table = write_patch_cohort(root / "patches", prefix=PREFIX)
    wsi_ipf.tile(table, root / "store", size=32)
    wsi_ipf.tile(write_patch_cohort(root / "new", 4, prefix="new", seed=1), root / "new-store", size=32)
    wsi_ipf.train_generator(root / "store", root / "generator", **TINY_SETTINGS)
    wsi_ipf.sample(root / "generator", root / "synthetic", 8)
    wsi_ipf.train(root / "store", root / "model", pretrain_on=root / "synthetic", **TINY_SETTINGS)
    return SimpleNamespace(root=root, table=table, new=root / "new-store")


def every_byte(folder):
    return b"\n".join(
        str(path.relative_to(folder)).encode() + path.read_bytes() for path in folder.rglob("*") if path.is_file()
    )


def guessed(folder):
    return {GUESSES[digest] for digest in DIGEST.findall(every_byte(folder)) if digest in GUESSES}


def assert_gives_nothing_away(export, original, root):
    content = every_byte(export)
    assert guessed(export) == set()
    assert [text for text in (PREFIX, root.name, "tfevents") if text.encode() in content] == []
    assert socket.gethostname() not in (export / "run.log").read_text().split()
    # Keys and the names of lineages are digests of ids among other things, so none of the original's may remain.
    lineage = Artifact.open(original).lineage
    of_originals = set(DIGEST.findall((original / "manifest.json").read_bytes()))
    assert {digest.decode() for digest in of_originals if digest in content} <= lineage.sources | lineage.patches
    assert not list(export.glob("familiar*"))


def probabilities(results):
    return list(results.patches["probability"]), list(results.cases["probability"])


def test_the_attack_works_on_what_is_not_exported(clinic):
    assert [len(guessed(clinic.root / name)) for name in ("model", "generator", "synthetic")] == [6, 6, 6]


@pytest.mark.parametrize("format", LAYOUTS)
def test_a_synthetic_set_names_no_case(format, clinic, small_audit_encoder, tmp_path):
    synthetic = shutil.copytree(clinic.root / "synthetic", tmp_path / "synthetic")
    if format == "png":
        wsi_ipf.audit_synthetic(synthetic, clinic.root / "store", tmp_path / "audit", compare=clinic.root / "synthetic")
    wsi_ipf.export(synthetic, tmp_path / "export", format=format)
    assert_gives_nothing_away(tmp_path / "export", synthetic, clinic.root)


def test_synthetic_patches_that_were_tiled_under_an_id_lose_it(clinic, tmp_path):
    table = wsi_ipf.export(clinic.root / "synthetic", tmp_path / "first")
    rows = [(f"{PREFIX}{row['label']}", row["label"], table.parent / row["path"]) for row in read_rows(table)]
    store = wsi_ipf.tile(write_table(tmp_path / "named.csv", rows), tmp_path / "named", size=8).store
    assert PREFIX.encode() not in every_byte(wsi_ipf.export(store.path, tmp_path / "second").parent)


def assert_model_is_shared(model, clinic, tmp_path):
    copy = wsi_ipf.export(model, tmp_path / "copy")
    assert_gives_nothing_away(copy, model, clinic.root)
    for command in (wsi_ipf.predict, wsi_ipf.evaluate):
        actual, expected = (
            command(path, clinic.new, tmp_path / f"{command.__name__}-{path.name}") for path in (copy, model)
        )
        assert probabilities(actual) == probabilities(expected)
        assert set(actual.cases["far_from_training"]) == {"unknown"}
    renamed = [(f"x{row['case']}", row["label"], clinic.table.parent / row["path"]) for row in read_rows(clinic.table)]
    with pytest.raises(wsi_ipf.LeakError):
        wsi_ipf.evaluate(copy, write_table(tmp_path / "renamed.csv", renamed), tmp_path / "refused")
    return copy


def test_a_fine_tuned_model_scores_alike_and_still_refuses_its_images(clinic, tmp_path):
    copy = assert_model_is_shared(clinic.root / "model", clinic, tmp_path)
    scores = Predictor(SavedModel.open(copy), "cpu").score(
        wsi_ipf.Store.open(clinic.new).view(), lambda done, total: None
    )
    assert scores.distances == {}


@pytest.mark.parametrize("arm", ["frozen", "mil", "count"])
def test_a_studys_model_keeps_its_evidence(arm, clinic, tmp_path):
    results = wsi_ipf.run_study(
        clinic.table, tmp_path / "study", **TINY_SETTINGS, arms=[arm], folds=2, mil={"epochs": 1}
    )
    with pytest.raises(wsi_ipf.InputError, match="Its model is"):
        wsi_ipf.export(tmp_path / "study", tmp_path / "copy")
    model = shutil.move(tmp_path / "study/model", tmp_path / "moved")
    copy = assert_model_is_shared(model, clinic, tmp_path)
    assert results.metrics["finding"][0][:40] in (copy / "model_card.html").read_text()


def test_a_generator_draws_the_same_patches(clinic, run, tmp_path):
    status, output = run("export", clinic.root / "generator", "-o", tmp_path / "copy")
    assert status == 0, output
    assert_gives_nothing_away(tmp_path / "copy", clinic.root / "generator", clinic.root)
    drawn = wsi_ipf.sample(tmp_path / "copy", tmp_path / "drawn", 8)
    expected = wsi_ipf.Store.open(clinic.root / "synthetic")
    np.testing.assert_array_equal(drawn.view().load(), expected.view().load())
    assert drawn.view().lineage.match(wsi_ipf.Store.open(clinic.root / "store").view().lineage) == "content"


def test_a_generator_that_lost_a_file_is_not_exported(clinic, tmp_path):
    broken = shutil.copytree(clinic.root / "generator", tmp_path / "broken")
    (broken / "generator-0.safetensors").unlink()
    with pytest.raises(wsi_ipf.InputError, match="missing or damaged"):
        wsi_ipf.export(broken, tmp_path / "copy")


def test_what_format_1_wrote_can_be_exported(released, tmp_path):
    for name in ("model", "study/model", "generator", "synthetic"):
        copy = tmp_path / name.replace("/", "-")
        wsi_ipf.export(released / name, copy)
        assert_gives_nothing_away(copy, released / name, released)
    for name in ("model", "study-model"):
        actual = wsi_ipf.predict(tmp_path / name, released / "store", tmp_path / f"{name}-scores").patches[
            "probability"
        ]
        np.testing.assert_allclose(
            actual, [float(r["probability"]) for r in read_rows(released / f"{name}.csv")], atol=1e-4
        )
    assert "In cross-validation" in (tmp_path / "study-model/model_card.html").read_text()
    drawn = wsi_ipf.sample(tmp_path / "generator", tmp_path / "drawn", 4).view().load()
    np.testing.assert_allclose(drawn, wsi_ipf.Store.open(released / "synthetic").view().load(), atol=1)
    with pytest.raises(wsi_ipf.InputError, match="support vectors"):
        wsi_ipf.export(released / "ct-model", tmp_path / "ct")
