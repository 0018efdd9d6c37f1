"""A model and its export tell other tissue from another stain, and `predict` says which it met."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sample_data import TINY_SETTINGS, read_rows, stain_texture, write_patch_cohort, write_table

import wsi_ipf
from wsi_ipf.pathology.classifiers.references import Distances, stain_hue
from wsi_ipf.pathology.prediction.run import _distance_columns


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A model of 10 + 10 cases with its export, and a familiar case, a checkerboard and a case of two patches."""
    root = tmp_path_factory.mktemp("lab")
    settings = TINY_SETTINGS | {"arms": ["frozen"], "discriminant": True, "folds": 2, "tiling": {"size": 32}}
    wsi_ipf.run_study(write_patch_cohort(root / "training", 20, patches=6), root / "study", **settings)
    wsi_ipf.export(root / "study/model", root / "export")
    rows = [("familiar", "", row["path"]) for row in read_rows(write_patch_cohort(root / "new", 1, 8, "n", seed=1))]
    rows[:2] = [("small", "", path) for _, _, path in rows[:2]]
    squares = np.kron(np.indices((8, 8)).sum(0) % 2, np.ones((4, 4)))[..., None]
    for index in range(6):
        Image.fromarray((stain_texture(32, 32, index) * squares).astype(np.uint8)).save(root / f"new/{index}.png")
        rows.append(("checkerboard", "", f"{index}.png"))
    write_table(root / "new/cohort.csv", rows)
    return root


@pytest.mark.slow
def test_an_export_marks_what_its_model_marks_and_the_headline_says_so(lab, tmp_path):
    original, exported = (
        wsi_ipf.predict(lab / name, lab / "new/cohort.csv", tmp_path / name).cases.set_index("case")
        for name in ("study/model", "export")
    )
    assert exported["distance"].equals(original["distance"])
    assert exported["far_from_training"].to_dict() == {"small": "no", "familiar": "no", "checkerboard": "yes"}
    assert exported["few_patches"].to_dict() == {"small": "yes", "familiar": "no", "checkerboard": "no"}
    headline = (tmp_path / "export/report.html").read_text().partition('class="lead"')[2].partition("</p>")[0]
    assert "Do not trust 1 of these calls: the tissue is unlike" in headline
    assert "Do not trust 1 of these calls: there are very few patches" in headline
    assert "What its statistics disclose" in (lab / "export/model_card.html").read_text()


def test_glass_does_not_change_the_hue():
    tissue = torch.tensor([[190.0, 110, 170]])
    torch.testing.assert_close(stain_hue(0.2 * tissue + 0.8 * 256), stain_hue(tissue))


def test_another_stain_is_named_only_where_the_tissue_is_familiar():
    distances = {"a": Distances(0.7, 0.5), "b": Distances(0.8, 2), "c": Distances(1.2, 2), "d": Distances(0.7, None)}
    columns = _distance_columns(pd.Series(list("abcde")), distances)
    assert list(columns["far_from_training"]) == ["no", "no", "yes", "no", "unknown"]
    assert list(columns["other_stain"]) == ["no", "yes", "no", "unknown", "unknown"]
