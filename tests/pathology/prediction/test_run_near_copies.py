"""Near copies, wherever the leak guard stands."""

import json

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from sample_data import (
    GLASS,
    PURPLE,
    TINY_SETTINGS,
    read_rows,
    tissue_on_glass,
    write_patch_cohort,
    write_slide_cohort,
    write_small_slide,
    write_table,
)
from sample_slides import write_czi

import wsi_ipf
from wsi_ipf.experiment.leak_guard import require_distinct_patients, require_held_out
from wsi_ipf.pathology.cohort.split import split_cohort
from wsi_ipf.pathology.store.cases import case_lineages
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.near_duplicates.fingerprints import MAX_TISSUE_PIECES


def rescan(path, seed):
    """Write `small_slide` from another scanner: in another format, pixel size and gamma, shifted and rotated."""
    pixels = tissue_on_glass(400, 330, (64, 64, 256, 192), seed, PURPLE, grain=3)
    matrix = cv2.getRotationMatrix2D((200, 165), 95, 1.4) + np.array([[0, 0, 71], [0, 0, 93]])
    pixels = cv2.warpAffine(pixels, matrix, (540, 520), flags=cv2.INTER_CUBIC, borderValue=(GLASS,) * 3)
    return write_czi(path, {0: (0, 0, (255 * (pixels / 255) ** 1.3).astype(np.uint8))}, 7.7 / 1.4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [[0, 0], [1, 0]], ids=["directly", "through the generator"])
def test_a_rescan_is_refused_and_marked(seed, lab, tmp_path, run):
    rows = [("stranger", "IPF", rescan(tmp_path / "again.czi", seed)), ("new1", "NSIP", lab.root / "new/new1.svs")]
    table = write_table(tmp_path / "cohort.csv", rows)
    status, text = run("evaluate", lab.model, table, "-o", tmp_path / "out")
    assert status == 2, text
    assert "Near copies" in text, text
    assert "stranger" in text, text
    assert "new1" not in text, text
    cases = wsi_ipf.predict(lab.model, table, tmp_path / "predicted").cases
    assert dict(zip(cases["case"], cases["seen_in_training"], strict=True)) == {"stranger": "content", "new1": "no"}


@pytest.mark.slow
def test_a_near_match_can_be_waived(lab, tmp_path, run):
    table = write_table(tmp_path / "cohort.csv", [("stranger", "IPF", rescan(tmp_path / "again.czi", [0, 0]))])
    status, text = run("evaluate", lab.model, table, "-o", tmp_path / "out", "--different-patients")
    assert status == 0, text


