"""A study of a store, or of a finished study whose settings it inherits."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import timm
import torch
from safetensors.torch import save_file
from sample_data import TINY_SETTINGS, read_rows, write_patch_cohort, write_slide_cohort, write_table

import wsi_ipf
from classify.backbones import Encoder
from wsi_ipf.pathology.study.recipe import StudyRecipe
from wsi_ipf.pathology.study.request import StudyRequest

FROZEN = TINY_SETTINGS | {"arms": ["frozen"], "folds": 2}


@pytest.fixture
def encoded(monkeypatch):
    """The number of patches in each batch that a network is given. Blank images only measure the network."""
    counts = []
    backbone_batches = Encoder.backbone_batches

    def counting(encoder, images):
        if images.any():
            counts.append(len(images))
        return backbone_batches(encoder, images)

    monkeypatch.setattr(Encoder, "backbone_batches", counting)
    return counts


@pytest.mark.slow
def test_a_second_question_needs_no_slide_and_encodes_nothing(tmp_path, encoded):
    rows = [
        (*row.values(), "ab"[n // 4]) for n, row in enumerate(read_rows(write_slide_cohort(tmp_path / "slides", 8)))
    ]
    table = write_table(tmp_path / "slides/cohort.csv", rows, ("case", "label", "path", "fold"))
    first = wsi_ipf.run_study(table, tmp_path / "first", tiling={"size": 32, "min_tissue": 0.3}, **FROZEN)
    assert sum(encoded) == 8 * 12
    shutil.rmtree(tmp_path / "slides")
    second = wsi_ipf.run_study(tmp_path / "first", tmp_path / "second", positive="NSIP", **FROZEN)
    assert sum(encoded) == 8 * 12
    assert list(second.cases["fold"]) == list("aaaabbbb")
    assert list(second.cases["probability"]) == pytest.approx(list(1 - first.cases["probability"]))
    shutil.rmtree(tmp_path / "first")
    assert wsi_ipf.Store.open(tmp_path / "second/store").view().load().shape == (96, 32, 32, 3)
    assert "at least 30% tissue" in (tmp_path / "second/report.html").read_text()


@pytest.mark.slow
def test_other_labels_give_what_their_own_table_would(tmp_path, encoded, capsys):
    rows = read_rows(write_patch_cohort(tmp_path, 10))
    store = wsi_ipf.tile(tmp_path / "cohort.csv", tmp_path / "store", size=32).store
    wsi_ipf.run_study(store.path, tmp_path / "first", **FROZEN)
    other = {f"p{number}": "IPF" if number < 4 else "HP" for number in range(9)}
    labels = write_table(tmp_path / "labels.csv", [(c.upper(), label) for c, label in other.items()], ("case", "label"))
    second = wsi_ipf.run_study(store.path, tmp_path / "second", labels=labels, reporter=wsi_ipf.Terminal(), **FROZEN)
    assert sum(encoded) == 40
    assert "does not list them: 1 case (p9)" in " ".join("".join(capsys.readouterr()).split())
    assert wsi_ipf.Store.open(store.path).entries == store.entries

    table = write_table(tmp_path / "other.csv", [(r["case"], other[r["case"]], r["path"]) for r in reversed(rows[:36])])
    afresh = wsi_ipf.run_study(table, tmp_path / "afresh", tiling={"size": 32}, **FROZEN)
    assert list(second.cases["case"]) == list(afresh.cases["case"])
    assert list(second.cases["probability"]) == pytest.approx(list(afresh.cases["probability"]), abs=1e-4)


@pytest.mark.slow
def test_a_renamed_file_of_weights_encodes_nothing(tmp_path, encoded):
    store = wsi_ipf.tile(write_patch_cohort(tmp_path, 4, 1), tmp_path / "store", size=32).store
    for name in ("old", "new"):
        torch.manual_seed(1)
        save_file(timm.create_model("test_resnet").state_dict(), tmp_path / f"{name}.safetensors")
        backbones = [f"test_resnet.r160_in1k={tmp_path / name}.safetensors"]
        wsi_ipf.run_study(store.path, tmp_path / name, **FROZEN | {"backbones": backbones, "pretrained": True})
    assert sum(encoded) == 4


@pytest.mark.slow
def test_only_new_cases_and_damaged_features_are_encoded(tmp_path, encoded):
    wsi_ipf.run_study(write_patch_cohort(tmp_path, 6), tmp_path / "out", tiling={"size": 32}, **FROZEN)
    damaged = next((tmp_path / "out/store/encoded").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"\1\2\3\4")
    wsi_ipf.run_study(write_patch_cohort(tmp_path, 7), tmp_path / "out", tiling={"size": 32}, **FROZEN)
    assert sum(encoded) == (6 + 2) * 4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"tiling": {"size": 64}}, "cut already, with size 32"),
        ({"mpp": 0.5}, "--mpp cannot apply"),
        ({"positive": "COP"}, "no case is labelled COP"),
        ({"folds": 9}, "folds"),
    ],
)
def test_what_a_store_cannot_answer_is_refused(tmp_path, arguments, cause):
    store = wsi_ipf.tile(write_patch_cohort(tmp_path, 4, 1), tmp_path / "store", size=32).store
    with pytest.raises(wsi_ipf.InputError, match=cause):
        wsi_ipf.tile_study(store.path, tmp_path / "out", **FROZEN | arguments)


def test_a_study_never_relabels_the_store_that_it_was_given(tmp_path):
    before = wsi_ipf.tile_study(
        write_patch_cohort(tmp_path, 4, 1), tmp_path / "out", tiling={"size": 32}, **FROZEN
    ).store
    labels = write_table(tmp_path / "l.csv", [(f"p{n}", ("IPF", "HP")[n // 2]) for n in range(4)], ("case", "label"))
    with pytest.raises(wsi_ipf.InputError, match="would lose its labels"):
        wsi_ipf.tile_study(before.path, tmp_path / "out", labels=labels, **FROZEN)
    assert wsi_ipf.tile_study(before.path, tmp_path / "out", positive="NSIP", **FROZEN).store.key == before.key


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A study of three diagnoses, with a file of weights and a covariate from another sheet."""
    root = tmp_path_factory.mktemp("first")
    labels = ["IPF", "NSIP", "COP"] * 4 + ["IPF?"]
    rows = [(f"p{n}", label, f"p{n}-0.png") for n, label in enumerate(labels)]
    table = write_table(write_patch_cohort(root, 13, 1), rows)
    ages = write_table(root / "ages.csv", [(f"p{n}", 50 + n) for n in range(13)], ("case", "age"))
    save_file(timm.create_model("test_resnet").state_dict(), root / "ours.safetensors")
    settings = FROZEN | {"backbones": [f"test_resnet.r160_in1k={root}/ours.safetensors"], "pretrained": True}
    settings |= {"positive": "NSIP", "negative": ["IPF", "COP"], "exclude": ["IPF?"], "seed": 5, "tiling": {"size": 32}}
    return wsi_ipf.run_study(table, root / "out", covariates=["age"], covariates_from=ages, **settings)


