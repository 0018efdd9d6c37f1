"""Exports and the viewer, on slides with a marked cell at each end of the diagonal."""

import http.client
import io
import json
import re
import shutil
from urllib.parse import urlsplit

import numpy as np
import pytest
import tiffslide
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from sample_data import (
    PINK,
    PURPLE,
    TINY_SETTINGS,
    area_average,
    psnr,
    read_rows,
    serve_viewer,
    stain_texture,
    write_slide_cohort,
    write_table,
)
from sample_slides import downsample_image, write_czi, write_dicom_slide, write_ome_tiff, write_scn

import wsi_ipf
from wsi_ipf.core.digests import sampled_file_digest
from wsi_ipf.pathology.demo.slides import write_svs
from wsi_ipf.pathology.overlay import figures
from wsi_ipf.workflow.artifacts import write_manifest

CELL = 128
MPP = 3.85
PIXELS = stain_texture(1603, 1100, colour=PINK, grain=6)
MARKED = {(128, 128), (1408, 896)}  # the second is the last cell of the grid
GRID_END = (1536, 1024)  # the strips beyond are mapped from patches that overlap the second mark
for x, y in MARKED:
    PIXELS[y : y + CELL, x : x + CELL] = stain_texture(CELL, CELL, colour=PURPLE, grain=6)
SCENES = {2: (0, 0, 700, 1100), 5: (860, 200, 743, 900)}


def svs(folder):
    write_svs(folder / "a.svs", PIXELS, MPP)
    return folder / "a.svs"


def two_scenes(folder):
    parts = {n: (x - 9000, y + 55, PIXELS[y : y + h, x : x + w]) for n, (x, y, w, h) in SCENES.items()}
    return write_czi(folder / "a.czi", parts, MPP)


def with_bounds(folder):
    return write_scn(folder / "a.scn", PIXELS[:, :1600], MPP, (1002, 517))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("model")
    wsi_ipf.tile(write_slide_cohort(root, 4), root / "store", size=32)
    return wsi_ipf.train(root / "store", root / "model", **TINY_SETTINGS).path


