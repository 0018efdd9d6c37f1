"""The logits of tokens, and the weight of glass in a score."""

import numpy as np
import pytest
import torch
from sample_data import GLASS, PINK, PURPLE, stain_texture
from sample_maps import MPP
from torch import nn

import wsi_ipf
from classify.discriminant import fit_discriminant
from wsi_ipf.pathology.classifiers.features import encode
from wsi_ipf.pathology.classifiers.kinds import DiscriminantModel, FineTunedModel, MeanModel
from wsi_ipf.pathology.classifiers.model import SavedModel
from wsi_ipf.pathology.classifiers.predictor import Predictor
from wsi_ipf.pathology.classifiers.tokens import pooling_factor, split_logits
from wsi_ipf.pathology.demo.slides import write_svs
from wsi_ipf.pathology.prediction.explain import PatchAttributor
from wsi_ipf.pathology.recipe.settings import Recipe


@pytest.mark.parametrize("kind", [DiscriminantModel, MeanModel])
def test_a_linear_head_gives_each_token_the_probability_that_it_would_get_as_a_patch(kind):
    torch.manual_seed(0)
    head = kind(5, 3)
    maps = torch.randn(2, 5, 4, 4)
    features = maps.mean((2, 3))
    logits = split_logits(head, features, maps - features[..., None, None])
    expected = head.patch_probabilities(maps.permute(0, 2, 3, 1).flatten(0, 2))
    np.testing.assert_allclose(logits.softmax(1).permute(0, 2, 3, 1).flatten(0, 2), expected, atol=1e-5)


def test_under_hidden_units_the_tokens_still_average_to_the_patchs_logits():
    torch.manual_seed(0)
    head = FineTunedModel(nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 2)))
    maps = torch.randn(3, 5, 4, 4)
    features = maps.mean((2, 3))
    logits = split_logits(head, features, maps - features[..., None, None])
    torch.testing.assert_close(logits.mean((2, 3)), head.patch_logits(features))


@pytest.mark.parametrize(("side", "patch_um", "factor"), [(16, 492.8, 1), (32, 492.8, 2), (16, 128, 4), (7, None, 1)])
def test_a_study_keeps_no_token_much_finer_than_the_default_models(side, patch_um, factor):
    assert pooling_factor(side, patch_um) == factor


def test_a_patch_of_twice_the_tissue_weighs_in_the_fit_as_two_patches():
    torch.manual_seed(0)
    bags = list(torch.randn(4, 5, 3))
    classes = torch.tensor([0, 1, 0, 1])
    repeats = torch.randint(1, 4, (4, 5))
    weighted = fit_discriminant(bags, classes, tissue=list(repeats / 3))
    repeated = fit_discriminant([bag.repeat_interleave(n, 0) for bag, n in zip(bags, repeats, strict=True)], classes)
    torch.testing.assert_close(weighted.weights, repeated.weights, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(weighted.biases, repeated.biases, atol=1e-5, rtol=1e-5)


def test_only_the_papers_plain_mean_and_the_trial_count_glass():
    assert [Recipe.load(preset, None).ignore_glass for preset in ("standard", "paper", "quick")] == [True, False, False]


@pytest.mark.slow
def test_the_same_tissue_gets_the_same_score_on_the_grid_off_it_and_in_four_pieces(token_study, tmp_path):
    model = token_study.path / "model"
    tissue = stain_texture(256, 256, colour=np.add(PINK, PURPLE) / 2)
    pieces = np.insert(np.insert(tissue, [128] * 70, GLASS, 0), [128] * 70, GLASS, 1)
    for name, image, corner in (("a", tissue, 128), ("b", tissue, 190), ("c", pieces, 60)):
        margins = (corner, 640 - corner - len(image))
        write_svs(tmp_path / f"{name}.svs", np.pad(image, (margins, margins, (0, 0)), constant_values=GLASS), MPP)
    results = wsi_ipf.predict(model, sorted(tmp_path.glob("*.svs")), tmp_path / "out")
    probabilities = results.cases["probability"]
    assert list(results.slides["probability"]) == pytest.approx(list(probabilities))
    assert np.ptp(probabilities) < 0.03

    module = wsi_ipf.load_model(model)  # it is given no slide, and finds the glass in each patch
    cases = wsi_ipf.Store.open(tmp_path / "out/store").view().by_case().values()
    patches = [torch.from_numpy(case.load()).permute(0, 3, 1, 2) for case in cases]
    from_module = [module.case_probabilities(module.features(images))["IPF"] for images in patches]
    assert from_module == pytest.approx(list(probabilities), abs=0.05)
    plain_means = [module.case_probabilities(module.encoder(images))["IPF"] for images in patches]
    assert np.ptp(plain_means) > 0.1


@pytest.mark.slow
def test_a_patch_on_the_sections_edge_is_explained_by_the_features_that_scored_it(token_study, tmp_path):
    tissue = stain_texture(256, 256, colour=np.add(PINK, PURPLE) / 2)
    write_svs(tmp_path / "a.svs", np.pad(tissue, ((157, 227), (157, 227), (0, 0)), constant_values=GLASS), MPP)
    results = wsi_ipf.predict(token_study.path / "model", tmp_path / "a.svs", tmp_path / "out")
    view = wsi_ipf.Store.open(results.path / "store").view()
    edge = view.take([int(np.argmin([row.tissue for row in view.rows()]))])
    predictor = Predictor(SavedModel.open(token_study.path / "model"), "cpu")
    scored = encode(predictor.encoder, predictor.model.job.side, edge, predictor.compute)[0]
    explained = PatchAttributor(predictor, view).attribute(edge, 1, 0).features
    torch.testing.assert_close(explained, scored, atol=1e-4, rtol=1e-4)
