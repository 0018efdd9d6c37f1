"""Discovering clusters, and learning from their names."""

import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
import shapely
from sample_data import write_patch_cohort
from sample_findings import FINDINGS_SETTINGS, true_shares
from sklearn.metrics import adjusted_mutual_info_score

import wsi_ipf
from wsi_ipf.pathology.findings.clusters import NamedClusters
from wsi_ipf.pathology.findings.discover import find_one_case_clusters

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def discovered(studied, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clusters")
    wsi_ipf.discover_findings(studied.table, folder, clusters=8, split=4, **FINDINGS_SETTINGS)
    return folder


@pytest.fixture
def folder(discovered, tmp_path):
    return shutil.copytree(discovered, tmp_path / "clusters")


def name_clusters(folder, true_finding):
    """Name each cluster for the commonest true finding of its tiles."""
    tiles = pd.read_csv(folder / "tiles.csv")
    table = pd.read_csv(folder / "clusters.csv")
    names = tiles.apply(true_finding, axis=1).groupby(tiles["cluster"]).agg(lambda findings: findings.mode()[0])
    table.assign(name=table["cluster"].map(names)).to_csv(folder / "clusters.csv", index=False)


def test_named_clusters_teach_the_shares(studied, folder, tmp_path):
    def true_finding(tile):
        centre = (tile["x"] + tile["size"] / 2, tile["y"] + tile["size"] / 2)
        return [name for name, shape in studied.shapes[tile["case"]] if shapely.contains_xy(shape, *centre)][-1]

    name_clusters(folder, true_finding)
    results = wsi_ipf.study_findings(studied.table, tmp_path / "out", clusters=folder, **FINDINGS_SETTINGS)
    expected = [true_shares(shapes)["fibrosis"] for shapes in studied.shapes.values()]
    assert list(results.cases["fibrosis_share"]) == pytest.approx(expected, abs=0.05)
    assert "Learned from named clusters" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_the_opening_allows_for_the_tissue_of_dropped_clusters(studied, folder, tmp_path):
    def true_finding(tile):
        centre = (tile["x"] + tile["size"] / 2, tile["y"] + tile["size"] / 2)
        name = [name for name, shape in studied.shapes[tile["case"]] if shapely.contains_xy(shape, *centre)][-1]
        return "drop" if name == "fibrosis" else name

    name_clusters(folder, true_finding)
    results = wsi_ipf.study_findings(folder / "store", tmp_path / "out", clusters=folder, **FINDINGS_SETTINGS)
    truth = pd.DataFrame([true_shares(shapes) for shapes in studied.shapes.values()])
    error = 100 * max((results.cases[f"{name}_share"] - truth[name]).abs().max() for name in ("lung", "focus"))
    opening = " ".join(results.metrics["finding"])
    assert error > 20
    assert float(re.search(r"off by up to ([\d.]+)", opening)[1]) == pytest.approx(error, abs=3)  # the names err too
    assert "at most" not in opening


def test_the_command_that_discover_prints_takes_the_same_slides(studied, tmp_path, run):
    slides = [studied.slides / f"c{n}.svs" for n in (0, 5)]
    (tmp_path / "my settings.toml").write_text('pretrained = false\nbackbones = ["test_resnet"]\ntiling.size = 64')
    options = ("--clusters", 2, "--config", tmp_path / "my settings.toml")
    _, printed = run("findings", "discover", *slides, "-o", tmp_path / "clusters", *options)
    name_clusters(tmp_path / "clusters", lambda tile: f"finding {tile['cluster']}")
    command = shlex.split(re.search("Then run: wsi-ipf (.*) DIR", printed)[1])
    status, printed = run(*command, tmp_path / "out")
    assert status == 0, printed
    assert list(pd.read_csv(tmp_path / "out/cases.csv")["case"]) == ["c0", "c5"]
    assert "each count as a patient" in printed
    status, printed = run("findings", "study", *slides, "-o", tmp_path / "other")
    assert status == 2
    assert "--clusters" in printed


@pytest.mark.parametrize(
    ("tiles", "flagged"),
    [
        ([[12, 11, 0, 0], [20, 20, 30, 30]], set()),
        ([[40, 1, 0, 1], [20, 60, 60, 60]], {0}),
        ([[900, 30], [900, 70]], set()),  # a resection beside a biopsy
        ([[5], [7]], set()),
    ],
)
def test_only_a_cluster_that_is_peculiar_to_one_case_is_flagged(tiles, flagged):
    assert find_one_case_clusters(pd.DataFrame(tiles)) == flagged


def test_a_rerun_keeps_the_names_and_new_clusters_refuse_them(studied, folder):
    name_clusters(folder, lambda tile: f"finding {tile['cluster'] % 2}")
    named = (folder / "clusters.csv").read_bytes()
    wsi_ipf.discover_findings(studied.table, folder, clusters=8, split=4, **FINDINGS_SETTINGS)
    assert (folder / "clusters.csv").read_bytes() == named
    wsi_ipf.discover_findings(studied.table, folder, clusters=7, split=4, **FINDINGS_SETTINGS)
    assert (folder / "earlier-1/clusters.csv").read_bytes() == named
    (folder / "old.csv").write_bytes(named)
    with pytest.raises(wsi_ipf.InputError, match="another run"):
        NamedClusters.read(folder / "old.csv")


def test_the_table_names_merges_and_drops_as_a_spreadsheet_saves_it(folder):
    text = "\ufeffMy names\r\nName;Cluster\r\nDense fibrosis;1.0\r\ndense  fibrosis ;02\r\nlung;3\r\nDrop;4\r\n;5\r\n"
    (folder / "mine.csv").write_text(text, encoding="utf-8")
    members = NamedClusters.read(folder / "mine.csv").members
    names = dict(zip(members["cluster"], members["finding"], strict=True))
    assert names == {1: "Dense fibrosis", 2: "Dense fibrosis", 3: "lung"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [("1,\n2,", "fewer than two"), ("1,a\n2,b\n9,c", "from 1 to 8"), ("1,a\n2,b\n1,b", "listed twice")],
)
def test_a_table_that_cannot_be_meant_is_refused(folder, rows, message):
    (folder / "clusters.csv").write_text(f"cluster,name\n{rows}")
    with pytest.raises(wsi_ipf.InputError, match=message):
        NamedClusters.read(folder)


def test_ready_made_patches_get_shares_but_no_areas(tmp_path):
    table = write_patch_cohort(tmp_path / "patches", cases=4)
    wsi_ipf.discover_findings(table, tmp_path / "clusters", clusters=2, **FINDINGS_SETTINGS)
    name_clusters(tmp_path / "clusters", lambda tile: "pink" if int(tile["case"][1:]) % 2 else "purple")
    cases = wsi_ipf.study_findings(table, tmp_path / "out", clusters=tmp_path / "clusters", **FINDINGS_SETTINGS).cases
    assert list(cases["pink_share"]) == pytest.approx([0, 1, 0, 1], abs=0.02)
    assert cases["pink_mm2"].isna().all()
    predicted = wsi_ipf.predict_findings(tmp_path / "out/model", table, tmp_path / "mapped").cases
    assert list(predicted["pink_share"]) == pytest.approx([0, 1, 0, 1], abs=0.02)
    assert set(predicted["far_from_training"]) == {"no"}


def test_clusters_of_real_lung_do_not_follow_the_tiles_place_in_their_patch(shared_data, downloadable, tmp_path):
    downloadable("dinov2-s", 224)
    slide = shared_data / "slides/lung-overview.jpg"
    tiles = wsi_ipf.discover_findings(slide, tmp_path, clusters=8, mpp=4).tables["tiles"]
    column, row = (np.rint(tiles[axis] / tiles["size"]).astype(int) % 2 for axis in "xy")
    assert adjusted_mutual_info_score(2 * row + column, tiles["cluster"]) < 0.05
