"""A slide's score is what it would get alone, and a printed score never contradicts its call."""

import json
import re

import numpy as np
import pytest
from sample_data import PINK, PURPLE, TINY_SETTINGS, tissue_on_glass, write_table

import wsi_ipf
from wsi_ipf.experiment.pages import format_probability
from wsi_ipf.pathology.classifiers.kinds import FineTunedModel
from wsi_ipf.pathology.demo.slides import write_svs

HEADER = ("case", "label", "path", "age")
SETTINGS = TINY_SETTINGS | {"folds": 2, "tiling": {"size": 32}, "mil": {"epochs": 1, "min_steps": 10}}
ARMS = {
    "frozen": {"arms": ["frozen"]},
    "mil": {"arms": ["mil"]},
    "count": {"arms": ["count"]},
    "clinical+slide": {"arms": ["clinical+slide"], "covariates": ["age"]},
}


def mixed_slide(path, seed, purple, rows):
    """Of its four columns of cells, so many are purple and the others pink."""
    pixels = tissue_on_glass(400, 330, (64, 64, 256, 64 * rows), seed, PINK, grain=3)
    other = tissue_on_glass(400, 330, (64, 64, 256, 64 * rows), seed, PURPLE, grain=3)
    pixels[:, : 64 + 64 * purple] = other[:, : 64 + 64 * purple]
    write_svs(path, pixels, 7.7)
    return path


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Case c0 has a second slide."""
    root = tmp_path_factory.mktemp("mixed")
    rows = [
        (
            f"c{n}",
            ("IPF", "NSIP")[n % 2],
            mixed_slide(root / f"c{n}.svs", n, 3 - 2 * (n % 2), 2 - n % 2),
            70 - 9 * (n % 2) + n,
        )
        for n in range(4)
    ]
    rows.append(("c0", "IPF", mixed_slide(root / "second.svs", 9, 1, 1), 70))
    return write_table(root / "cohort.csv", rows, HEADER)


@pytest.mark.slow
@pytest.mark.parametrize("arm", ARMS)
def test_a_slide_gets_the_score_that_it_would_get_as_a_case(arm, cohort, tmp_path):
    studied = wsi_ipf.run_study(cohort, tmp_path / "study", **SETTINGS | ARMS[arm])
    of_cases = studied.cases[studied.cases["arm"] == arm].set_index("case")["probability"]
    of_slides = studied.slides.set_index("slide")["probability"]
    single = ["c1", "c2", "c3"]
    assert list(of_slides[single]) == pytest.approx(list(of_cases[single]), abs=1e-12)

    names = ["c0", "second"]
    model = tmp_path / "study/model"
    together = [("both", "", cohort.with_name(f"{name}.svs"), 66) for name in names]
    apart = [(name, "", cohort.with_name(f"{name}.svs"), 66) for name in names]
    slides = wsi_ipf.predict(model, write_table(tmp_path / "a.csv", together, HEADER), tmp_path / "together").slides
    alone = wsi_ipf.predict(model, write_table(tmp_path / "b.csv", apart, HEADER), tmp_path / "apart").cases
    assert list(slides["probability"]) == pytest.approx(list(alone["probability"]), abs=1e-6)
    assert list(slides["call"]) == list(alone["call"])
    index = json.loads((tmp_path / "together/overlays/viewer.json").read_text())
    assert [slide["of_slide"][0] for slide in index["slides"]] == list(slides["probability"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("score", "printed", "call"), [(0.49999999999999994, "0.500", "IPF"), (0.4998, "0.499", "NSIP")]
)
def test_a_printed_score_agrees_with_its_call(score, printed, call, lab, tmp_path, monkeypatch, run):
    probabilities = np.array([1 - score, score])
    monkeypatch.setattr(FineTunedModel, "patch_probabilities", lambda head, bag: np.tile(probabilities, (len(bag), 1)))
    monkeypatch.setattr(FineTunedModel, "bag_probabilities", lambda head, bag: probabilities)
    table = write_table(tmp_path / "t.csv", [("x", "IPF", lab.root / "new/new0.svs")])
    _, output = run("predict", lab.model, table, "-o", tmp_path / "predicted")
    assert f"x: {printed}, called {call}" in output
    assert ("not the call" in (tmp_path / "predicted/report.html").read_text()) == (call == "NSIP")
    results = wsi_ipf.evaluate(lab.model, table, tmp_path / "evaluated")
    assert results.slides["call"].item() == call
    assert re.findall(r"0\.(?:499|500)(?=</td>)", (tmp_path / "evaluated/report.html").read_text()) == [printed]


@pytest.mark.parametrize("digits", [2, 3])
def test_rounding_keeps_every_score_on_its_side_of_the_threshold(digits):
    scores = 0.5 + np.random.default_rng(0).normal(0, 10.0**-digits, 200)
    printed = np.array([float(format_probability(score, digits)) for score in scores])
    np.testing.assert_array_equal(printed >= 0.5, scores >= 0.5)
    np.testing.assert_allclose(printed, scores, atol=10.0**-digits)
