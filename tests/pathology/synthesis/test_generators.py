"""gan train and gan sample."""

import pytest
import torch
from made import TINY, slide_cohort
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import wsi_ipf
from gan.pggan import Pggan
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.workflow import training


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    root = tmp_path_factory.mktemp("real")
    return wsi_ipf.tile(slide_cohort(root, 4), root / "store").store


@pytest.mark.parametrize("model", ["pggan", "dcgan", "stylegan"])
def test_each_model_trains_and_samples_at_256_px(model, store, tmp_path, run):
    (tmp_path / "c.toml").write_text("[generator]\nmax_channels = 4\nimages = 14\nmax_batch = 2\nbatch = 2")
    assert (
        run("gan", "train", store.path, "-o", tmp_path / "g", "--model", model, "--config", tmp_path / "c.toml")[0] == 0
    )
    assert run("gan", "sample", tmp_path / "g", "-n", 3, "-o", tmp_path / "synthetic")[0] == 0
    view = wsi_ipf.Store.open(tmp_path / "synthetic").view()
    assert (view.load().shape, [entry.label for entry in view.entries]) == ((6, 256, 256, 3), ["IPF", "NSIP"])
    assert view.lineage == store.view().lineage
    assert len(list(tmp_path.glob("g/*.safetensors"))) == (1 if model == "stylegan" else 2)
    assert Image.open(max(tmp_path.glob("g/samples/1-*.png"))).size == (1024, 1024)
    curve = EventAccumulator(str(tmp_path / "g/curves/0")).Reload().Scalars("loss/critic")
    assert [point.step for point in curve][:7] == list(range(2, 15, 2))


def test_one_labels_generator_knows_only_its_cases(store, tmp_path):
    generator = wsi_ipf.train_generator(store.path, tmp_path / "g", label="ipf", **TINY)
    assert generator.lineage == store.view(["s0", "s2"]).lineage


def test_divergence_keeps_the_last_good_checkpoint(store, tmp_path, monkeypatch):
    step = Pggan.step

    def spoiled(trainer):
        loss = step(trainer)
        if trainer.steps_done == 3:
            next(trainer.generator.parameters()).data.fill_(torch.nan)
        return loss

    monkeypatch.setattr(Pggan, "step", spoiled)
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(wsi_ipf.InputError, match="diverged by step 3"):
        wsi_ipf.train_generator(store.path, tmp_path / "g", **TINY)
    assert training.load_state(next(tmp_path.glob("g.partial-*/*checkpoint*")))["steps_done"] == 2
    assert not (tmp_path / "g").exists()


def test_presets_give_each_model_its_published_settings():
    def of(preset, **generator):
        return Recipe.load(preset, None, generator=generator).generator

    assert (of("paper").learning_rate, of("paper").betas, of("paper").epochs) == (1e-5, (0.9, 0.999), 50 * 7)
    assert (of("standard").learning_rate, of("standard").betas, of("standard").model) == (1e-3, (0, 0.99), "pggan")
    assert (of("paper", model="dcgan").learning_rate, of("paper", model="dcgan").epochs) == (2e-5, 2000)
    assert of("paper", images=5).total_images(patches=100, classes=2) == 10
