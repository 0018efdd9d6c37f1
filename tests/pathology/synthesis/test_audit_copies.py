"""The search for copies that were shifted, cropped or rotated."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance
from sample_data import read_rows, write_table

import wsi_ipf
from gan.memorisation import SearchImages, TrainingImageIndex
from wsi_ipf.pathology.synthesis.audit.metrics import CopyFinder


def cropped(image, share, rng):
    width = image.width * share
    x, y = rng.uniform(0, image.width - width, 2)
    return image.resize(image.size, Image.Resampling.BILINEAR, box=(x, y, x + width, y + width))


def shifted(image, share):
    step = round(share * image.width)
    return Image.fromarray(np.pad(np.asarray(image), ((step, 0), (step, 0), (0, 0)), "reflect")[:-step, :-step])


CHANGES = {
    "shifted a little": lambda image, rng: shifted(image, 0.05),
    "shifted far": lambda image, rng: shifted(image, 0.2),
    "cropped a little": lambda image, rng: cropped(image, 0.9, rng),
    "cropped and recoloured": lambda image, rng: ImageEnhance.Color(cropped(image, 0.6, rng)).enhance(0.3),
    "rotated": lambda image, rng: cropped(image.rotate(30, Image.Resampling.BILINEAR), 0.8, rng),
}


def store_of(images, folder):
    folder.mkdir()
    for index, image in enumerate(images):
        image.save(folder / f"{index}.png", compress_level=0)
    table = write_table(folder / "cohort.csv", [("set", "benign", f"{n}.png") for n in range(len(images))])
    return wsi_ipf.tile(table, folder / "store", size=images[0].width).store.view()


@pytest.fixture(scope="module", params=[32, 224])
def colon(request, shared_data, tmp_path_factory):
    root = tmp_path_factory.mktemp("colon")
    side = request.param
    rows = [
        (row["case"], "benign", shared_data / "colon" / row["path"])
        for row in read_rows(shared_data / "colon/cohort.csv")
    ]
    cases = sorted({row[0] for row in rows})
    seen, unseen = ([row for row in rows if row[0] in cases[start::3]] for start in (0, 1))
    training = wsi_ipf.tile(write_table(root / "seen.csv", seen), root / "seen", size=side).store.view()
    return SimpleNamespace(
        copy_finder=CopyFinder({"benign": training}, {}, side, "cpu"),
        seen=[Image.fromarray(patch) for patch in training.load_evenly_spaced(30)],
        unseen=[Image.open(path).resize((side, side), Image.Resampling.BOX) for *_, path in unseen[::2]],
    )


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_moved_copies_are_caught(change, colon, tmp_path):
    rng = np.random.default_rng(0)
    planted = [CHANGES[change](image, rng).transpose(index % 7) for index, image in enumerate(colon.seen)]
    assert colon.copy_finder.find("benign", store_of(planted, tmp_path / "set")).copied.double().mean() >= 0.9


@pytest.mark.slow
def test_unseen_patches_are_no_copies_even_when_cropped(colon, tmp_path):
    patches = colon.unseen + [cropped(image, 0.6, np.random.default_rng(0)) for image in colon.unseen[:30]]
    assert not colon.copy_finder.find("benign", store_of(patches, tmp_path / "set")).copied.any()


@pytest.mark.slow
def test_the_closest_pairs_show_the_whole_training_patch_and_where_it_matches(colon, tmp_path):
    whole = [image.transpose(index) for index, image in enumerate(colon.seen[:7])]
    for name, planted in (("whole", whole), ("shifted", [shifted(image, 0.125) for image in whole])):
        view = store_of(planted, tmp_path / name)
        side = view.size
        for pair in colon.copy_finder.closest_pairs(view, colon.copy_finder.find("benign", view))[:6]:
            assert any(np.array_equal(pair.real, image) for image in whole)
            corners = np.float32([[0, 0], [side, 0], [side, side]]) - 0.5
            onto_synthetic = cv2.getAffineTransform((pair.outline[:3] + 1) * side / 2 - 0.5, corners)
            lined_up = cv2.warpAffine(np.float32(pair.real[..., 1]), onto_synthetic, (side, side), borderValue=np.nan)
            inside = np.isfinite(lined_up)
            assert inside.mean() > 0.7
            assert np.corrcoef(lined_up[inside], pair.synthetic[inside, 1])[0, 1] > 0.95


def test_blank_patches_match_nothing():
    noise = torch.randint(0, 256, (3, 3, 32, 32), generator=torch.Generator().manual_seed(0)).byte()
    blank = torch.full((2, 3, 32, 32), 240).byte()
    training = TrainingImageIndex(SearchImages.from_batches([noise, blank]))
    for search in (training.nearest_whole, training.nearest_moved):
        assert search(SearchImages.from_batches([blank])).similarity.max() < 0.05
