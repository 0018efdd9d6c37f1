"""What the viewer serves of each kind of result, and the names that are typed on the page of clusters."""

import http.client
import json
import shutil
from html.parser import HTMLParser
from types import SimpleNamespace
from urllib.parse import urldefrag, urljoin, urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright
from sample_data import read_rows, serve_viewer
from sample_findings import FINDINGS_SETTINGS, write_outlined_cohort, write_outlined_table

import wsi_ipf
from wsi_ipf.core.progress import Terminal
from wsi_ipf.pathology.findings.clusters import NamedClusters
from wsi_ipf.workflow.artifacts import write_manifest
from wsi_ipf.workflow.folders import hold_lock

pytestmark = pytest.mark.slow

SETTINGS = FINDINGS_SETTINGS | {"drawn": True}
RESULTS = ("study", "prediction", "evaluation", "findings", "mapped", "clusters")


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A folder with each of the `RESULTS`, of which the evaluation's store lies outside its folder."""
    root = tmp_path_factory.mktemp("lab")
    _, shapes = write_outlined_cohort(root / "slides")
    labels = ["IPF", "NSIP"] * 2
    table = write_outlined_table(root / "slides/old.csv", dict(list(shapes.items())[:4]), 4, labels)
    new = write_outlined_table(root / "slides/new.csv", dict(list(shapes.items())[4:]), 0, labels)
    wsi_ipf.run_study(table, root / "study", arms=["colour"], **SETTINGS)
    wsi_ipf.predict(root / "study/model", new, root / "prediction")
    wsi_ipf.evaluate(root / "study/model", root / "prediction/store", root / "evaluation", different_patients=True)
    wsi_ipf.study_findings(root / "slides/old.csv", root / "findings", **SETTINGS)
    wsi_ipf.predict_findings(root / "findings/model", root / "prediction/store", root / "mapped")
    wsi_ipf.discover_findings(root / "findings/store", root / "clusters", clusters=3, **SETTINGS)
    return root


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])


def request(viewer, route, body=None, **headers):
    connection = http.client.HTTPConnection(*viewer.server_address)
    connection.request("GET" if body is None else "POST", urlsplit(urljoin(viewer.url, route)).path, body, headers)
    response = connection.getresponse()
    return SimpleNamespace(status=response.status, body=response.read(), type=response.headers["Content-Type"])


class PageLinks(HTMLParser):
    """The addresses that a page links to or loads, and its anchors."""

    def __init__(self, page):
        super().__init__()
        self.links = []
        self.anchors = set()
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.links += [value for name, value in attributes if name in ("href", "src") and ":" not in value]
        self.anchors |= {value for name, value in attributes if name == "id"}


@pytest.mark.parametrize("result", RESULTS)
def test_every_link_of_every_served_page_leads_somewhere(lab, result):
    with serve_viewer(lab / result) as viewer:
        pages = json.loads(request(viewer, "cases").body)["pages"]
        pending = [viewer.url, *(urljoin(viewer.url, page) for page in pages.values())]
        anchors = {}
        for link in pending:
            address, anchor = urldefrag(link)
            if address not in anchors:
                response = request(viewer, address)
                assert response.status == 200, address
                page = PageLinks(response.body.decode() if response.type.startswith("text/html") else "")
                anchors[address] = page.anchors
                pending += [urljoin(address, target) for target in page.links]
            if anchor and "=" not in anchor:  # the viewer's own fragments name a case
                assert anchor in anchors[address], link
        reached = {address.removeprefix(viewer.url) for address in anchors}
    expected = {"names.js"} if result == "clusters" else {"report.html", "slides.csv", "store/quality.html"}
    assert expected <= reached
    assert ("model/model_card.html" in reached) == (result == "study")


def test_files_that_no_page_links_to_are_not_served(lab):
    (lab / "study/private.csv").write_text("case,name")
    with serve_viewer(lab / "study") as viewer:
        routes = ("private.csv", "run.log", "model/manifest.json", "overlays/viewer.json", "%2E%2E/slides/old.csv")
        assert {request(viewer, route).status for route in routes} == {404}
        assert request(viewer, "names", b"{}", Origin=urljoin(viewer.url, "/")[:-1]).status == 404


@pytest.mark.parametrize("result", ["prediction", "evaluation", "mapped"])
def test_new_slides_are_not_called_drawn_because_the_models_were(lab, result):
    with serve_viewer(lab / result) as viewer:
        for route in ("cases", "report.html", "cases.csv"):
            text = request(viewer, route).body.decode()
            assert "Trained on drawn slides" in text
            assert "Drawn slides" not in text


