"""Maps of tokens, their files, and reruns, on a slide with a focus that is narrower than a patch."""

import json
import shutil

import numpy as np
import pytest
import shapely
from sample_data import TINY_SETTINGS, read_rows, write_small_slide
from sample_maps import (
    ALVEOLUS_CENTRE,
    FOCUS_CENTRE,
    MPP,
    PATCH_PX,
    TOKEN_SETTINGS,
    read_map,
    study_tokens,
    write_focus_slide,
)
from sklearn.metrics import roc_auc_score

import wsi_ipf
from classify.backbones import Encoder
from wsi_ipf.pathology.overlay import writer
from wsi_ipf.pathology.overlay.maps import ProbabilityMap, estimate_position_bias, paste_patches, read_probabilities


def count_patch_maps(folder):
    """Count the slides whose map the viewer says to be of whole patches."""
    slides = json.loads((folder / "overlays/viewer.json").read_text())["slides"]
    return sum("shows whole patches" in slide["map"]["detail"] for slide in slides)


@pytest.fixture(scope="module")
def study(token_study):
    return token_study


@pytest.fixture(scope="module")
def scored(study, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored")
    section, focus = write_focus_slide(folder / "a.svs")
    return wsi_ipf.predict(study.path / "model", folder / "a.svs", folder / "out"), section, focus


@pytest.fixture
def drawn(monkeypatch):
    """The names of the slides whose figures are drawn."""
    names = []
    write_figure = writer.write_overlay_figure

    def recording(path, slide, *arguments):
        names.append(slide.entry.name)
        write_figure(path, slide, *arguments)

    monkeypatch.setattr(writer, "write_overlay_figure", recording)
    return names


def test_patches_are_averaged_where_they_overlap_and_cut_at_the_edge():
    values = np.array([0.2, 0.8, 0.4], np.float32).reshape(3, 1, 1, 1)
    (image,) = paste_patches(values, np.array([[40, 20, 40], [60, 20, 40], [-20, 60, 40]]), (4, 6), 20)
    np.testing.assert_allclose(image[1], [np.nan, np.nan, 0.2, 0.5, 0.8, np.nan])
    np.testing.assert_allclose(image[3], [0.4, *[np.nan] * 5])


@pytest.mark.parametrize("seed", range(5))
def test_what_repeats_in_every_patch_is_found_but_neither_noise_nor_a_straight_edge(seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(100, 1, 16, 16)).astype(np.float32)
    grid = np.zeros((1, 16, 16), np.float32)
    grid[:, :2] = 1
    found = estimate_position_bias(logits + grid)
    assert (found - grid).std() < 0.15
    assert found.mean() == pytest.approx(0, abs=1e-6)  # so that no patch's logit moves
    assert not estimate_position_bias(logits[:4] + grid).any()
    assert estimate_position_bias(logits).std() < 0.03
    logits[:10, :, :, :8] += 20  # along one column of ten patches
    assert estimate_position_bias(logits).std() < 0.03


@pytest.mark.parametrize("seed", range(5))
def test_outlines_are_valid_and_hold_exactly_the_pixels_that_are_called(seed):
    rng = np.random.default_rng(seed)
    values = np.kron(rng.random((1, 6, 7)), np.ones((4, 4))).astype(np.float32)
    values[0, :4] = np.nan
    probability_map = ProbabilityMap(values, downsample=10, tokens_across=16)
    regions = probability_map.outline_regions(0)
    rows, columns = np.mgrid[:24, :28]
    covered = np.zeros((24, 28), int)
    for polygon, (mean,) in regions:
        assert polygon.is_valid
        inside = shapely.intersects_xy(polygon.buffer(2), (columns + 0.5) * 10, (rows + 0.5) * 10)
        assert mean == pytest.approx(values[0, inside].mean(), abs=0.01)
        covered += inside
    np.testing.assert_array_equal(covered, values[0] >= 0.5)
    assert probability_map.shares == [covered.sum() / (20 * 28)]


@pytest.mark.slow
def test_the_map_finds_a_focus_that_no_patch_shows(scored):
    results, section, focus = scored
    values = read_map(results.path / "overlays/a.probability.ome.tif")
    assert values.dtype == np.float32
    assert results.patches["probability"].max() < 0.5
    on_tissue = section & ~np.isnan(values)
    assert roc_auc_score(focus[on_tissue], values[on_tissue]) > 0.98
    assert values[FOCUS_CENTRE[::-1]] > 0.8


@pytest.mark.slow
def test_the_map_covers_the_section_with_its_air_strips_and_slivers_and_no_glass(scored):
    results, section, _ = scored
    painted = ~np.isnan(read_map(results.path / "overlays/a.probability.ome.tif"))
    assert painted[~section].mean() < 0.01
    assert painted[section].mean() > 0.99
    assert painted[ALVEOLUS_CENTRE[::-1]]
    assert (results.patches["x"] + PATCH_PX).max() == 640  # the table has neither the strip
    assert results.patches["y"].min() == PATCH_PX  # nor the sliver


@pytest.mark.slow
def test_the_geojson_outlines_the_focus_and_the_table_gives_its_share(scored):
    results, section, focus = scored
    features = json.loads((results.path / "overlays/a.geojson").read_text())["features"]
    regions = [feature for feature in features if feature["properties"]["objectType"] == "annotation"]
    assert len(features) - len(regions) == len(results.patches)
    areas = [region["properties"]["measurements"]["area_mm2"] for region in regions]
    shapes = [shapely.geometry.shape(region["geometry"]) for region in regions]
    assert areas == pytest.approx([shape.area * (MPP / 1000) ** 2 for shape in shapes])
    (outline,) = [shape for shape in shapes if shape.contains(shapely.Point(FOCUS_CENTRE))]
    assert outline.centroid.distance(shapely.Point(FOCUS_CENTRE)) < 3
    assert outline.area == pytest.approx(focus.sum(), rel=0.25)
    (row,) = read_rows(results.path / "slides.csv")
    assert float(row["positive_share"]) == pytest.approx(sum(shapely.area(shapes)) / section.sum(), abs=0.003)


@pytest.mark.slow
def test_a_studys_map_is_that_of_predict_with_the_folds_head(study, tmp_path):
    """The study scores token features that it kept in 8 bits, and `predict` those that it has just encoded."""
    model = shutil.copytree(study.path / "model", tmp_path / "model")
    (head,) = study.path.glob(f"work/fold-{study.slides['fold'][0]}/*-frozen-*/model.safetensors")
    shutil.copyfile(head, model / "model.safetensors")
    name = study.slides["slide"][0]
    predicted = wsi_ipf.predict(model, study.path.parent / f"slides/{name}.svs", tmp_path / "out")
    maps = [read_probabilities(results.path / f"overlays/{name}.probability.ome.tif") for results in (study, predicted)]
    assert np.nanstd(maps[0]) > 0
    np.testing.assert_allclose(*maps, atol=0.01)


@pytest.mark.slow
def test_a_study_passes_each_patch_through_the_network_once(tmp_path, monkeypatch):
    counts = []
    backbone_batches = Encoder.backbone_batches

    def counting(encoder, images):
        if images.any():  # blank images only measure the network
            counts.append(len(images))
        return backbone_batches(encoder, images)

    monkeypatch.setattr("wsi_ipf.pathology.cost.CostModel.time_once", lambda *arguments: 0)
    monkeypatch.setattr(Encoder, "backbone_batches", counting)
    results = study_tokens(tmp_path, classes=["IPF", "NSIP"])
    borders = [json.loads(path.read_text()) for path in results.path.glob("store/parts/*/border/part.json")]
    assert sum(counts) == len(results.patches) + sum(len(part["patches"]["x"]) for part in borders)

    values = read_probabilities(results.path / "overlays/s0.probability.ome.tif")
    np.testing.assert_allclose(values.sum(0)[~np.isnan(values[0])], 1, atol=1e-5)
    assert list(results.slides[["share_IPF", "share_NSIP"]].sum(axis=1)) == pytest.approx([1] * 4, abs=1e-3)


@pytest.mark.slow
def test_a_model_that_cannot_be_split_keeps_its_patches_and_says_so(study, tmp_path):
    model = wsi_ipf.train(study.path / "store", tmp_path / "model", **TINY_SETTINGS)
    section, _ = write_focus_slide(tmp_path / "a.svs")
    results = wsi_ipf.predict(model.path, tmp_path / "a.svs", tmp_path / "out")
    values = read_map(results.path / "overlays/a.probability.ome.tif")
    for row in results.patches.itertuples():
        square = values[row.y : row.y + row.size, row.x : row.x + row.size]
        np.testing.assert_allclose(square[~np.isnan(square)], row.probability, atol=1e-6)
    assert (np.isnan(values) == section).mean() < 0.01
    assert count_patch_maps(results.path) == 1


@pytest.mark.slow
def test_overlap_paints_no_more_glass_and_changes_no_table(study, scored, tmp_path):
    plain, section, _ = scored
    smooth = wsi_ipf.predict(study.path / "model", plain.path.parent / "a.svs", tmp_path, overlap=0.5)
    maps = [read_map(results.path / "overlays/a.probability.ome.tif") for results in (plain, smooth)]
    assert np.isnan(maps[1][~section]).mean() > 0.99
    assert np.nanmax(np.abs(maps[0] - maps[1])) > 0
    for name in ("slides.csv", "overlays/a.geojson"):
        assert (plain.path / name).read_bytes() == (smooth.path / name).read_bytes()


@pytest.mark.slow
def test_a_rerun_draws_only_what_is_new_or_was_edited(study, tmp_path, drawn):
    slides = [write_small_slide(tmp_path / f"{name}.svs", seed) for seed, name in enumerate("abc", 7)]
    out = tmp_path / "out"
    first = wsi_ipf.predict(study.path / "model", slides[1:], out)
    published = (out / "overlays/c.png").read_bytes()
    (out / "overlays/c.png").write_bytes(b"edited")
    second = wsi_ipf.predict(study.path / "model", slides, out)
    assert sorted(drawn[2:]) == ["a", "c"]
    assert (out / "overlays/c.png").read_bytes() == published
    assert len(list(out.glob("overlays/b.*"))) == 4
    assert list(second.slides["positive_share"][1:]) == list(first.slides["positive_share"])


@pytest.mark.slow
def test_another_arm_redraws_no_map_and_lost_tokens_leave_patches(study, tmp_path, drawn):
    out = shutil.copytree(study.path, tmp_path / "study")
    table = study.path.parent / "slides/cohort.csv"
    wsi_ipf.run_study(table, out, **TOKEN_SETTINGS | {"arms": ["frozen", "count"]})
    assert drawn == []

    for file in out.glob("work/*/*/tokens/*"):
        file.write_bytes(b"damaged")
    wsi_ipf.run_study(table, out, **TOKEN_SETTINGS | {"positive": "NSIP"})
    assert len(drawn) == 4
    assert count_patch_maps(out) == 4
