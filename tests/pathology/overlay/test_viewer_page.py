"""The viewer in a browser, on a study with a wrong call, a failed slide and a failed case."""

import io
import json
import re
import shlex
import shutil
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from sample_data import PINK, PURPLE, TINY_SETTINGS, read_rows, serve_viewer, stain_texture, write_table

import wsi_ipf
from wsi_ipf.pathology.demo.slides import write_svs

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")

MPP = 3.85
MISCALLED_CASE = "肺 4&x=1#"  # the case that is labelled NSIP and looks like IPF
SETTINGS = TINY_SETTINGS | {"arms": ["colour"], "folds": 2, "tiling": {"size": 32}, "skip_failed": True}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("lab") / "my lab's"
    rows = []
    (root / "slides").mkdir(parents=True)
    for index, case in enumerate([*(f"P{n}" for n in range(9)), MISCALLED_CASE]):
        colour = PINK if index % 2 and case != MISCALLED_CASE else PURPLE
        write_svs(root / f"slides/s{index}.svs", stain_texture(900, 700, index, colour, grain=6), MPP)
        rows.append((case, ("IPF", "NSIP")[index % 2], f"slides/s{index}.svs"))
    for case, name in (("P0", "cut"), ("Lost", "gone")):
        (root / f"slides/{name}.svs").write_text(name)
        rows.append((case, "IPF", f"slides/{name}.svs"))
    return wsi_ipf.run_study(write_table(root / "cohort.csv", rows), root / "out", **SETTINGS)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1366, "height": 650})
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    yield page
    page.close()
    assert problems == []


@pytest.fixture(scope="module")
def url(study):
    with serve_viewer(study.path) as viewer:
        yield viewer.url


def settle(page):
    expect(page.locator("#magnification")).not_to_be_empty()
    expect(page.locator("#mapped img:not(.leaflet-tile-loaded)")).to_have_count(0)


def choose(page, name):
    page.locator("#cases button", has_text=name).click()
    expect(page.locator("#title")).to_contain_text(f"slide {name}")


def picture_of(page, selector):
    return np.asarray(Image.open(io.BytesIO(page.locator(selector).screenshot())).convert("RGB")).astype(int)


def state(page):
    settle(page)
    controls = page.evaluate("() => [...document.querySelectorAll('input')].map((x) => [x.value, x.checked])")
    place = page.evaluate("() => [mapped.getCenter().lng, mapped.getCenter().lat, mapped.getZoom()]")
    outlined = page.inner_text("#jump"), page.locator(".outlined").count()
    return page.inner_text("header"), outlined, controls, page.is_visible("#plain"), [round(value) for value in place]


@pytest.mark.slow
def test_reload_back_and_a_copied_address_keep_the_case_the_place_and_the_controls(page, browser, url):
    page.goto(url)
    choose(page, "s9")
    page.check("#side-by-side")
    page.click("#lowest")
    page.fill("#opacity", "0.9")
    page.fill("#threshold", "0.25")
    page.wait_for_url(re.compile("threshold=0.25"))
    seen = state(page)
    address = page.url
    assert parse_qs(urlsplit(address).fragment)["case"] == [MISCALLED_CASE]
    page.reload()
    assert state(page) == seen
    choose(page, "s1")
    page.uncheck("#side-by-side")
    page.fill("#opacity", "0.1")
    page.go_back()
    expect(page.locator("#title")).to_contain_text("slide s9")
    assert state(page) == seen
    with browser.new_page(viewport=page.viewport_size) as colleague:
        colleague.goto(address)
        assert state(colleague) == seen
        assert colleague.evaluate("() => colours.options.opacity") == 0.9


@pytest.mark.slow
@pytest.mark.parametrize(("width", "height"), [(1366, 650), (900, 650), (390, 750), (750, 390)])
def test_the_map_has_room_and_keeps_still_on_any_screen(page, url, width, height):
    page.set_viewport_size({"width": width, "height": height})
    page.goto(url)
    settle(page)
    choose(page, "s3")  # as large as the first, so the map does not move
    settle(page)
    page.locator("#mapped").scroll_into_view_if_needed()
    box = page.locator("#mapped").bounding_box()
    assert box["height"] > height / 2
    assert box["width"] > width / 2
    assert page.evaluate("() => document.documentElement.scrollWidth") <= width
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    expect(page.locator("#pointer")).to_contain_text("Probability")
    page.locator("#highest").dispatch_event("click")
    expect(page.locator("#jump")).to_contain_text("Outlined")
    assert page.locator("#mapped").bounding_box() == box