@pytest.mark.slow
def test_a_study_refuses_a_rescan_before_any_training(tmp_path):
    rows = [list(row.values()) for row in read_rows(write_slide_cohort(tmp_path, 10))]
    table = write_table(tmp_path / "both.csv", [*rows, ("again", "IPF", rescan(tmp_path / "again.czi", [0, 4]))])
    with pytest.raises(wsi_ipf.LeakError, match="Cases again and s4 hold near copies"):
        wsi_ipf.run_study(table, tmp_path / "study", **TINY_SETTINGS)
    assert not list(tmp_path.glob("study/**/*.safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize("mpp", [None, 15.4], ids=["ready-made", "with a pixel size"])
def test_one_flipped_and_recompressed_patch_is_enough(mpp, tmp_path):
    seen = wsi_ipf.tile(write_patch_cohort(tmp_path / "seen"), tmp_path / "seen-store", size=16).store.view().lineage
    table = write_patch_cohort(tmp_path / "new", prefix="q", seed=1)
    flipped = Image.open(tmp_path / "seen/p3-2.png").transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    flipped.save(tmp_path / "new/q1-0.png", "JPEG", quality=80)
    new = wsi_ipf.tile(table, tmp_path / "new-store", size=32, mpp=mpp).store.view()
    with pytest.raises(wsi_ipf.LeakError, match=r"generator: q1\. Remove"):
        require_held_out(seen, case_lineages(new))


def forget_fingerprints(store):
    """Rewrite a store's parts as version 0.1 wrote them."""
    for path in store.path.glob("parts/*/part.json"):
        records = json.loads(path.read_text())
        path.write_text(json.dumps({name: records[name] for name in records.keys() - {"fingerprints", "cuttings"}}))


@pytest.mark.parametrize("cohort", [write_slide_cohort, write_patch_cohort])
def test_parts_without_fingerprints_get_them_from_their_pixels(cohort, tmp_path):
    store = wsi_ipf.tile(cohort(tmp_path / "images", 2), tmp_path / "store", size=32).store
    recorded = next(iter(store.view().by_case().values())).lineage
    forget_fingerprints(store)
    again = wsi_ipf.tile(tmp_path / "images/cohort.csv", store.path, size=32).store
    assert again.key == store.key
    first, second = (view.lineage for view in again.view().by_case().values())
    assert [recorded.shares_near_copy(lineage) for lineage in (first, second)] == [True, False]


@pytest.mark.slow
def test_an_id_is_known_in_another_spelling(lab, tmp_path):
    def view(case, slide):
        table = write_table(tmp_path / f"{slide}.csv", [(case, "IPF", lab.root / f"new/{slide}.svs")])
        return wsi_ipf.tile(table, tmp_path / slide, size=32).store.view()

    padded = view("007", "new0").lineage
    plain = view("7", "new1").lineage
    assert padded.match(plain) == "id"
    assert plain.match(padded) == "id"
    assert view("70", "new2").lineage.match(plain) is None


def tiled(folder, name, rows, **options):
    return wsi_ipf.tile(write_table(folder / f"{name}.csv", rows), folder / name, **options).store.view()


def flipped_patches(folder, case, view):
    """Table rows of the view's patches, without any record of where they came from."""
    for index, patch in enumerate(view.patches()):
        Image.fromarray(np.fliplr(patch)).save(folder / f"{case}-{index}.jpg", quality=80)
        yield case, view.entries[0].label, f"{case}-{index}.jpg"


@pytest.mark.slow
def test_a_model_of_slides_refuses_their_flipped_patches(lab, tmp_path, run):
    seen = tiled(tmp_path, "seen", [("a", "IPF", write_small_slide(tmp_path / "a.svs", [0, 0], PURPLE))], size=32)
    new = tiled(tmp_path, "new", [("b", "NSIP", lab.root / "new/new1.svs")], size=32)
    rows = [*flipped_patches(tmp_path, "stranger", seen), *flipped_patches(tmp_path, "innocent", new)]
    table = write_table(tmp_path / "cohort.csv", rows)
    status, text = run("evaluate", lab.model, table, "--patch-um", "492.8", "-o", tmp_path / "out")
    assert status == 2, text
    assert "Near copies" in text, text
    assert "stranger" in text, text
    assert "innocent" not in text, text


@pytest.mark.slow
@pytest.mark.parametrize("recorded", [True, False], ids=["recorded", "from the pixels"])
def test_one_edited_patch_and_its_slide_know_each_other(recorded, tmp_path):
    slides = wsi_ipf.tile(write_slide_cohort(tmp_path / "slides"), tmp_path / "store", size=64).store
    if not recorded:
        forget_fingerprints(slides)
    slides = wsi_ipf.Store.open(slides.path).view()
    rows = flipped_patches(tmp_path, "again", slides.by_case()["s3"].take([5]))
    patches = tiled(tmp_path, "patches", rows, size=32)
    assert slides.lineage.match(patches.lineage) == "content"
    with pytest.raises(wsi_ipf.LeakError, match=r"generator: s3\. Remove"):
        require_held_out(patches.lineage, case_lineages(slides))
    with pytest.raises(wsi_ipf.LeakError, match=r"leak\.\nCases again and s3 hold near copies[^\n]*$"):
        require_distinct_patients(case_lineages(slides) + case_lineages(patches))


def test_no_patch_is_searched_where_all_cases_are_slides():
    unreadable = [Lineage(cuttings=frozenset({f"no fingerprint {case}"})) for case in "ab"]
    require_distinct_patients(zip("ab", unreadable, strict=True))
    assert unreadable[0].match(unreadable[1]) is None


def scattered(path, seeds, gap):
    """Fragments of 0.9 mm, each in a scene of its own, `gap` mm apart."""
    scenes = [tissue_on_glass(300, 300, (40, 40, 220, 200), seed, grain=3) for seed in seeds]
    return write_czi(path, {n: (n * gap * 250, n % 2 * gap * 80, scene) for n, scene in enumerate(scenes)}, 4.0)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["nearer", "one alone", "a picture each"])
def test_fragments_far_apart_are_known_in_any_layout(layout, tmp_path):
    scenes = [np.rot90(tissue_on_glass(280, 260, (23, 31, 220, 200), seed, grain=3)) for seed in (1, 2)]
    copy = tmp_path / "copy.ome.tif"
    if layout == "nearer":
        copy = scattered(tmp_path / "copy.czi", (2, 1), 12)
    else:
        with tifffile.TiffWriter(copy, ome=True) as file:
            for scene in scenes[:1] if layout == "one alone" else scenes:
                file.write(scene, tile=(128, 128), metadata={"PhysicalSizeX": 4.0, "PhysicalSizeY": 4.0})
    slides = {"a": scattered(tmp_path / "a.czi", (1, 2), 25), "b": copy, "c": scattered(tmp_path / "c.czi", (3, 4), 25)}
    view = tiled(tmp_path, "store", [(case, "IPF", path) for case, path in slides.items()], size=32)
    only_these = r"leak\.\nCases a and b hold near copies[^\n]*$"
    with pytest.raises(wsi_ipf.LeakError, match=only_these):
        require_distinct_patients(case_lineages(view))
    with pytest.raises(wsi_ipf.LeakError, match=only_these):
        split_cohort(tmp_path / "store.csv", tmp_path / "split")


def test_a_slide_of_many_fragments_keeps_few_fingerprints(tmp_path):
    view = tiled(tmp_path, "store", [("a", "IPF", scattered(tmp_path / "a.czi", range(10), 3))], size=32)
    assert len(view.lineage.fingerprints) == 1 + MAX_TISSUE_PIECES
