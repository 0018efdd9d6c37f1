"""Near copies, wherever the leak guard stands."""

import json

import cv2
import numpy as np
import pytest
from made import GLASS, PURPLE, TINY, on_glass, patch_cohort, read_rows, slide_cohort, write_czi, write_table
from PIL import Image

import wsi_ipf
from wsi_ipf.experiment.guard import require_held_out
from wsi_ipf.pathology.store.patients import patients_in


def rescan(path, seed):
    """Of `small_slide`, on another scanner: in another format, pixel size and gamma, shifted, and turned by 95°."""
    pixels = on_glass(400, 330, (64, 64, 256, 192), seed, PURPLE, grain=3)
    matrix = cv2.getRotationMatrix2D((200, 165), 95, 1.4) + np.array([[0, 0, 71], [0, 0, 93]])
    pixels = cv2.warpAffine(pixels, matrix, (540, 520), flags=cv2.INTER_CUBIC, borderValue=(GLASS,) * 3)
    return write_czi(path, {0: (0, 0, (255 * (pixels / 255) ** 1.3).astype(np.uint8))}, 7.7 / 1.4)


@pytest.mark.parametrize("seed", [[0, 0], [1, 0]], ids=["directly", "through the generator"])
def test_a_rescan_is_refused_and_marked(seed, lab, tmp_path, run):
    rows = [("stranger", "IPF", rescan(tmp_path / "again.czi", seed)), ("new1", "NSIP", lab.root / "new/new1.svs")]
    table = write_table(tmp_path / "cohort.csv", rows)
    status, text = run("evaluate", lab.model, table, "-o", tmp_path / "out")
    assert (status, "Near copies" in text, "stranger" in text, "new1" in text) == (2, True, True, False), text
    cases = wsi_ipf.predict(lab.model, table, tmp_path / "predicted").cases
    assert dict(zip(cases["case"], cases["seen_in_training"], strict=True)) == {"stranger": "content", "new1": "no"}


def test_a_near_match_can_be_waived(lab, tmp_path, run):
    table = write_table(tmp_path / "cohort.csv", [("stranger", "IPF", rescan(tmp_path / "again.czi", [0, 0]))])
    status, text = run("evaluate", lab.model, table, "-o", tmp_path / "out", "--different-patients")
    assert status == 0, text


def test_a_study_refuses_a_rescan_before_any_training(tmp_path):
    rows = [list(row.values()) for row in read_rows(slide_cohort(tmp_path, 10))]
    table = write_table(tmp_path / "both.csv", [*rows, ("again", "IPF", rescan(tmp_path / "again.czi", [0, 4]))])
    with pytest.raises(wsi_ipf.LeakError, match="Cases again and s4 hold near copies"):
        wsi_ipf.run_study(table, tmp_path / "study", **TINY)
    assert not list(tmp_path.glob("study/**/*.safetensors"))


@pytest.mark.parametrize("mpp", [None, 15.4], ids=["ready-made", "with a pixel size"])
def test_one_flipped_and_recompressed_patch_is_enough(mpp, tmp_path):
    seen = wsi_ipf.tile(patch_cohort(tmp_path / "seen"), tmp_path / "seen-store", size=16).store.view().lineage
    table = patch_cohort(tmp_path / "new", prefix="q", seed=1)
    flipped = Image.open(tmp_path / "seen/p3-2.png").transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    flipped.save(tmp_path / "new/q1-0.png", "JPEG", quality=80)
    new = wsi_ipf.tile(table, tmp_path / "new-store", size=32, mpp=mpp).store.view()
    with pytest.raises(wsi_ipf.LeakError, match=r"generator: q1\. Remove"):
        require_held_out(seen, patients_in(new))


@pytest.mark.parametrize("cohort", [slide_cohort, patch_cohort])
def test_parts_without_fingerprints_get_them_from_their_pixels(cohort, tmp_path):
    store = wsi_ipf.tile(cohort(tmp_path / "images", 2), tmp_path / "store", size=32).store
    recorded = next(iter(store.view().by_case().values())).lineage
    for path in store.path.glob("parts/*/part.json"):
        path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "fingerprints"}))
    again = wsi_ipf.tile(tmp_path / "images/cohort.csv", store.path, size=32).store
    assert again.key == store.key
    first, second = (view.lineage for view in again.view().by_case().values())
    assert [recorded.shares_near_copy(lineage) for lineage in (first, second)] == [True, False]


def test_an_id_is_known_in_another_spelling(lab, tmp_path):
    def view(case, slide):
        table = write_table(tmp_path / f"{slide}.csv", [(case, "IPF", lab.root / f"new/{slide}.svs")])
        return wsi_ipf.tile(table, tmp_path / slide, size=32).store.view()

    padded, plain = view("007", "new0").lineage, view("7", "new1").lineage
    assert (padded.match(plain), plain.match(padded), view("70", "new2").lineage.match(plain)) == ("id", "id", None)