@pytest.mark.slow
def test_a_long_drag_stops_changing_the_address_until_it_ends(page, url):
    page.goto(f"{url}#case=P2&x=450&y=350&zoom=0")
    settle(page)
    drag = "() => { for (let step = 0; step < 35; step++) mapped.panBy([3, 0], AT_ONCE); return location.hash; }"
    assert re.search(r"x=4[4-8]\d&", page.evaluate(drag))  # browsers limit how often it may change
    page.wait_for_url(re.compile("x=55"))


@pytest.mark.slow
def test_an_address_of_another_study_shows_no_patient(page, url):
    for fragment in ("case=P77", "case=P1&slide=s2"):
        page.goto(f"{url}#{fragment}")
        expect(page.locator("#message")).to_contain_text("These results have no case P")
        assert page.inner_text("#title") == ""
        assert page.locator("#mapped img").count() == 0
    page.goto(f"{url}#case=P2&x=oops&zoom=NaN&opacity=7")
    settle(page)
    expect(page.locator("#title")).to_contain_text("Case P2, slide s2")


@pytest.mark.slow
def test_failed_slides_and_cases_are_shown_and_wrong_calls_marked(page, url, study):
    page.goto(url)
    listed = page.locator("#cases button")
    expect(listed.filter(has_text="s0")).to_contain_text("1 of 2 slides scored")
    expect(listed.last).to_contain_text("not scored")
    expect(listed.filter(has_text="✗")).to_contain_text([MISCALLED_CASE])
    choose(page, "s9")
    expect(page.locator("#call")).to_have_text("The case is called IPF, and is labelled NSIP: ✗ a wrong call.")
    expect(page.locator("#model")).to_contain_text("the colour arm")
    expect(page.locator("#model")).to_contain_text("threshold is 0.5")
    choose(page, "gone")
    expect(page.locator("#message")).to_contain_text("gone.svs: cannot be read")
    assert page.locator("#mapped img").count() == 0
    expect(page.locator("#marks p").first).to_be_in_viewport(ratio=1)
    expect(page.locator("#marks")).to_contain_text("2 slides could not be scored, which leaves 1 case with no score")

    rows = {row["case"]: row for row in read_rows(study.path / "cases.csv")}
    assert [rows[case]["slides_scored"] for case in ("P0", "P1")] == ["1 of 2 slides scored", "1 of 1 slide scored"]
    assert [rows["Lost"][key] for key in ("probability", "arm", "slides_scored")] == ["", "colour", "not scored"]
    assert wsi_ipf.compare(study.path, study.path)["first"]["count"] == len(study.cases) == 10


@pytest.mark.slow
def test_a_lost_connection_leaves_the_warning_and_mends_itself(page, url):
    page.goto(f"{url}#case=P0&x=450&y=350&zoom=-2")
    settle(page)
    page.context.set_offline(True)
    page.click("#actual")
    expect(page.locator("#connection")).to_contain_text("connection to the viewer is lost")
    assert page.inner_text("#caveat") == "Only 1 of 2 slides scored."
    assert page.inner_text("#message") == ""
    page.context.set_offline(False)
    settle(page)
    expect(page.locator("#connection")).to_be_hidden()
    assert page.inner_text("#caveat") == "Only 1 of 2 slides scored."
    assert page.inner_text("#message") == ""

    page.context.set_offline(True)
    choose(page, "s3")
    expect(page.locator("#connection")).to_be_visible()
    page.context.set_offline(False)
    settle(page)
    assert page.locator("#mapped img").count() > 0


