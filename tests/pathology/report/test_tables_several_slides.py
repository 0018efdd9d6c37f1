"""Patients with several slides, and with labels that share a class."""

import json

import pytest
from matplotlib.figure import Figure
from sample_data import PINK, PURPLE, TINY_SETTINGS, read_rows, write_slide_cohort, write_small_slide, write_table

import wsi_ipf

pytestmark = pytest.mark.slow

PATIENTS = {"mixed": ("IPF", [PURPLE, PINK, PINK]), "alike": ("NSIP", [PINK, PINK]), "single": ("COP", [PURPLE])}


def patients(folder):
    return [
        (case, label, write_small_slide(folder / f"{case}-{number}.svs", [9, len(case), ord(case[0]), number], colour))
        for case, (label, colours) in PATIENTS.items()
        for number, colour in enumerate(colours)
    ]


def test_predict_scores_each_slide_as_it_would_alone_and_flags_the_case(lab, tmp_path, monkeypatch, run):
    titles = []
    suptitle = Figure.suptitle

    def record_title(figure, text):
        titles.append(text)
        return suptitle(figure, text)

    monkeypatch.setattr(Figure, "suptitle", record_title)
    status, output = run(
        "predict", lab.model, write_table(tmp_path / "t.csv", patients(tmp_path)), "-o", tmp_path / "out"
    )
    assert status == 0, output
    slides = {row["slide"]: row for row in read_rows(tmp_path / "out/slides.csv")}
    cases = {row["case"]: row for row in read_rows(tmp_path / "out/cases.csv")}
    assert list(slides["mixed-0"])[:4] == ["case", "slide", "probability", "patches"]
    assert {case: row["slides_disagree"] for case, row in cases.items()} == {
        "mixed": "yes",
        "alike": "no",
        "single": "no",
    }
    assert output.count("slides of this case disagree") == 1, output

    slide_scores = [float(slides[f"mixed-{n}"]["probability"]) for n in range(3)]
    of_case = float(cases["mixed"]["probability"])
    assert slide_scores[0] > 0.5 > of_case
    assert of_case == pytest.approx(sum(slide_scores) / 3)
    (title,) = (title for title in titles if "slide mixed-0" in title)
    assert f"Slide probability {slide_scores[0]:.2f}, case probability {of_case:.2f}" in title
    shown = {
        slide["name"]: slide for slide in json.loads((tmp_path / "out/overlays/viewer.json").read_text())["slides"]
    }
    assert shown["mixed-0"]["of_slide"] + shown["mixed-0"]["of_case"] == pytest.approx([slide_scores[0], of_case])
    alone = wsi_ipf.predict(lab.model, tmp_path / "mixed-0.svs", tmp_path / "alone")
    assert alone.cases["probability"].item() == pytest.approx(slide_scores[0], abs=1e-5)


def test_an_evaluation_flags_them_and_counts_each_labels_calls(lab, tmp_path):
    table = write_table(tmp_path / "t.csv", patients(tmp_path))
    results = wsi_ipf.evaluate(lab.model, table, tmp_path / "out", negative=("COP",))
    assert len(read_rows(tmp_path / "out/slides.csv")) == 6
    assert any("In 1 case, the slides disagree" in warning for warning in results.metrics["warnings"])
    by_label = results.metrics["results"][0]["case"]["by_label"]
    assert {label: calls["called_positive"] for label, calls in by_label.items()} == {"IPF": 0, "COP": 1, "NSIP": 0}
    report = (tmp_path / "out/report.html").read_text()
    assert report.count("they disagree") == 1
    assert "How often each label is called IPF" in report


def test_a_study_lists_each_models_slides_and_names_no_case_on_the_card(tmp_path):
    rows = [(*row.values(),) for row in read_rows(write_slide_cohort(tmp_path, 4))] + patients(tmp_path)[:3]
    settings = TINY_SETTINGS | {"arms": ["real", "count"], "folds": 2, "repeats": 2, "tiling": {"size": 32}}
    results = wsi_ipf.run_study(write_table(tmp_path / "t.csv", rows), tmp_path / "out", **settings)
    means = results.patches.groupby(["slide", "repeat"])["probability"].mean().to_dict()
    assert results.slides.set_index(["slide", "repeat"])["probability"].to_dict() == pytest.approx(means)
    assert len(read_rows(tmp_path / "out/slides.csv")) == 14
    assert set(results.cases.query("slides_disagree == 'yes'")["case"]) == {"mixed"}
    card = (tmp_path / "out/model/model_card.html").read_text()
    assert "slides disagree" in card
    assert "mixed" not in card
