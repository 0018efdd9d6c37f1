"""A view as a dataset for torch's DataLoader."""

import pickle

import numpy as np
import pytest
import torch
from sample_data import write_patch_cohort, write_slide_cohort
from torch.utils.data import DataLoader

import wsi_ipf


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_read_what_the_view_loads(tmp_path, start):
    store = wsi_ipf.tile(write_slide_cohort(tmp_path, 3), tmp_path / "store", size=32).store
    view = store.view().take([30, 2, 17, 13, 35])
    loader = DataLoader(view.dataset(16), batch_size=2, num_workers=1, multiprocessing_context=start)
    images, targets = map(torch.cat, zip(*loader, strict=True))
    assert np.array_equal(images.permute(0, 2, 3, 1), view.load(16))
    assert [loader.dataset.classes[target] for target in targets] == [row.label for row in view.rows()]
    assert list(loader.dataset.cases) == [row.case for row in view.rows()]


def test_views_of_one_store_number_their_labels_alike(tmp_path):
    view = wsi_ipf.tile(write_patch_cohort(tmp_path, 2, 1), tmp_path / "store", size=32).store.view(["p1"])
    assert [target for _, target in view.dataset()] == [1]
    assert view.dataset(transform=torch.numel, classes=["nsip", "IPF"])[0] == (3 * 32 * 32, 0)
    with pytest.raises(wsi_ipf.InputError, match="labels NSIP, which are not among the classes IPF"):
        view.dataset(classes=["IPF"])


def test_a_dataset_prints_a_summary(tmp_path):
    view = wsi_ipf.tile(write_patch_cohort(tmp_path, 2, 1), tmp_path / "store", size=32).store.view()
    assert repr(view.dataset(16)) == "PatchDataset(2 cases, 2 patches of 16 px, classes: IPF, NSIP)"
    many_classes = ["IPF", "NSIP", *(f"{'long name ' * 10}{index}" for index in range(100))]
    assert len(repr(view.dataset(classes=many_classes))) < 400


def test_a_copy_outlives_a_change_of_folder_and_a_new_tiling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = write_patch_cohort(tmp_path, 2, 1)
    dataset = wsi_ipf.tile(table, "store", size=32).store.view().dataset()
    dataset = pickle.loads(pickle.dumps(dataset))  # the original, and its read lock, are gone
    monkeypatch.chdir(tmp_path.parent)
    wsi_ipf.tile(table, tmp_path / "store", size=48)
    assert dataset[1][0].shape == (3, 32, 32)
