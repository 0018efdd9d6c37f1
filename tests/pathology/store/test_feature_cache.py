"""Encoded features are on disk once, and leave the store with their patches."""

import numpy as np
import pytest
from sample_data import TINY_SETTINGS, write_patch_cohort

import wsi_ipf
from wsi_ipf.pathology.store.feature_cache import FeatureCache


def cache_features(store):
    cache = FeatureCache(store.view(), "an encoder")
    for case in cache.files:
        cache.write(case, np.ones((4, 3), np.float32))
    return cache


def test_features_leave_the_store_with_their_patches(tmp_path):
    cache = cache_features(wsi_ipf.tile(write_patch_cohort(tmp_path, 4), tmp_path / "store", size=32).store)
    wsi_ipf.tile(write_patch_cohort(tmp_path, 3), tmp_path / "store", size=32)
    assert cache.intact_cases() == {"p0", "p1", "p2"}


def test_features_stay_when_a_label_changes(tmp_path):
    table = write_patch_cohort(tmp_path, 4)
    cache = cache_features(wsi_ipf.tile(table, tmp_path / "store", size=32).store)
    table.write_text(table.read_text().replace("NSIP", "HP"))
    wsi_ipf.tile(table, tmp_path / "store", size=32)
    assert cache.intact_cases() == {"p0", "p1", "p2", "p3"}


@pytest.mark.slow
def test_a_study_keeps_each_case_s_features_once(tmp_path):
    settings = TINY_SETTINGS | {"arms": ["frozen"], "folds": 2, "tiling": {"size": 32}}
    wsi_ipf.run_study(write_patch_cohort(tmp_path, 4), tmp_path / "out", **settings)
    cached = {file.stat().st_ino for file in (tmp_path / "out/store/encoded").iterdir()}
    task_files = (tmp_path / "out/work").glob("all-cases/*-features-*/*.safetensors")
    assert len(cached) == 4
    assert {file.stat().st_ino for file in task_files if file.stem != "encoder"} == cached
