"""Without a GPU, `standard` leaves out the arms that train networks, unless they are named."""

import pytest
from sample_data import TINY_SETTINGS, write_patch_cohort

import wsi_ipf
from wsi_ipf.pathology.study.recipe import arms_to_leave_out
from wsi_ipf.pathology.study.request import StudyRequest
from wsi_ipf.workflow.machines import Machines

NETWORK_ARMS = ("real", "gan", "real-long")
SMALL = TINY_SETTINGS | {
    "preset": "standard",
    "folds": 2,
    "audit": False,
    "tiling": {"size": 32},
    "generator": {"resolution": 8, "max_channels": 8, "images": 16},
    "finetune": {"epochs": 1, "min_steps": 1, "batch": 8},
    "devices": ["cpu"],
}


def arms_of(results):
    return {run["arm"] for run in results.metrics["results"]}


def left_out(folder, machines=None, **arguments):
    request = StudyRequest.from_arguments(folder / "cohort.csv", folder / "out", arguments)
    return arms_to_leave_out(request.needing_gpu, machines or Machines(), request.output)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, NETWORK_ARMS),
        ({"covariates": ["age"]}, NETWORK_ARMS),
        ({"arms": ["real", "gan"]}, ()),
        ({"primary": "real"}, ("gan", "real-long")),
        ({"primary": "gan"}, ()),
        ({"comparison": ["real-long", "frozen"]}, ("real", "gan")),
        ({"synthetic": "received"}, NETWORK_ARMS),
        ({"generator": {"model": "projected"}}, ()),
        ({"generator": {"model": None}}, NETWORK_ARMS),
        ({"preset": "quick"}, ()),
        ({"preset": "paper"}, ()),
    ],
)
def test_an_arm_that_is_named_stays(tmp_path, arguments, expected):
    assert left_out(tmp_path, **arguments) == expected


@pytest.mark.parametrize("line", ['arms = ["real"]', 'primary = "gan"', 'generator.model = "stylegan"'])
def test_a_settings_file_names_arms_too(tmp_path, line):
    (tmp_path / "study.toml").write_text(line)
    assert left_out(tmp_path, config=tmp_path / "study.toml") == ()


@pytest.mark.parametrize("machines", [Machines(("cuda:0",)), Machines(("cuda:0", "cpu")), Machines(scheduler="name")])
def test_a_gpu_or_a_cluster_runs_every_arm(tmp_path, machines):
    assert left_out(tmp_path, machines) == ()


@pytest.mark.parametrize(
    "settings", [{}, {"primary": "real"}, {"arms": ["real", "frozen"]}, {"generator": {"model": "projected"}}]
)
def test_the_printed_settings_name_no_more_than_their_options_did(tmp_path, settings):
    (tmp_path / "study.toml").write_text(wsi_ipf.settings_file(**settings), encoding="utf-8")
    assert left_out(tmp_path, config=tmp_path / "study.toml") == left_out(tmp_path, **settings)


@pytest.mark.slow
def test_the_arms_are_left_out_in_so_many_words_and_can_be_added_later(tmp_path):
    table = write_patch_cohort(tmp_path, 4)
    out = tmp_path / "out"
    first = wsi_ipf.run_study(table, out, **SMALL)
    assert arms_of(first) == {"frozen", "colour", "count"}
    assert first.metrics["arms_left_out"] == list(NETWORK_ARMS)
    for name in ("run.log", "report.html"):
        assert "--arms real,gan,real-long,colour,count,frozen" in (out / name).read_text()
    assert "--arms" not in (out / "model/model_card.html").read_text()

    assert wsi_ipf.run_study(table, out, **SMALL).metrics["finding"] == first.metrics["finding"]

    whole = wsi_ipf.run_study(table, out, **SMALL, arms=[*NETWORK_ARMS, "colour", "count", "frozen"])
    assert "primary-changed" not in whole.caveat_keys
    report = (out / "report.html").read_bytes()
    assert arms_of(wsi_ipf.run_study(table, out, **SMALL)) == arms_of(whole)
    assert (out / "report.html").read_bytes() == report
    (out / "manifest.json").unlink()
    assert left_out(tmp_path) == ()
