"""Which pictures are near copies of each other."""

import cv2
import numpy as np
import pytest
from PIL import Image
from sample_data import GLASS, PINK, area_average, read_rows, stain_texture, tissue_on_glass

from wsi_ipf.experiment.leak_guard import require_distinct_patients
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.near_duplicates import search, sketches
from wsi_ipf.workflow.near_duplicates.descriptors import SortOrder
from wsi_ipf.workflow.near_duplicates.fingerprints import patch_fingerprint, slide_fingerprint


def lineage_of(fingerprint, *pictures):
    return Lineage(fingerprints=frozenset(fingerprint(np.ascontiguousarray(picture)) for picture in pictures) - {None})


def require_distinct(fingerprint, pictures):
    require_distinct_patients((str(case), lineage_of(fingerprint, picture)) for case, picture in enumerate(pictures))


def rotate(pixels, degrees):
    height, width = pixels.shape[:2]
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1)
    return cv2.warpAffine(pixels, matrix, (width, height), borderValue=(GLASS,) * 3)


def section(seed):
    return tissue_on_glass(640, 640, (120, 170, 400, 300), seed)


CHANGES = {
    "flipped": np.fliplr,
    "quarter turn": np.rot90,
    "flipped and turned": lambda pixels: pixels.transpose(1, 0, 2),
    "a few degrees": lambda pixels: rotate(pixels, 4),
    "recompressed": lambda pixels: cv2.imdecode(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 40])[1], 1),
    "resized": lambda pixels: area_average(pixels, len(pixels) * 3 // 7, len(pixels) * 3 // 7),
    "gamma": lambda pixels: (255 * (pixels / 255) ** 2.2).astype(np.uint8),
    "restained": lambda pixels: (255 * (pixels / 255) ** np.array([1.4, 0.6, 1.1])).astype(np.uint8),
    "shifted": lambda pixels: np.roll(pixels, (11, 19), (0, 1)),
    "cropped": lambda pixels: pixels[14:-4, 9:-9],
}
SLIDE_CHANGES = CHANGES | {
    "any angle": lambda pixels: rotate(pixels, 131),
    "a part": lambda pixels: pixels[:, :340],
    "marked in pen": lambda pixels: cv2.circle(pixels.copy(), (320, 320), 290, (20, 40, 120), 12),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_patch_is_known_and_no_other(change):
    seen = lineage_of(patch_fingerprint, *(stain_texture(224, 224, seed) for seed in range(20)))
    copies = [lineage_of(patch_fingerprint, CHANGES[change](stain_texture(224, 224, seed))) for seed in range(17, 23)]
    assert [seen.match(copy) for copy in copies] == ["content"] * 3 + [None] * 3


@pytest.mark.slow
@pytest.mark.parametrize("change", SLIDE_CHANGES)
def test_a_changed_slide_is_known_and_no_other_of_its_shape(change):
    seen = lineage_of(slide_fingerprint, section(0), section(1))
    copies = [lineage_of(slide_fingerprint, SLIDE_CHANGES[change](section(seed))) for seed in (1, 2)]
    assert [seen.match(copy) for copy in copies] == ["content", None]


@pytest.mark.slow
def test_slides_of_one_repeated_texture_are_told_apart_by_their_outlines():
    def slide(radii):
        inside = cv2.ellipse(np.zeros((600, 600), np.uint8), (300, 300), radii, 0, 0, 360, 1, -1)
        return np.where(inside[..., None], np.tile(stain_texture(30, 60), (10, 20, 1)), GLASS).astype(np.uint8)

    slides = [slide((across, down)) for across in (190, 200, 210) for down in (240, 255)]
    require_distinct(slide_fingerprint, slides)
    assert (
        lineage_of(slide_fingerprint, *slides).match(lineage_of(slide_fingerprint, rotate(slides[2], 5))) == "content"
    )


@pytest.mark.parametrize("noise", [0, 3, 20])
def test_an_outline_alone_makes_no_copy(noise):
    def slide(seed):
        pixels = np.full((900, 1200, 3), GLASS, np.float32)
        pixels[101:803, 150:1001] = (
            np.array(PINK) - 9 * seed + np.random.default_rng(seed).normal(0, noise, (702, 851, 1))
        )
        return pixels.clip(0, 255).astype(np.uint8)

    require_distinct(slide_fingerprint, map(slide, range(4)))


def test_patches_that_each_show_a_whole_piece_of_one_shape_are_not_copies():
    pieces = [tissue_on_glass(400, 330, (64, 64, 256, 192), seed, grain=3) for seed in range(10)]
    require_distinct(patch_fingerprint, pieces)
    assert (
        lineage_of(patch_fingerprint, *pieces).match(lineage_of(patch_fingerprint, np.fliplr(pieces[3]))) == "content"
    )


def test_blank_patches_and_bare_edges_are_not_copies():
    rng = np.random.default_rng(0)
    patches = []
    y, x = np.mgrid[-1:1:128j, -1:1:128j]
    for seed in range(12):
        glass = 245 - 30 * (x * x + y * y)[..., None] + rng.normal(0, 2, (128, 128, 3))  # one lens shades them all
        edged = np.where((x < seed / 6 - 0.9)[..., None], stain_texture(128, 128, seed), glass)
        patches += [np.full((128, 128, 3), 255 - seed), glass, edged]
    require_distinct(patch_fingerprint, [patch.clip(0, 255).astype(np.uint8) for patch in patches])
    assert slide_fingerprint(np.full((300, 300, 3), GLASS, np.uint8)) is None
    assert slide_fingerprint(np.full((1, 1, 3), 255, np.uint8)) is None


@pytest.mark.slow
def test_real_cases_are_separate_and_their_copies_are_known(shared_data):
    cases = []
    sample = []
    for name in ("colon", "lung"):
        for index, row in enumerate(read_rows(shared_data / name / "cohort.csv")):
            pixels = np.asarray(Image.open(shared_data / name / row["path"]))
            cases.append((row["case"], lineage_of(patch_fingerprint, pixels)))
            if index % 100 == 0:
                sample.append(CHANGES["recompressed"](CHANGES["restained"](np.rot90(pixels))))
    require_distinct_patients(cases)
    seen = Lineage.union(lineage for _, lineage in cases)
    assert {seen.match(lineage_of(patch_fingerprint, copy)) for copy in sample} == {"content"}


@pytest.mark.parametrize("count", [1, 7, 8, 1003])
def test_a_querys_position_is_found_without_keeping_every_key(count):
    rng = np.random.default_rng(count)
    pool = rng.integers(2**64, size=300, dtype=np.uint64)
    descriptors = rng.choice(pool[:200], count)
    key_bits = np.random.default_rng(5).permutation(64)[:32]

    def keys(values):
        return np.unpackbits(values.view(np.uint8).reshape(-1, 8), axis=1)[:, key_bits] @ 2 ** np.arange(32)[::-1]

    order = SortOrder(descriptors, 5)
    np.testing.assert_array_equal(order.indices, np.argsort(keys(descriptors), kind="stable"))
    np.testing.assert_array_equal(order.positions_of(pool), np.searchsorted(np.sort(keys(descriptors)), keys(pool)))


@pytest.mark.slow
def test_a_search_in_blocks_finds_the_same_candidates(monkeypatch):
    rng = np.random.default_rng(0)
    pictures = [cv2.resize(rng.integers(256, size=(24, 24, 3), dtype=np.uint8), (72, 72)) for _ in range(280)]
    fingerprints = list(map(patch_fingerprint, pictures + [np.fliplr(picture).copy() for picture in pictures[:20]]))
    index = search.FingerprintIndex(fingerprints)
    queries = search.FingerprintIndex(fingerprints)

    def candidates():
        found = [*index.find_candidates(index, np.arange(300)), *index.find_candidates(queries)]
        return [(pair.query, pair.indexed) for pair in found]

    at_once = candidates()
    monkeypatch.setattr(search, "QUERIES_PER_BLOCK", search.BATCH_SIZE)
    assert candidates() == at_once
    assert set(zip(fingerprints[:20], fingerprints[280:], strict=True)) <= set(at_once)


def test_the_index_of_sketches_finds_what_comparing_every_pair_does():
    rng = np.random.default_rng(0)
    slides = rng.normal(size=(4, 1, 60, 32))
    noise = np.linspace(0, 0.3, 12)[:, None, None] * rng.normal(size=(4, 12, 60, 32))  # on both sides of the limits
    files = (slides + noise).reshape(-1, 60, 32).astype(np.float32)
    known = [sketch for features in files for sketch in sketches.sketch_features(features)]
    expected = set()
    for is_extreme, match in ((True, sketches._match_extreme_rows), (False, sketches._match_spaced_rows)):
        alike = [sketch for sketch in known if sketch.startswith(sketches.EXTREMES_PREFIX) == is_extreme]
        rows = np.stack(list(map(sketches._decode, alike)))
        expected |= {(sketch, alike[index]) for sketch in alike for index in match(sketches._decode(sketch), rows)}
    assert set(sketches.match_sketches(known, known)) == expected
    assert len(known) < len(expected) < 12 * len(known)
