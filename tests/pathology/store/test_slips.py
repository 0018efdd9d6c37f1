"""Misspelt region classes, stores without patches, and unknown cases."""

import json

import pytest
from sample_data import write_small_slide, write_table

import wsi_ipf


def regions(path, *classes):
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [[[0, 0], [side, 0], [side, side], [0, side], [0, 0]]]},
            "properties": {"classification": {"name": name}},
        }
        for name, side in zip(classes, (320, 128), strict=False)
    ]
    path.write_text(json.dumps(features))
    return path


@pytest.mark.parametrize("command", ["tile", "study"])
@pytest.mark.parametrize("option", ["roi_include", "roi_exclude"])
def test_a_misspelt_region_class_is_an_error_that_lists_the_classes(command, option, tmp_path):
    roi = regions(tmp_path / "r.geojson", "Fibrosis", "Vessel")
    table = write_table(
        tmp_path / "t.csv", [(1, "IPF", write_small_slide(tmp_path / "a.svs"), roi)], ("case", "label", "path", "roi")
    )
    call, settings = wsi_ipf.tile, {option: ["Vesel"]}
    if command == "study":
        call, settings = wsi_ipf.tile_study, {"tiling": settings}
    with pytest.raises(wsi_ipf.InputError, match=r"class Vesel \(the classes are fibrosis, vessel\)"):
        call(table, tmp_path / "out", **settings)


def test_a_slide_that_joins_a_store_need_not_have_each_excluded_class(tmp_path):
    for seed, classes in enumerate([("Fibrosis", "Vessel"), ("Fibrosis",)]):
        slide, roi = write_small_slide(tmp_path / f"{seed}.svs", seed), regions(tmp_path / f"{seed}.geojson", *classes)
        store = wsi_ipf.tile(slide, tmp_path / "store", roi=roi, roi_exclude=["vessel"], size=16).store
    assert [entry.count for entry in store.entries] == [11, 12]


def test_every_command_says_why_a_store_has_no_patches(lab, tmp_path, run):
    empty, real = tmp_path / "empty", lab.root / "g-store"
    status, output = run("tile", lab.new, "-o", empty, "--size", 32, "--min-focus", 1000)
    assert (status, "has no patches" in output) == (1, True), output
    for command in (
        ("train", empty),
        ("train", real, "--pretrain", empty),
        ("gan", "train", empty),
        ("gan", "audit", empty, "--train", real),
        ("gan", "audit", lab.root / "synthetic", "--train", empty),
        ("export", empty),
        ("predict", lab.model, empty),
        ("evaluate", lab.model, empty),
    ):
        status, output = run(*command, "-o", tmp_path / command[0])
        assert (status, "12 were out of focus by --min-focus" in output) == (2, True), (command, output)


@pytest.mark.parametrize(("cases", "cause"), [("007", "takes a list"), (["7"], "no case '7'"), ([7], "no case 7")])
def test_a_view_of_unknown_cases_is_refused(cases, cause, tmp_path):
    store = wsi_ipf.tile(write_small_slide(tmp_path / "007.svs"), tmp_path / "store", size=16).store
    assert len(store.view(["007"])) == 12
    with pytest.raises(wsi_ipf.InputError, match=cause):
        store.view(cases)