def test_slides_are_sought_in_folders_with_a_manifest_and_the_outcome_is_said(lab, tmp_path, capsys):
    slides = tmp_path / "slides"
    slides.mkdir()
    for name in ("c4.svs", "c5.svs"):
        shutil.copyfile(lab / "slides" / name, slides / name)
    wsi_ipf.predict(lab / "study/model", slides, tmp_path / "out")
    (tmp_path / "archive").mkdir()
    slides = slides.rename(tmp_path / "archive/demo")
    write_manifest(slides, "drawn cohort", "key")
    (tmp_path / "empty").mkdir()
    for folder, said in (("empty", "Found none of 2 slides. No file in"), ("archive", "Found 2 of 2 slides.")):
        wsi_ipf.Viewer(tmp_path / "out", slides=tmp_path / folder, reporter=Terminal()).server_close()
        assert said in "".join(capsys.readouterr())


def test_an_open_page_follows_a_rerun_and_never_mixes_two_runs(lab, browser, tmp_path):
    out = tmp_path / "out"
    wsi_ipf.predict(lab / "study/model", lab / "slides/c4.svs", out)
    with serve_viewer(out) as viewer, browser.new_page() as page:
        page.goto(viewer.url)
        expect(page.locator("#mapped img").first).to_be_visible()
        earlier_tile = viewer.url + page.locator("#mapped img").first.get_attribute("src")
        wsi_ipf.predict(lab / "study/model", lab / "slides/c5.svs", out)
        assert page.request.get(earlier_tile).status == 410
        expect(page.locator("#cases button")).to_contain_text(["c5"], timeout=20_000)
        expect(page.locator("#message")).to_contain_text("These results have no case c4")

        (out / "overlays").rename(out / "aside")  # as a study does before its store changes
        expect(page.locator("#connection")).to_contain_text("no results now", timeout=20_000)
        expect(page.locator("#cases button")).to_have_count(0)
        (out / "aside").rename(out / "overlays")
        expect(page.locator("#cases button")).to_contain_text(["c5"], timeout=20_000)


@pytest.fixture
def clusters(lab, tmp_path):
    return shutil.copytree(lab / "clusters", tmp_path / "clusters")


def post_name(viewer, fields, route="names", **headers):
    run = json.loads(request(viewer, "names").body)["run"]
    body = json.dumps({"run": run, "cluster": 1, "name": "lung"} | fields)
    return request(viewer, route, body, **{"Origin": urljoin(viewer.url, "/")[:-1]} | headers)


def test_names_typed_on_the_page_are_those_that_the_command_reads(clusters, browser):
    names = {1: "=1+1", 2: '<img src=x>, "肺"'}
    with serve_viewer(clusters) as viewer, browser.new_page() as page:
        page.goto(viewer.url)
        for cluster, name in names.items():
            page.get_by_label(f"Name of cluster {cluster}").press_sequentially(name)
        expect(page.locator("output")).to_have_text(["Saved.", "Saved.", ""])
        page.reload()
        expect(page.get_by_label("Name of cluster 2")).to_have_value(names[2])
        with hold_lock(clusters / ".lock", clusters):
            page.get_by_label("Name of cluster 3").fill("lost")
            expect(page.locator("output").last).to_contain_text("Not saved")
    members = NamedClusters.read(clusters).members
    assert dict(zip(members["cluster"], members["finding"], strict=True)) == names
    assert read_rows(clusters / "clusters.csv")[0]["name"] == "'=1+1"
    assert not list(clusters.glob("*yours*"))


def test_a_name_that_is_refused_changes_nothing(clusters):
    before = (clusters / "clusters.csv").read_bytes()
    with serve_viewer(clusters) as viewer:
        assert post_name(viewer, {}, "/wrong/names").status == 404
        assert post_name(viewer, {}, Host="elsewhere.example", Origin="http://elsewhere.example").status == 404
        for origin in ("", "null", "http://elsewhere.example", f"http://127.0.0.1:{viewer.server_port + 1}"):
            assert post_name(viewer, {}, Origin=origin).status == 403
        assert request(viewer, "names", b"", **{"Content-Length": "5000"}).status == 413
        for fields in ({"cluster": "1"}, {"name": None}, {"name": "\ud800"}, {"path": "other.csv"}):
            assert post_name(viewer, fields).status == 400
        for fields in ({"name": "a\nb"}, {"name": "x" * 101}, {"name": "#REF!"}, {"cluster": 9}, {"run": "run-0"}):
            assert post_name(viewer, fields).status == 409
    assert (clusters / "clusters.csv").read_bytes() == before


def test_a_table_from_a_spreadsheet_loses_nothing(clusters):
    table = b"My names\r\ncluster;name;Notes\r\n1;;ask Dr K\r\n2.0;fibrosis;\r\n"
    (clusters / "clusters.csv").write_bytes(table)
    with serve_viewer(clusters) as viewer:
        assert json.loads(request(viewer, "names").body)["names"] == {"1": "", "2": "fibrosis"}
        for name in ("lun", "lung"):
            assert post_name(viewer, {"name": name}).status == 200
    rows = read_rows(clusters / "clusters.csv")
    assert [[row["name"], row["Notes"]] for row in rows] == [["lung", "ask Dr K"], ["fibrosis", ""]]
    assert [copy.read_bytes() for copy in clusters.glob("*yours*")] == [table]