def request_for(study, **arguments):
    return StudyRequest.from_arguments(study, study.parent / "second", arguments)


@pytest.mark.slow
def test_a_second_question_with_nothing_new_gives_the_same_scores(first, tmp_path):
    again = wsi_ipf.run_study(first.path, tmp_path / "again")
    pd.testing.assert_frame_equal(again.cases, first.cases)
    third = wsi_ipf.run_study(again.path, tmp_path / "third", positive="COP", negative=["IPF", "NSIP"])
    assert set(third.cases["arm"]) == {"frozen", "clinical", "clinical+slide"}
    assert "not given are those of" in (third.path / "run.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"positive": "COP"}, {"positive": "COP", "negative": (), "exclude": (), "seed": 5, "input_px": 16}),
        ({"exclude": ["COP"]}, {"positive": "NSIP", "negative": ("IPF",)}),
        ({"classes": ["IPF", "NSIP", "COP"]}, {"positive": "IPF", "negative": ()}),
        ({"arms": ["count"]}, {"arms": ("count",), "covariates": ()}),
        ({"arms": ["clinical+slide"]}, {"covariates": ("age",)}),
        ({"covariates": []}, {"arms": ("frozen",)}),
        ({"covariates": ["sex"]}, {"covariates": ("sex",)}),
        ({"covariates": [], "primary": "real"}, {"arms": ("frozen", "real")}),
        ({"preset": "paper", "covariates": []}, {"arms": ("real", "gan"), "input_px": 224, "folds": 2}),
    ],
)
def test_what_is_given_replaces_what_is_kept(first, arguments, expected):
    assert request_for(first.path, **arguments).recipe.model_dump(include=set(expected)) == expected


@pytest.mark.slow
def test_a_settings_file_replaces_what_is_kept_key_by_key(first, tmp_path):
    (tmp_path / "other.toml").write_text("seed = 1\nfinetune.epochs = 7")
    recipe = request_for(first.path, config=tmp_path / "other.toml").recipe
    assert recipe.seed == 1
    assert recipe.finetune.epochs == 7
    assert recipe.finetune.batch == TINY_SETTINGS["finetune"]["batch"]


def test_a_study_of_a_released_version_is_asked_as_it_was_run(released, tmp_path):
    original = StudyRecipe.load(None, released / "settings.toml")
    recipe = request_for(released / "study", positive="NSIP").recipe
    assert recipe == original.model_copy(update={"positive": "NSIP", "tiling": recipe.tiling})


def as_released(study, folder, **settings):
    """Return a copy of the study that records no arguments."""
    shutil.copytree(study, folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["settings"]["arguments"]
    manifest["settings"] |= settings
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


@pytest.mark.slow
def test_the_presets_own_arms_are_not_named_by_being_kept(first, tmp_path):
    arms = StudyRecipe.load("standard", None, covariates=["age"]).arms
    study = as_released(first.path, tmp_path / "study", preset="standard", arms=arms)
    assert request_for(study).needing_gpu == ("real", "gan", "real-long")
    study = as_released(first.path, tmp_path / "named", preset="standard", arms=["real", "frozen"])
    assert request_for(study).needing_gpu == ()


@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "remedy"), [({}, "--covariates ''"), ({"covariates": []}, "with --backbones")])
def test_what_a_released_study_did_not_record_is_asked_for(first, tmp_path, arguments, remedy):
    study = as_released(first.path, tmp_path / "study")
    with pytest.raises(wsi_ipf.InputError, match=remedy):
        wsi_ipf.run_study(study, tmp_path / "second", **arguments)


@pytest.mark.slow
def test_a_received_set_is_kept_until_generators_are_asked_for(first, tmp_path):
    study = as_released(
        first.path, tmp_path / "study", arms=["gan"], arguments={"backbones": ["x"], "synthetic": "set"}
    )
    assert request_for(study, primary="gan").synthetic == [Path("set")]
    assert request_for(study, synthetic="other").synthetic == [Path("other")]
    assert request_for(study, generator={"model": "dcgan"}).synthetic == []