@pytest.mark.slow
def test_the_map_has_the_legends_colours_and_the_readouts_follow_the_keyboard(page, url, study):
    page.goto(f"{url}#case=P1&x=64&y=64&zoom=0")
    settle(page)
    scores = study.patches.query("slide == 's1' and y == 0").set_index("x")["probability"]
    on_map = picture_of(page, "#mapped")
    legend = picture_of(page, ".legend span")
    middle = on_map[len(on_map) // 2, on_map.shape[1] // 2]
    assert np.abs(legend[:, round(scores[0] * (legend.shape[1] - 1))] - middle).max(1).min() <= 6
    expect(page.locator("#magnification")).to_have_text("Magnification 2.6× (3.9 µm a pixel)")  # noqa: RUF001

    page.click("#mapped")
    expect(page.locator("#pointer")).to_have_text(f"Probability of IPF here: {scores[0]:.3f}")
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#pointer")).to_have_text("Not scored here")
    page.keyboard.press("m")
    red, green, _ = picture_of(page, "#mapped")[len(on_map) // 2, on_map.shape[1] // 2 + 100]
    assert red > green + 60  # the stain is back


@pytest.mark.slow
def test_a_moved_study_finds_its_renamed_slides_and_remembers_where(page, study, tmp_path):
    lab = study.path.parent
    moved = shutil.copytree(study.path, tmp_path / "it's moved" / "out")
    index = (moved / "overlays/viewer.json").read_text().replace(json.dumps(str(lab))[1:-1], "/old/disk")
    (moved / "overlays/viewer.json").write_text(index)
    (tmp_path / "archive/2026").mkdir(parents=True)
    for old, new in (("s2", "s4.svs"), ("s4", "s2.svs"), ("s6", "scan 0017.TIF")):
        shutil.copyfile(lab / f"slides/{old}.svs", tmp_path / "archive/2026" / new)

    with serve_viewer(moved) as viewer:
        page.goto(f"{viewer.url}#case=P2")
        settle(page)
        message = page.inner_text("#message")
        assert "Only a coarse overview is shown" in message
        assert shlex.split(message[message.index("wsi-ipf") :]) == ["wsi-ipf", "view", str(moved), "--slides", "FOLDER"]
    with serve_viewer(moved, slides=tmp_path / "archive"):
        pass
    with serve_viewer(moved) as viewer:
        for index in (2, 4, 6):
            page.goto(f"{viewer.url}#case=P{index}&x=450&y=350&zoom=0&map=off")
            expect(page.locator("#title")).to_contain_text(f"slide s{index}")
            settle(page)
            shown = picture_of(page, "#mapped")
            top = len(shown) // 2 - 50
            left = shown.shape[1] // 2 - 50
            expected = stain_texture(900, 700, index, PURPLE, grain=6)[300:400, 400:500]
            centre = shown[top : top + 100, left : left + 100]
            assert np.corrcoef(centre[..., 1].ravel(), expected[..., 1].ravel())[0, 1] > 0.8
            assert page.inner_text("#message") == ""


@pytest.mark.slow
def test_the_report_names_the_wrong_call_and_leads_to_the_quality_page_and_the_viewer(page, url, study):
    page.goto((study.path / "report.html").as_uri())
    expect(page.locator("#wrongly-called")).to_have_text(
        f"Called wrongly: {MISCALLED_CASE} (labelled NSIP, called IPF)."
    )
    expect(page.locator("#wrongly-called")).to_be_in_viewport()
    expect(page.locator("tr", has_text="Lost")).to_contain_text("not scored")
    page.locator(".contents a", has_text="Methods").click()
    expect(page.locator("h2", has_text="Methods")).to_be_in_viewport()
    assert "wsi-ipf view" in page.inner_text("#further")
    assert str(study.path.parent) not in page.inner_text("body")
    page.click("#further a:visible")
    expect(page.locator("h1")).to_have_text("Patch quality")

    page.goto(url)
    page.click("#pages >> text=Report")
    page.locator("tr", has_text=MISCALLED_CASE).get_by_text("view").click()
    expect(page.locator("#title")).to_contain_text(f"Case {MISCALLED_CASE}, slide s9")


@pytest.mark.slow
def test_results_of_the_first_release_show_their_calls(page, study, tmp_path):
    moved = shutil.copytree(study.path, tmp_path / "out")
    index = json.loads((moved / "overlays/viewer.json").read_text())
    kept = ("name", "case", "label", "caveat", "width", "height", "mpp", "regions", "overview_downsample", "evaluated")
    slides = [
        {key: slide[key] for key in (*kept, "patches")}
        | {"probability": slide["of_case"][0]}
        | {"file": {key: slide["file"][key] for key in ("paths", "scene", "digests", "overview")}}
        for slide in index["slides"]
    ]
    released = {"positive": "IPF", "marks": [], "colours": index["colours"], "slides": slides}
    (moved / "overlays/viewer.json").write_text(json.dumps(released))
    (moved / "metrics.json").write_text(json.dumps(study.metrics | {"warnings": ["Site predicts the label."]}))
    with serve_viewer(moved) as viewer:
        page.goto(f"{viewer.url}#slide=s9")
        expect(page.locator("#marks")).to_contain_text("Site predicts the label.")
        settle(page)
        expect(page.locator("#call")).to_have_text("The case is called IPF, and is labelled NSIP: ✗ a wrong call.")
        assert page.inner_text("#message") == ""
        picture = next(moved.glob("store/parts/*/cells.jpg"))  # its quality page did not embed them
        assert page.request.get(f"{viewer.url}{picture.relative_to(moved)}").body() == picture.read_bytes()