@pytest.fixture(scope="module", params=[svs, two_scenes, with_bounds])
def predicted(request, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("predicted")
    slide = request.param(folder)
    return slide, wsi_ipf.predict(model, slide, folder / "out")


def yellow(rgb):
    return (rgb[..., 0] > 150) & (rgb[..., 1] > 150) & (rgb[..., 2] < 130)


def assert_marked(mask, downsample):
    """Each marked cell's edges are within a pixel of the truth, and nothing else is marked."""
    rows, columns = np.nonzero(mask[: round(GRID_END[1] / downsample), : round(GRID_END[0] / downsample)])
    for (x, y), in_half in zip(sorted(MARKED), (rows * downsample < 500, rows * downsample >= 500), strict=True):
        edges = [columns[in_half].min(), columns[in_half].max() + 1, rows[in_half].min(), rows[in_half].max() + 1]
        assert edges == pytest.approx(np.array([x, x + CELL, y, y + CELL]) / downsample, abs=1)


@pytest.mark.slow
def test_the_ome_tiff_is_a_pyramid_with_the_marks_in_place(predicted, monkeypatch):
    # zarr 3.5 asks for parts of chunks, which the tifffile under tiffslide cannot give.
    monkeypatch.setattr("zarr.core.codec_pipeline.BatchedCodecPipeline.supports_partial_decode", False)
    path = predicted[1].path / "overlays/a.ome.tif"
    with tiffslide.TiffSlide(path) as reader:
        microns = float(re.search(r'PhysicalSizeX="([\d.]+)"', reader.ts_tifffile.ome_metadata)[1])
        assert reader.level_count > 1
        for level, size in enumerate(reader.level_dimensions):
            assert_marked(yellow(reader.read_region((0, 0), level, size, as_array=True)), microns / MPP * 2**level)
    alpha = np.asarray(Image.open(path))[..., 3]
    scanned = sum(w * h for _, _, w, h in SCENES.values()) if predicted[0].suffix == ".czi" else PIXELS[..., 0].size
    assert np.count_nonzero(alpha) * (microns / MPP) ** 2 == pytest.approx(scanned, rel=0.01)


@pytest.mark.slow
def test_the_figure_has_the_marks_in_place(predicted, model, tmp_path, monkeypatch):
    created = []
    new_figure = figures.new_figure

    def record_figure(*size):
        created.append(new_figure(*size))
        return created[-1]

    monkeypatch.setattr(figures, "new_figure", record_figure)
    wsi_ipf.predict(model, predicted[0], tmp_path)
    picture = np.asarray(Image.open(tmp_path / "overlays/a.png").convert("RGB")).astype(int)
    left, bottom, width, height = np.multiply(created[0].axes[1].get_position().bounds, picture.shape[1::-1] * 2)
    top = len(picture) - bottom - height
    panel = picture[round(top) : round(top + height), round(left) : round(left + width)]
    panel = panel[: round(height * GRID_END[1] / 1100), : round(width * GRID_END[0] / 1600)]
    rows, columns = np.nonzero(panel[..., 0] - panel[..., 2] > 60)
    expected = np.array([128 / 1600, 1536 / 1600, 128 / 1100, 1024 / 1100]) * [width, width, height, height]
    assert [columns.min(), columns.max() + 1, rows.min(), rows.max() + 1] == pytest.approx(expected, abs=width / 400)


@pytest.mark.slow
def test_geojson_holds_the_scores_and_reads_back_as_the_positive_patches(predicted, tmp_path):
    slide, results = predicted
    files = {f"a.scene-{n}.geojson": (n, *box[:2]) for n, box in SCENES.items()}
    exported = {}
    read_back = set()
    for name, (scene, left, top) in (files if slide.suffix == ".czi" else {"a.geojson": (None, 0, 0)}).items():
        path = results.path / "overlays" / name
        features = json.loads(path.read_text())["features"]
        for feature in (feature for feature in features if feature["properties"]["objectType"] == "tile"):
            x, y = feature["geometry"]["coordinates"][0][0]
            exported[x + left, y + top] = feature["properties"]["measurements"]["probability"]
        store = wsi_ipf.tile(slide, tmp_path / name, roi=path, scene=scene, size=32).store
        read_back |= {(row.x, row.y) for row in store.view().rows()}
    written = read_rows(results.path / "patches.csv")
    assert exported == {(int(row["x"]), int(row["y"])): float(row["probability"]) for row in written}
    assert {place for place, probability in exported.items() if probability >= 0.5} == MARKED
    assert read_back == MARKED


@pytest.mark.slow
def test_overlap_smooths_the_map_and_changes_no_score(model, tmp_path):
    plain, smooth = (wsi_ipf.predict(model, svs(tmp_path), tmp_path / str(x), overlap=x) for x in (0, 0.5))
    for name in ("cases.csv", "patches.csv", "overlays/a.geojson"):
        assert (plain.path / name).read_bytes() == (smooth.path / name).read_bytes()
    beside_a_mark = [np.asarray(Image.open(x.path / "overlays/a.ome.tif"))[40, 68, 1] for x in (plain, smooth)]
    assert beside_a_mark[1] > beside_a_mark[0]


def get(viewer, route, secret=None, **headers):
    connection = http.client.HTTPConnection(*viewer.server_address)
    connection.request("GET", (urlsplit(viewer.url).path if secret is None else secret) + route, headers=headers)
    response = connection.getresponse()
    return response.status, response.read()


@pytest.mark.slow
@pytest.mark.parametrize(("reduction", "column", "row"), [(0, 5, 3), (1, 2, 1), (2, 0, 0)])
def test_the_viewers_tiles_are_the_slides_pixels(predicted, reduction, column, row):
    with serve_viewer(predicted[1].path) as viewer:
        tile = np.asarray(Image.open(io.BytesIO(get(viewer, f"slides/0/{reduction}/{column}/{row}.jpg")[1])))
    x = column * 256 << reduction
    y = row * 256 << reduction
    side = 160 << reduction
    assert psnr(tile[:160, :160], area_average(PIXELS[y : y + side, x : x + side], 160, 160)) > 27


@pytest.mark.slow
def test_the_viewer_serves_only_its_slides_and_only_to_its_owner(predicted):
    with serve_viewer(predicted[1].path) as viewer:
        assert viewer.server_address[0] == "127.0.0.1"
        assert get(viewer, "cases", Host="localhost:9")[0] == 200
        refused = [get(viewer, "cases", secret) for secret in ("/", "//", "/wrong/")]
        refused += [get(viewer, "cases", Host="elsewhere.example")]
        refused += [
            get(viewer, route) for route in ("../cases.csv", "manifest.json", "slides/1", "slides/0/0/99/0.jpg")
        ]
        assert {status for status, _ in refused} == {404}
        assert str(predicted[0].parent).encode() not in get(viewer, "slides/0")[1] + get(viewer, "cases")[1]


def test_the_viewer_prints_a_summary_without_its_secret(tmp_path):
    write_manifest(tmp_path, "prediction", "key")
    (tmp_path / "overlays").mkdir()
    (tmp_path / "overlays/viewer.json").write_text(json.dumps({"marks": [], "slides": [{}] * 1200}))
    with wsi_ipf.Viewer(tmp_path) as viewer:
        assert repr(viewer) == f"Viewer({str(tmp_path)!r}, 1,200 slides, port {viewer.server_port})"


@pytest.mark.slow
def test_a_moved_slide_is_asked_for_and_another_is_not_taken_for_it(model, tmp_path):
    wsi_ipf.predict(model, svs(tmp_path), tmp_path / "out")
    (tmp_path / "archive/2026").mkdir(parents=True)
    shutil.move(tmp_path / "a.svs", tmp_path / "archive/2026")
    with serve_viewer(tmp_path / "out") as viewer:
        assert re.search(b"no longer there.*--slides", get(viewer, "slides/0")[1])
        write_svs(tmp_path / "a.svs", PIXELS[::-1], MPP)
        assert b"not the slide that was scored" in get(viewer, "slides/0")[1]
        assert get(viewer, "slides/0/0/0/0.jpg")[0] == 409
    with serve_viewer(tmp_path / "out", slides=tmp_path / "archive") as viewer:
        assert get(viewer, "slides/0/0/0/0.jpg")[0] == 200
        write_svs(tmp_path / "archive/2026/a.svs", PIXELS[::-1], MPP)  # while it is open
        assert b"not the slide that was scored" in get(viewer, "slides/0")[1]


@pytest.mark.slow
def test_a_renamed_dicom_folder_is_found_but_not_without_its_finest_level(model, tmp_path):
    (tmp_path / "series").mkdir()
    for step in (1, 2):
        write_dicom_slide(tmp_path / f"series/{step}.dcm", downsample_image(PIXELS[:512, :512], step), MPP * step)
    wsi_ipf.predict(model, write_table(tmp_path / "t.csv", [("P1", "series")], ("case", "path")), tmp_path / "out")
    (tmp_path / "series").rename(tmp_path / "renamed")
    with serve_viewer(tmp_path / "out") as viewer:
        assert json.loads(get(viewer, "slides/0")[1])["problem"] is None
        (tmp_path / "renamed/1.dcm").unlink()
        assert b"Only a coarse overview" in get(viewer, "slides/0")[1]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser(model, tmp_path):
    write_svs(tmp_path / "b.svs", stain_texture(700, 500, colour=PURPLE, grain=6), MPP)
    table = write_table(tmp_path / "t.csv", [("<i>marked", "", two_scenes(tmp_path)), ("dense", "IPF", "b.svs")])
    patches = wsi_ipf.predict(model, table, tmp_path / "out").patches.query("slide == 'a'")["probability"]
    with serve_viewer(tmp_path / "out") as viewer, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page()
        problems = []
        requested = []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text) if message.type == "error" else None)
        page.on("request", lambda request: requested.append(request.url))
        page.goto(viewer.url)
        expect(page.locator("#cases button")).to_contain_text(["dense", "<i>marked"])
        page.locator("#cases button").nth(1).click()
        expect(page.locator("#mapped img[src^='slides/0/1/']").first).to_be_visible()
        page.locator("#mapped .leaflet-control-zoom-in").click()
        expect(page.locator("#mapped img[src^='slides/0/0/']").first).to_be_attached()

        def centre():
            page.wait_for_function("() => [...document.images].every((image) => image.complete)")
            picture = np.asarray(Image.open(io.BytesIO(page.locator("#mapped").screenshot())).convert("RGB"))
            return picture[len(picture) // 2, picture.shape[1] // 2].astype(int)

        for button, probability in (("#lowest", patches.min()), ("#highest", patches.max())):
            page.click(button)
            expect(page.locator("#jump")).to_contain_text(f"{probability:.3f}")
        page.hover("#mapped")  # the lowest patch's centre lies between the scenes, which the map leaves out
        expect(page.locator("#pointer")).to_have_text(f"Probability of IPF here: {patches.max():.3f}")
        expect(page.locator("#mapped .scale")).to_have_text("200 µm")
        assert page.locator("#mapped .scale").bounding_box()["width"] == pytest.approx(2 * 200 / MPP, abs=1)
        page.fill("#opacity", "1")
        assert yellow(centre())
        page.fill("#threshold", "1")
        assert centre()[2] > centre()[1]  # the purple tissue shows through
        page.check("#side-by-side")
        expect(page.locator("#plain img").first).to_be_attached()
        assert page.evaluate("() => plain.getCenter().equals(mapped.getCenter(), 1)")
        browser.close()
    assert problems == []
    assert [url for url in requested if not url.startswith((viewer.url, "data:"))] == []


@pytest.mark.slow
def test_a_released_map_of_an_ome_file_lies_on_its_largest_image(model, tmp_path):
    """The first release read that image alone, and knew it by the file."""
    results = wsi_ipf.predict(model, svs(tmp_path), tmp_path / "out")
    ome = tmp_path / "a.ome.tif"
    write_ome_tiff(ome, [("small", PIXELS[::-1, :500], MPP), ("large", PIXELS, MPP)])
    index = json.loads((results.path / "overlays/viewer.json").read_text())
    index["slides"][0]["file"] = {
        "paths": [str(ome)],
        "scene": None,
        "digests": [sampled_file_digest(ome)],
        "overview": "none",
    }
    (results.path / "overlays/viewer.json").write_text(json.dumps(index))
    with serve_viewer(results.path) as viewer:
        tile = np.asarray(Image.open(io.BytesIO(get(viewer, "slides/0/0/2/1.jpg")[1])))
    assert psnr(tile, PIXELS[256:512, 512:768]) > 27
