"""The search for something that is drawn at the same place in every patch."""

import numpy as np
import pytest
import torch
from PIL import Image
from sample_data import read_rows, stain_texture, write_table

import wsi_ipf
from classify.transforms import random_flip_rotate
from gan.quality import downsample_batches, find_fixed_pattern
from wsi_ipf.pathology.synthesis.audit.metrics import MAX_FIXED_PATTERN

RED = (200, 40, 60)


def tissue(count, seed):
    patches = np.stack([stain_texture(64, 64, 1000 * seed + index, grain=4) for index in range(count)])
    return torch.from_numpy(patches).permute(0, 3, 1, 2)


def with_blob(images, x, y, radius=2, colour=RED):
    """Paint a disc on each image, which is then flipped and rotated at random, as a generator's patches are."""
    rows, columns = torch.meshgrid(torch.arange(64), torch.arange(64), indexing="ij")
    blob = (columns - x) ** 2 + (rows - y) ** 2 <= radius**2
    painted = torch.where(blob, torch.tensor(colour, dtype=torch.uint8).view(3, 1, 1), images)
    return random_flip_rotate(painted, torch.Generator().manual_seed(0))


def search(synthetic, real):
    return find_fixed_pattern(downsample_batches([synthetic]), downsample_batches([real]))


@pytest.mark.parametrize(("x", "y"), [(20, 43), (32, 32), (3, 3), (10, 53), (60, 30)])
def test_a_blob_is_found_where_it_is(x, y):
    pattern = search(with_blob(tissue(60, 0), x, y), tissue(60, 1))
    assert pattern.strength > MAX_FIXED_PATTERN
    from_centre = sorted([abs(64 * pattern.x - 32), abs(64 * pattern.y - 32)])
    assert from_centre == pytest.approx(sorted([abs(x + 0.5 - 32), abs(y + 0.5 - 32)]), abs=4)


@pytest.mark.parametrize("count", [1, 4, 8, 30, 300])
def test_chance_makes_no_pattern_in_a_set_of_any_size(count):
    assert search(tissue(count, 0), tissue(60, 1)).strength == 0


@pytest.mark.slow
def test_a_blob_that_lies_anywhere_is_no_pattern():
    positions = np.random.default_rng(0).integers(64, size=(200, 2))
    moving = [with_blob(image[None], *position) for image, position in zip(tissue(200, 0), positions, strict=True)]
    assert search(torch.cat(moving), tissue(60, 1)).strength < MAX_FIXED_PATTERN


def test_a_pattern_that_real_patches_share_is_not_the_generators():
    synthetic = with_blob(tissue(60, seed=0), 20, 43)
    real = with_blob(tissue(60, seed=1), 20, 43)
    assert search(synthetic, real).strength < MAX_FIXED_PATTERN


@pytest.mark.slow
@pytest.mark.parametrize("organ", ["colon", "lung"])
def test_the_audit_names_a_blob_in_real_patches_and_none_without_it(organ, shared_data, small_audit_encoder, tmp_path):
    rows = read_rows(shared_data / organ / "cohort.csv")
    rows = [row for row in rows if row["label"] == "adenocarcinoma"]
    cases = sorted({row["case"] for row in rows})
    seen = [row for row in rows if row["case"] in cases[0:24:2]]
    unseen = [row for row in rows if row["case"] in cases[1:24:2]]
    table_rows = [(row["case"], "tumour", shared_data / organ / row["path"]) for row in seen]
    wsi_ipf.tile(write_table(tmp_path / "seen.csv", table_rows), tmp_path / "seen", size=64)
    images = [Image.open(shared_data / organ / row["path"]).resize((64, 64), Image.Resampling.BOX) for row in unseen]
    clean = torch.from_numpy(np.stack(images[::2])).permute(0, 3, 1, 2)
    for name, patches in (("planted", with_blob(clean, 20, 43, radius=1)), ("clean", clean)):
        for index, patch in enumerate(patches):
            Image.fromarray(patch.permute(1, 2, 0).numpy()).save(tmp_path / f"{name}-{index}.png")
        table_rows = [(name, "tumour", f"{name}-{index}.png") for index in range(len(patches))]
        wsi_ipf.tile(write_table(tmp_path / f"{name}.csv", table_rows), tmp_path / name, size=64)
    audit = wsi_ipf.audit_synthetic(
        tmp_path / "planted", tmp_path / "seen", tmp_path / "out", compare=tmp_path / "clean"
    )
    assert "fixed pattern" in audit["tumour"]["failures"][0]
    assert "fixed pattern" in wsi_ipf.verdict_of(tmp_path / "planted").sentence
    assert not any("fixed pattern" in failure for failure in audit["tumour"]["compared"]["clean"]["failures"])
