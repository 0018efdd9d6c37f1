from types import SimpleNamespace

import pytest
from sample_data import TINY_SETTINGS, write_slide_cohort

import wsi_ipf


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    """A model fine-tuned on the cases s0 to s3, after pretraining on a generator of g0 and g1."""
    root = tmp_path_factory.mktemp("lab")
    for name, cases, seed in (("s", 4, 0), ("g", 2, 1), ("new", 4, 2)):
        wsi_ipf.tile(write_slide_cohort(root / name, cases, name, seed), root / f"{name}-store", size=32)
    wsi_ipf.train_generator(root / "g-store", root / "generator", **TINY_SETTINGS)
    wsi_ipf.sample(root / "generator", root / "synthetic", 20)
    wsi_ipf.train(root / "s-store", root / "model", pretrain_on=root / "synthetic", **TINY_SETTINGS)
    return SimpleNamespace(root=root, model=root / "model", new=root / "new/cohort.csv")
