"""The `gan audit` command and its metrics."""

import io
import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageFilter
from sample_data import TINY_SETTINGS, read_rows, write_patch_cohort, write_slide_cohort, write_table
from scipy.linalg import sqrtm
from sklearn.metrics.pairwise import polynomial_kernel

import wsi_ipf
from gan import quality
from wsi_ipf.pathology.synthesis.audit import metrics


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    root = tmp_path_factory.mktemp("real")
    return wsi_ipf.tile(write_slide_cohort(root, 4), root / "store").store


def test_the_distances_agree_with_their_definitions():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 6))
    y = rng.normal(0.5, 2, size=(30, 6))
    measured = quality.compare_distributions(torch.tensor(x), torch.tensor(y))
    within = [polynomial_kernel(a)[~np.eye(len(a), dtype=bool)].mean() for a in (x, y)]
    assert measured.kernel_distance == pytest.approx(sum(within) - 2 * polynomial_kernel(x, y).mean())
    first = np.cov(x.T)
    second = np.cov(y.T)
    spread = np.trace(first + second - 2 * sqrtm(first @ second).real)
    assert measured.frechet_distance == pytest.approx(((x.mean(0) - y.mean(0)) ** 2).sum() + spread)


def test_a_lost_mode_costs_recall_and_not_precision():
    torch.manual_seed(0)
    measured = quality.compare_distributions(
        torch.cat([torch.randn(300, 2), torch.randn(300, 2) + 50]), torch.randn(600, 2)
    )
    assert measured.precision == pytest.approx(1, abs=0.06)
    assert measured.recall == pytest.approx(0.5, abs=0.06)


def recompressed(image):
    buffer = io.BytesIO()
    image.save(buffer, "jpeg", quality=20)
    return Image.open(buffer)


def recoloured(image):
    hue, saturation, value = ImageEnhance.Contrast(image).enhance(0.7).convert("HSV").split()
    hue = hue.point(lambda level: (level + 40) % 256)
    value = value.point(lambda level: 255 * (level / 255) ** 0.7)
    return Image.merge("HSV", (hue, saturation, value)).convert("RGB")


@pytest.mark.slow
def test_planted_copies_are_caught_and_unseen_patches_are_not(shared_data, small_audit_encoder, tmp_path, run):
    rows = [
        (row["case"], row["label"], shared_data / "colon" / row["path"])
        for row in read_rows(shared_data / "colon/cohort.csv")
    ]
    cases = sorted({row[0] for row in rows})
    seen, unseen = ([row for row in rows if row[0] in cases[start::2]] for start in (0, 1))
    changes = (recompressed, recoloured, lambda image: recompressed(recoloured(image)))
    planted = []
    for index, (_, label, path) in enumerate(seen[::4]):
        image = Image.open(path).resize((64, 64), Image.Resampling.BOX)
        image = image.transpose(index % 7)
        changes[index % 3](image).save(tmp_path / f"{index}.png")
        planted.append((label, label, f"{index}.png"))
    for name, table_rows in (("seen", seen), ("unseen", unseen), ("planted", planted)):
        wsi_ipf.tile(write_table(tmp_path / f"{name}.csv", table_rows), tmp_path / name, size=64)
    arguments = (tmp_path / "planted", "--train", tmp_path / "seen", "--compare", tmp_path / "unseen")
    status, output = run("gan", "audit", *arguments, "-o", tmp_path / "out")
    assert status == 1, output
    audit = json.loads((tmp_path / "out/audit.json").read_text())
    assert set(audit) == {"adenocarcinoma", "benign"}
    for label_metrics in audit.values():
        assert label_metrics["copied"] == 1
        assert label_metrics["compared"]["unseen"]["copied"] == 0
        assert label_metrics["passed"] is False


@pytest.mark.slow
def test_an_audit_refuses_stores_that_would_mislead_it(store, small_audit_encoder, tmp_path):
    wsi_ipf.train_generator(store.path, tmp_path / "g", **TINY_SETTINGS)
    wsi_ipf.sample(tmp_path / "g", tmp_path / "synthetic", 8)
    other = wsi_ipf.tile(write_patch_cohort(tmp_path / "patches"), tmp_path / "other").store.path
    with pytest.raises(wsi_ipf.LeakError):
        wsi_ipf.audit_synthetic(tmp_path / "synthetic", store.path, tmp_path / "out", held_out=store.path)
    label_metrics = wsi_ipf.audit_synthetic(tmp_path / "synthetic", store.path, tmp_path / "out", held_out=other)
    assert not label_metrics["IPF"]["passed"]


@pytest.mark.slow
def test_dinov2_passes_unseen_patches_and_fails_blurred_and_repeated_ones(shared_data, downloadable, tmp_path):
    downloadable(metrics.AUDIT_ENCODER)
    rows = [row for row in read_rows(shared_data / "colon/cohort.csv") if row["label"] == "benign"]
    cases = sorted({row["case"] for row in rows})
    seen, unseen = ([row for row in rows if row["case"] in cases[start::2]] for start in (0, 1))
    seen_table = write_table(
        tmp_path / "seen.csv", [(row["case"], "benign", shared_data / "colon" / row["path"]) for row in seen]
    )
    wsi_ipf.tile(seen_table, tmp_path / "seen", size=64)
    images = [
        Image.open(shared_data / "colon" / row["path"]).resize((64, 64), Image.Resampling.BOX) for row in unseen[::2]
    ]
    sets = {
        "unseen": images,
        "blurred": [image.filter(ImageFilter.GaussianBlur(1.5)) for image in images],
        "repeated": images[::6][:10] * 8,
    }
    for name, patches in sets.items():
        for index, patch in enumerate(patches):
            patch.save(tmp_path / f"{name}-{index}.png")
        table_rows = [(name, "benign", f"{name}-{index}.png") for index in range(len(patches))]
        wsi_ipf.tile(write_table(tmp_path / f"{name}.csv", table_rows), tmp_path / name, size=64)
    others = [tmp_path / "blurred", tmp_path / "repeated"]
    measured = wsi_ipf.audit_synthetic(tmp_path / "unseen", tmp_path / "seen", tmp_path / "out", compare=others)[
        "benign"
    ]
    blurred, repeated = measured["compared"].values()
    assert measured["passed"], measured["failures"]
    assert measured["copies"] == 0, measured["failures"]
    assert blurred["failures"][0].startswith("precision"), blurred["failures"]
    assert blurred["kernel_distance"] > 3 * measured["kernel_distance"]
    assert [failure.split()[0] for failure in repeated["failures"]] == ["recall"]
