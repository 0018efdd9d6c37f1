"""Training generators with `gan train`."""

import pytest
import torch
from PIL import Image
from sample_data import TINY_SETTINGS, read_rows, write_patch_cohort, write_slide_cohort, write_small_slide, write_table
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import wsi_ipf
from gan.families import CRITIC_VIT, FAMILIES
from gan.pggan import PgganTrainer
from wsi_ipf.core.digests import full_file_digest
from wsi_ipf.pathology.synthesis.record import TrainedGenerator
from wsi_ipf.workflow import training

SHORT_RUN = {"preset": "quick", "model": "projected", "generator": {"max_channels": 4, "images": 4, "batch": 4}}
FEW_STEPS = "pretrained = false\ngenerator = { max_channels = 4, images = 3, max_batch = 2, batch = 2 }"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    root = tmp_path_factory.mktemp("real")
    return wsi_ipf.tile(write_slide_cohort(root, 4), root / "store").store


@pytest.mark.slow
@pytest.mark.parametrize("model", FAMILIES)
def test_each_model_trains_and_samples_at_256_px(model, store, tmp_path, run):
    (tmp_path / "c.toml").write_text(FEW_STEPS)
    status, output = run(
        "gan", "train", store.path, "-o", tmp_path / "g", "--model", model, "--config", tmp_path / "c.toml"
    )
    assert status == 0, output
    status, output = run("gan", "sample", tmp_path / "g", "-n", 3, "-o", tmp_path / "synthetic")
    assert status == 0, output
    view = wsi_ipf.Store.open(tmp_path / "synthetic").view()
    assert view.load().shape == (6, 256, 256, 3)
    assert [entry.label for entry in view.entries] == ["IPF", "NSIP"]
    assert view.lineage == store.view().lineage
    assert len(list(tmp_path.glob("g/*.safetensors"))) == (1 if FAMILIES[model].conditional else 2)
    assert Image.open(max(tmp_path.glob("g/samples/1-*.png"))).size == (1024, 1024)
    curve = EventAccumulator(str(tmp_path / "g/curves/0")).Reload().Scalars("loss/critic")
    assert [point.step for point in curve][:2] == [2, 4]


def test_one_labels_generator_knows_only_its_cases(store, tmp_path):
    generator = wsi_ipf.train_generator(store.path, tmp_path / "g", label="ipf", **TINY_SETTINGS)
    assert generator.lineage == store.view(["s0", "s2"]).lineage


def test_divergence_keeps_the_last_good_checkpoint(store, tmp_path, monkeypatch):
    step = PgganTrainer.step

    def spoiled(trainer):
        loss = step(trainer)
        if trainer.steps_done == 3:
            next(trainer.generator.parameters()).data.fill_(torch.nan)
        return loss

    monkeypatch.setattr(PgganTrainer, "step", spoiled)
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(wsi_ipf.InputError, match="diverged by step 3"):
        wsi_ipf.train_generator(store.path, tmp_path / "g", **TINY_SETTINGS)
    assert training.load_state(next(tmp_path.glob("g.partial-*/*checkpoint*")))["steps_done"] == 2
    assert not (tmp_path / "g").exists()


@pytest.mark.slow
def test_a_generator_is_the_same_whatever_the_other_cases_hold(tmp_path):
    """Codes, their statistics and the mixture come from the training cases alone."""
    states = []
    for seed in (1, 2):
        ours, theirs = (
            read_rows(write_patch_cohort(tmp_path / p, 2, 20, p, n)) for p, n in (("ours", 0), (f"t{seed}", seed))
        )
        rows = [(row["case"], row["label"], f"ours/{row['path']}") for row in ours if row["label"] == "IPF"]
        rows += [(row["case"], "other", f"t{seed}/{row['path']}") for row in theirs]
        store = wsi_ipf.tile(write_table(tmp_path / f"{seed}.csv", rows), tmp_path / f"store-{seed}", size=32).store
        generator = wsi_ipf.train_generator(
            store.path, tmp_path / f"g{seed}", label="IPF", pretrained=False, **SHORT_RUN
        )
        states.append(training.load_state(generator.path / "generator-0.safetensors"))
    assert states[0]["mixture.means"].abs().max() > 0
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_missing_weights_stop_training_before_it_starts(store, offline, tmp_path):
    with pytest.raises(wsi_ipf.InputError, match=r"efficientnet_b0.*weights fetch"):
        wsi_ipf.train_generator(store.path, tmp_path / "g", **SHORT_RUN)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_weights_are_in_the_key_and_sampling_does_not_need_them(store, downloadable, tmp_path, request):
    file = downloadable(FAMILIES["projected"].weights, 64).weights
    trained = wsi_ipf.train_generator(store.path, tmp_path / "g", **SHORT_RUN)
    from_random = wsi_ipf.train_generator(store.path, tmp_path / "random", pretrained=False, **SHORT_RUN)
    assert [TrainedGenerator.from_artifact(artifact).job.weights for artifact in (trained, from_random)] == [
        full_file_digest(file),
        None,
    ]
    assert trained.key != from_random.key
    settings = SHORT_RUN | {"generator": SHORT_RUN["generator"] | {"vit": True}}
    with_vit = wsi_ipf.train_generator(store.path, tmp_path / "vit", **settings)
    assert TrainedGenerator.from_artifact(with_vit).job.second_weights == full_file_digest(
        downloadable(CRITIC_VIT, 64).weights
    )
    request.getfixturevalue("offline")
    assert len(wsi_ipf.sample(tmp_path / "g", tmp_path / "synthetic", 2)) == 4


@pytest.mark.slow
def test_patches_too_small_for_the_model_are_refused(tmp_path):
    store = wsi_ipf.tile(write_patch_cohort(tmp_path, 2), tmp_path / "store", size=16).store
    with pytest.raises(wsi_ipf.InputError, match=r"too small.*from 32 to 256"):
        wsi_ipf.train_generator(store.path, tmp_path / "g", **SHORT_RUN)


def test_a_generator_learns_no_mix_of_scales(tmp_path):
    rows = [
        ("a", "IPF", write_small_slide(tmp_path / "a.svs", 1).name, ""),
        ("b", "IPF", write_small_slide(tmp_path / "b.svs", 2).name, 2),
    ]
    table = write_table(tmp_path / "cohort.csv", rows, ("case", "label", "path", "mpp"))
    wsi_ipf.tile(table, tmp_path / "store", patch_px=64, size=16)
    with pytest.raises(wsi_ipf.InputError, match="µm wide"):
        wsi_ipf.train_generator(tmp_path / "store", tmp_path / "generator", **TINY_SETTINGS)
