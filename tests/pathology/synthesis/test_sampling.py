"""Larger images, and generators in the user's own code."""

import numpy as np
import pytest
import torch
import zarr
from sample_data import TINY_SETTINGS, write_slide_cohort

import wsi_ipf
from wsi_ipf.core.digests import pixel_digest
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.pathology.store.parts import PIXELS_ARRAY, write_pixel_batches
from wsi_ipf.pathology.synthesis.received_set import ReceivedSet

SHORT_RUN = {"max_channels": 8, "images": 4, "batch": 4}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    root = tmp_path_factory.mktemp("real")
    return wsi_ipf.tile(write_slide_cohort(root, 4), root / "store", size=32).store


def train_briefly(store, folder, model="projected", **changes):
    settings = {"preset": "quick", "pretrained": False, "generator": SHORT_RUN | changes}
    return wsi_ipf.train_generator(store.path, folder, model=model, **settings).path


@pytest.fixture(scope="module")
def generator(store):
    return train_briefly(store, store.path.with_name("generator"))


@pytest.mark.slow
@pytest.mark.parametrize("size", [None, 32, 75])
def test_python_draws_what_the_command_writes(size, store, generator, tmp_path, run):
    options = ["--size", size] if size else []
    status, output = run("gan", "sample", generator, "-n", 3, "--seed", 7, "-o", tmp_path / "set", *options)
    assert status == 0, output
    view = wsi_ipf.Store.open(tmp_path / "set").view()
    loaded = wsi_ipf.load_generator(generator)
    images = torch.cat([loaded.sample(label, 3, seed=7, size=size) for label in ("ipf", "NSIP")])
    assert images.dtype == torch.uint8
    assert images.shape == (6, 3, size or 32, size or 32)
    assert np.array_equal(images.permute(0, 2, 3, 1), view.load())
    assert view.patch_um / view.size == pytest.approx(store.view().patch_um / store.size)


@pytest.mark.slow
def test_a_store_of_large_images_opens_and_exports_but_is_no_set_of_patches(store, generator, tmp_path):
    large = wsi_ipf.sample(generator, tmp_path / "large", 1, size=1100)
    assert wsi_ipf.Store.open(large.path).view().load().shape == (2, 1100, 1100, 3)
    assert wsi_ipf.export(large.path, tmp_path / "export").exists()
    with pytest.raises(wsi_ipf.InputError, match="without --size"):
        wsi_ipf.audit_synthetic(large.path, store.path, tmp_path / "audit")
    with pytest.raises(wsi_ipf.InputError, match="without --size"):
        ReceivedSet.open(large.path, Classes(positive="IPF", negative=("NSIP",))).require_compatible(store.view())
    with pytest.raises(wsi_ipf.InputError, match="size 1100"):
        wsi_ipf.tile(large.path, tmp_path / "merged", size=1024)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["projected", "stylegan"])
def test_a_morph_starts_at_a_sample_and_moves_steadily_to_the_other_label(model, store, tmp_path):
    loaded = wsi_ipf.load_generator(train_briefly(store, tmp_path / "generator", model))
    frames = loaded.morph("IPF", "NSIP", 5, seed=3).float()
    assert frames.shape == (5, 3, 32, 32)
    assert (frames[0] - loaded.sample("IPF", 1, seed=3)[0]).abs().max() <= 1
    distances = (frames - frames[0]).abs().mean((1, 2, 3))
    assert (distances.diff() > 0).all()
    unmoved = loaded.morph("IPF", "IPF", 2, seed=3).float()
    assert (unmoved - frames[0]).abs().max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda loaded: loaded.sample("COP", 1), "Give one of IPF, NSIP"),
        (lambda loaded: loaded.sample("IPF", 0), "count is 0"),
        (lambda loaded: loaded.sample("IPF", 1, size=16), "from 32 px"),
        (lambda loaded: loaded.sample("IPF", 1, size=4097), "to 4096"),
        (lambda loaded: loaded.sample("IPF", 10**6, size=4096), "memory is free"),
        (lambda loaded: loaded.morph("IPF", "NSIP", 1), "steps is 1"),
    ],
)
def test_what_cannot_be_drawn_is_refused(call, cause, generator):
    with pytest.raises(wsi_ipf.InputError, match=cause):
        call(wsi_ipf.load_generator(generator))


@pytest.mark.slow
def test_a_generator_prints_as_a_summary(generator):
    assert repr(wsi_ipf.load_generator(generator)) == "LoadedGenerator(projected, 32 px, labels IPF, NSIP)"


@pytest.mark.slow
def test_a_set_that_the_disk_cannot_hold_is_refused_before_it_is_drawn(generator, tmp_path):
    with pytest.raises(wsi_ipf.InputError, match="GB free"):
        wsi_ipf.sample(generator, tmp_path / "set", 10**6, size=4096)


@pytest.mark.slow
def test_other_generators_say_what_they_cannot_do(store, tmp_path):
    loaded = wsi_ipf.load_generator(wsi_ipf.train_generator(store.path, tmp_path / "pggan", **TINY_SETTINGS).path)
    assert loaded.sample("NSIP", 2).shape == (2, 3, 8, 8)
    with pytest.raises(wsi_ipf.InputError, match="cannot morph"):
        loaded.morph("IPF", "NSIP", 3)
    with pytest.raises(wsi_ipf.InputError, match="not periodic"):
        wsi_ipf.sample(train_briefly(store, tmp_path / "zero-padded", periodic=False), tmp_path / "set", 1, size=64)


@pytest.mark.parametrize(("count", "batch"), [(1, 1), (17, 1), (50, 7), (70, 64)])
def test_batches_that_threads_write_are_what_zarr_reads(count, batch, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(count, 8, 8, 3), dtype=np.uint8)
    columns = write_pixel_batches(tmp_path, np.split(pixels, range(batch, count, batch)), count, 8)
    assert np.array_equal(zarr.open_array(tmp_path / PIXELS_ARRAY)[:], pixels)
    assert columns["digest"] == [pixel_digest(patch) for patch in pixels]
