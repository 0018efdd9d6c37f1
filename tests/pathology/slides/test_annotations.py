"""Annotation files from QuPath, ASAP, ImageScope, HALO, NDP.view and ZEN, read as one ROI."""

import json
import math
from xml.etree import ElementTree

import numpy as np
import pytest
import shapely
from sample_data import write_small_slide

from wsi_ipf.core.errors import SlideError
from wsi_ipf.pathology.slides.annotations import AnnotationFrame, read_embedded_roi, read_roi

FRAME = AnnotationFrame(1000, 800)
BOUNDED = AnnotationFrame(1000, 800, bounds_origin=(5000, 7000))
NDPI = AnnotationFrame(1000, 800, mpp=0.5, centre_offset_nm=(2_000_000, -1_000_000))
LARGE = AnnotationFrame(120_000, 120_000)
LEFT_SCENE = (0, 0, 300, 300)
RIGHT_SCENE = (600, 400, 400, 400)


def two_scenes(scene=None):
    return AnnotationFrame(1000, 800, scenes=(LEFT_SCENE, RIGHT_SCENE), scene=scene)


@pytest.fixture
def read(tmp_path):
    """Return a function that reads an ROI from XML as text, or from GeoJSON as bytes or as Python objects."""

    def write_and_read(content, frame=FRAME, suffix=None, **classes):
        default_suffix = ".xml" if isinstance(content, str) else ".geojson"
        path = tmp_path / f"drawn{suffix or default_suffix}"
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        shape = read_roi(path, frame, **classes)
        assert shape.is_valid
        assert shape.geom_type in ("Polygon", "MultiPolygon")
        return shape

    return write_and_read


def square(x, y, side):
    return [(x, y), (x + side, y), (x + side, y + side), (x, y + side)]


def polygon(*rings):
    return {"type": "Polygon", "coordinates": rings}


def feature(geometry, label=None, **properties):
    classification = {"classification": {"name": label}} if label else {}
    return {"type": "Feature", "geometry": geometry, "properties": classification | properties}


def to_xml(**values):
    """Return an XML element for each keyword, with the value as its content."""
    return "".join(f"<{name}>{value}</{name}>" for name, value in values.items())


def asap_shape(kind, vertices, group="None"):
    nodes = [f'<Coordinate Order="{order}" X="{x}" Y="{y}"/>' for order, (x, y) in enumerate(vertices)]
    shuffled = "".join(nodes[::2] + nodes[1::2])
    return f'<Annotation Type="{kind}" PartOfGroup="{group}">{to_xml(Coordinates=shuffled)}</Annotation>'


def asap(*shapes, groups=""):
    return to_xml(ASAP_Annotations=to_xml(Annotations="".join(shapes), AnnotationGroups=groups))


def aperio_shape(kind, vertices, negative=0, text=""):
    nodes = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in vertices)
    return f'<Region Type="{kind}" NegativeROA="{negative}" Text="{text}">{to_xml(Vertices=nodes)}</Region>'


def aperio(*layers):
    return to_xml(Annotations="".join(to_xml(Annotation=to_xml(Regions=layer)) for layer in layers))


def halo_shape(kind, vertices, negative=0, endcaps=0):
    nodes = "".join(f'<V X="{x}" Y="{y}"/>' for x, y in vertices)
    return f'<Region Type="{kind}" HasEndcaps="{endcaps}" NegativeROA="{negative}">{to_xml(Vertices=nodes)}</Region>'


def halo(**layers):
    nodes = [
        f'<Annotation Name="{name}">{to_xml(Regions="".join(shapes))}</Annotation>' for name, shapes in layers.items()
    ]
    return to_xml(Annotations="".join(nodes))


def ndpa_shape(kind, title="", unit="nanometers", **values):
    annotation = f'<annotation type="{kind}">{to_xml(**values)}</annotation>'
    return to_xml(ndpviewstate=to_xml(title=title, coordformat=unit, x=7, y=7) + annotation)


def ndpa_points(vertices):
    return "".join(to_xml(point=to_xml(x=x, y=y)) for x, y in vertices)


def zen_shape(kind, name="", rotation=0, **geometry):
    return to_xml(**{kind: to_xml(Attributes=to_xml(Name=name, Rotation=rotation), Geometry=to_xml(**geometry))})


def zen(*shapes):
    return to_xml(GraphicsDocument=to_xml(Elements="".join(shapes)))


SQUARE = polygon(square(10, 20, 100))
LINE = {"type": "LineString", "coordinates": square(0, 0, 500)}


@pytest.mark.parametrize(
    "document",
    [
        {"type": "FeatureCollection", "features": [feature(SQUARE), feature(LINE), feature(None)]},
        feature(SQUARE),
        [feature(SQUARE)],
        SQUARE,
        {"type": "Feature", "geometry": SQUARE, "properties": None},
        {"type": "GeometryCollection", "geometries": [SQUARE, LINE, polygon()]},
        {"type": "MultiPolygon", "coordinates": [[square(x, y, 60)] for x in (10, 50) for y in (20, 60)]},
        feature(None, objectType="root", childObjects=[feature(SQUARE)]),
        polygon([(x, y, 3) for x, y in square(10, 20, 100)]),
        b"\xef\xbb\xbf" + json.dumps(SQUARE).encode(),
    ],
)
def test_every_form_of_geojson(read, document):
    shape = read(document)
    assert shape.bounds == (10, 20, 110, 120)
    assert shape.area == 10_000


@pytest.mark.parametrize(
    "kind",
    [{"properties": {"objectType": "cell"}}, {"properties": {"object_type": "tile"}}, {"id": "PathDetectionObject"}],
)
def test_other_objects_count_only_without_annotations(read, kind):
    other = feature(polygon(square(500, 500, 10))) | kind
    assert read([other, feature(SQUARE, objectType="annotation")]).area == 10_000
    assert read([other, feature(LINE, objectType="annotation")]).area == 100


@pytest.mark.parametrize(
    ("rings", "area"),
    [
        ([square(0, 0, 100), square(10, 10, 20)], 9600),
        ([square(0, 0, 100), square(90, 0, 20), square(500, 500, 20)], 9800),
        ([square(0, 0, 100) * 2], 10_000),
        ([[*square(0, 0, 100), (0, 0), *square(20, 20, 60), (20, 20)]], 10_000),
        ([[(0, 0), (100, 100), (100, 0), (0, 100)]], 5000),
        ([square(-50, 750, 100)], 2500),
        ([[(990, 0), (1050, 0), (1050, 50), (1000, 50), (1000, 40), (1010, 40), (1010, 10), (990, 10)]], 100),
    ],
    ids=["hole", "stray holes", "drawn twice", "inner loop", "bow tie", "clipped", "touches the edge"],
)
def test_areas_of_awkward_outlines(read, rings, area):
    assert read(polygon(*rings)).area == pytest.approx(area)


@pytest.mark.parametrize("seed", range(10))
def test_tangled_outline_holds_what_it_winds_around(read, seed):
    rng = np.random.default_rng(seed)
    vertices = rng.uniform(0, 800, (25, 2))
    probes = rng.uniform(0, 800, (500, 2))
    rays = (vertices @ [1, 1j])[:, None] - probes @ [1, 1j]
    winding_numbers = np.angle(np.roll(rays, -1, axis=0) / rays).sum(axis=0) / (2 * np.pi)
    shape = read(polygon(vertices.tolist()))
    assert (shapely.contains_xy(shape, probes) == (winding_numbers.round() != 0)).all()


CLASSES = [
    feature(polygon(square(0, 0, 100)), "Fibrosis"),
    feature(polygon(square(90, 0, 20)), "Vessel"),
    feature(polygon(square(0, 0, 10)), "Ignore*"),
    feature(polygon(square(200, 0, 30)), classification={"names": ["Fibrosis", "Dense"]}),
    feature(polygon(square(300, 0, 5)), name="Pleura"),
    feature(polygon(square(400, 0, 2))),
]


@pytest.mark.parametrize(
    ("include", "exclude", "area"),
    [
        ([], [], 10_000 + 200 - 100 + 900 + 25 + 4),
        (["FIBROSIS", "absent"], [], 10_000 - 100 + 900),
        (["fibrosis"], [" vessel", "dense"], 10_000 - 100 - 200),
        (["Fibrosis", "ignore*"], [], 10_000 + 900),
        (["Fibrosis: Dense"], [], 900),
        (["pleura", "unclassified"], [], 29),
    ],
)
def test_choosing_classes(read, include, exclude, area):
    assert read(CLASSES, include=include, exclude=exclude).area == area


@pytest.mark.parametrize("classes", [{"include": ["Fibrossis"]}, {"include": ["Vessel"], "exclude": ["Vessel"]}])
def test_empty_choice_lists_the_classes(read, classes):
    with pytest.raises(SlideError, match=r"'Fibrosis', .*'Ignore\*', 'Pleura', 'Unclassified', 'Vessel'.*--roi-incl"):
        read(CLASSES, **classes)


def test_qupath_counts_from_the_bounds_and_the_others_from_level_0(read):
    on_level_0 = square(5010, 7020, 100)
    for document in (SQUARE, asap(asap_shape("Polygon", on_level_0)), aperio(aperio_shape(0, on_level_0))):
        assert read(document, BOUNDED).bounds == (10, 20, 110, 120)


def test_qupath_counts_from_the_chosen_scene(read):
    assert read(SQUARE, two_scenes(RIGHT_SCENE)).bounds == (610, 420, 710, 520)
    assert read(polygon(square(250, 0, 500)), two_scenes(LEFT_SCENE)).bounds == (250, 0, 750, 500)
    assert read(SQUARE, AnnotationFrame(300, 300, scenes=(LEFT_SCENE,))).bounds == (10, 20, 110, 120)
    with pytest.raises(SlideError, match="`scene` column or with --scene"):
        read(SQUARE, two_scenes())
    with pytest.raises(SlideError, match="misses the slide"):
        read([SQUARE, polygon(square(700, 500, 10))], two_scenes(LEFT_SCENE))


def test_asap_shapes_and_nested_groups(read):
    document = asap(
        asap_shape("Rectangle", square(0, 0, 10), "focus"),
        asap_shape("Polygon", [(100, 0), ("120,5", 0), (100, 20)]),
        asap_shape("PointSet", square(0, 0, 500)),
        asap_shape("Dot", [(5, 5)]),
        asap_shape("Spline", []),
        groups='<Group Name="focus" PartOfGroup="lung"/><Group Name="lung" PartOfGroup="focus"/>',
    )
    assert read(document).area == 305
    assert read(document, include=["lung"]).area == 100


def test_asap_spline_bulges_through_its_points(read):
    # Each side of a unit square becomes x = t/2 + 3t²/2 - t³, y = t(1 - t)/2, which adds 11/120.
    shape = read(asap(asap_shape("Spline", [*square(100, 100, 80), (100, 100)])))
    assert shape.bounds == pytest.approx((90, 90, 190, 190))
    assert shape.area == pytest.approx(6400 * (1 + 4 * 11 / 120), rel=2e-3)


def test_imagescope_shapes(read):
    arrow_and_ruler = aperio_shape(3, [(0, 0), (900, 700)]) + aperio_shape(4, [(0, 0), (5000, 5000)])
    oval = read(aperio(aperio_shape(2, [(300, 100), (100, 200)]) + arrow_and_ruler))
    assert oval.bounds == pytest.approx((100, 100, 300, 200))
    assert oval.area == pytest.approx(math.pi * 100 * 50, rel=1e-4)
    boxes = aperio(aperio_shape(1, square(0, 0, 10), text="focus"), aperio_shape(1, [(20, 20), (50, 40)]))
    assert read(boxes, include=["focus"]).area == 100
    assert read(boxes, include=["Layer 2"]).area == 600


def test_imagescope_negative_regions_cut_their_own_layer_or_else_all(read):
    outer = aperio_shape(0, square(0, 0, 100))
    hole = aperio_shape(0, square(10, 10, 50), negative=1)
    assert read(aperio(hole + outer)).area == 7500
    assert read(aperio(hole + outer, aperio_shape(0, square(20, 20, 10)))).area == 7600
    assert read(aperio(outer, hole)).area == 7500


@pytest.mark.parametrize("suffix", [".xml", ".annotations"])
def test_halo_shapes_and_layers(read, suffix):
    document = halo(
        Fibrosis=[halo_shape("Polygon", square(0, 0, 100)), halo_shape("Rectangle", [(200, 0), (300, 50)])],
        Vessel=[halo_shape("Ellipse", [(400, 400), (600, 500)])],
        Notes=[halo_shape("Pin", [(5, 5)]), halo_shape("Ruler", [(0, 0), (900, 700)])],
    )
    assert read(document, suffix=suffix, include=["fibrosis"]).area == 15_000
    assert read(document, suffix=suffix, exclude=["fibrosis"]).area == pytest.approx(math.pi * 100 * 50, rel=1e-3)


def test_halo_negative_regions_cut_their_own_layer_and_leave_islands(read):
    outer = halo_shape("Polygon", square(0, 0, 300))
    island = halo_shape("Polygon", square(140, 140, 20))
    hole = halo_shape("Rectangle", [(100, 100), (200, 200)], negative=1)
    assert read(halo(Fibrosis=[outer, hole, island])).area == 300**2 - 100**2 + 20**2
    assert read(halo(Fibrosis=[outer, hole], Lung=[outer]), include=["Lung"]).area == 300**2
    assert read(halo(Fibrosis=[outer], Folds=[hole])).area == 300**2 - 100**2


def test_halo_counts_from_the_tile_in_which_the_bounds_begin(read):
    document = halo(Fibrosis=[halo_shape("Polygon", square(200, 200, 100))])
    assert read(document, BOUNDED).bounds == (200 - 136, 200 - 88, 300 - 136, 300 - 88)


def lines_of_every_program(vertices):
    nanometres = [(500 * (x - 500) + 2_000_000, 500 * (y - 400) - 1_000_000) for x, y in vertices]
    return [
        {"type": "LineString", "coordinates": vertices},
        {"type": "MultiLineString", "coordinates": [vertices[:3], vertices[2:]]},
        halo(Fibrosis=[halo_shape("Polygon", vertices, endcaps=1)]),
        zen(zen_shape("Polyline", Points=" ".join(f"{x},{y}" for x, y in vertices))),
        to_xml(annotations=ndpa_shape("freehand", closed=0, pointlist=ndpa_points(nanometres))),
    ]


@pytest.mark.parametrize("gap", [0, 30])
def test_a_line_that_ends_where_it_began_is_an_outline(read, gap):
    for document in lines_of_every_program([*square(100, 100, 200), (100, 100 + gap)]):
        assert read(document, NDPI).area == pytest.approx(200**2)


def test_an_open_line_has_no_area(read):
    for document in lines_of_every_program(square(100, 100, 200)):
        with pytest.raises(SlideError, match="open lines"):
            read(document, NDPI)


@pytest.mark.parametrize("name", ["Fibrosis", 'Crohn\'s "type"', "Fibrose/é"])
@pytest.mark.parametrize(
    "as_text",
    [
        lambda name: str({"name": name, "color": [9, 9, 9]}),
        lambda name: str({"color": np.array([9, 9, 9]), "name": name}),
        lambda name: json.dumps({"name": name, "colorRGB": -1}).replace("/", "\\/"),
        lambda name: json.dumps({"names": [name, "Dense"]}),
    ],
    ids=["python", "numpy", "json", "derived"],
)
def test_a_classification_that_was_saved_as_text_keeps_its_name(read, name, as_text):
    sides = {name: 100, "Ignore*": 50, "Other": 10}
    document = [feature(polygon(square(0, 0, side)), classification=as_text(key)) for key, side in sides.items()]
    assert read(document, include=[name]).area == 100**2 - 50**2


def test_ndpa_counts_nanometres_from_the_centre_of_the_glass(read):
    # At 500 nm a pixel, the image's corner is at 2,000,000 - 250,000 and -1,000,000 - 200,000.
    document = to_xml(
        annotations=ndpa_shape("freehand", "box", closed=1, pointlist=ndpa_points(square(1_800_000, -1_190_000, 5000)))
        + ndpa_shape("circle", "disc", x=2_050_000, y=-900_000, radius=25_000)
        + ndpa_shape("freehand", closed=0, pointlist=ndpa_points(square(0, 0, 5000)))
        + ndpa_shape("linearmeasure", x1=0, y1=0, x2=9, y2=9)
        + ndpa_shape("pin", x=0, y=0)
    )
    assert read(document, NDPI, suffix=".NDPA", include=["box"]).bounds == (100, 20, 110, 30)
    assert read(document, NDPI, include=["disc"]).bounds == pytest.approx((550, 550, 650, 650))
    assert read(document, NDPI).area == pytest.approx(100 + math.pi * 50**2, rel=1e-4)
    with pytest.raises(SlideError, match="original NDPI"):
        read(document, FRAME)


@pytest.mark.parametrize(
    ("shape", "bounds", "area"),
    [
        (zen_shape("Rectangle", rotation=90, Left=100, Top=200, Width=80, Height=20), (130, 170, 150, 250), 1600),
        (
            zen_shape("Ellipse", rotation=270, CenterX=99, CenterY=99, RadiusX=9, RadiusY=4),
            (95, 90, 103, 108),
            36 * math.pi,
        ),
        (zen_shape("Circle", CenterX=50, CenterY=60, Radius=10), (40, 50, 60, 70), 100 * math.pi),
        (zen_shape("Polygon", rotation=90, Points="100,100 140,100 100,120"), (110, 90, 130, 130), 400),
        (zen_shape("Bezier", Points="0,0 40,0 0,20"), (0, 0, 40, 20), 400),
    ],
    ids=["rectangle", "ellipse", "circle", "polygon", "bezier"],
)
def test_zen_shapes(read, shape, bounds, area):
    roi = read(zen(shape, zen_shape("Marker", X=1, Y=1), zen_shape("TextBox", Left=0, Top=0, Width=9, Height=9)))
    assert roi.bounds == pytest.approx(bounds)
    assert roi.area == pytest.approx(area, rel=1e-4)


def test_graphics_inside_a_czi_count_from_the_corner_of_all_scenes():
    def metadata(*corners):
        def layers(places):
            shapes = "".join(zen_shape("Rectangle", f"µ{x}", Left=x, Top=y, Width=50, Height=50) for x, y in places)
            return to_xml(Layers=to_xml(Layer=to_xml(Elements=shapes)))

        body = to_xml(Metadata=to_xml(Experiment=layers([(200, 200)])) + layers(corners))
        return '<?xml version="1.0" encoding="utf-16"?>' + to_xml(ImageDocument=body)

    both = metadata((10, 10), (580, 500))
    assert read_embedded_roi(both, "a.czi", two_scenes()).area == 5000
    assert read_embedded_roi(both, "a.czi", two_scenes(RIGHT_SCENE)).bounds == (580, 500, 630, 550)
    with pytest.raises(SlideError, match=r"a\.czi: .*outside the scene"):
        read_embedded_roi(both, "a.czi", two_scenes(RIGHT_SCENE), include=["µ10"])
    with pytest.raises(SlideError, match="misses the slide"):
        read_embedded_roi(metadata((10, 10), (400, 10)), "a.czi", two_scenes())
    with pytest.raises(SlideError, match="no region"):
        read_embedded_roi(metadata(), "a.czi", two_scenes())


BAD_FILES = [
    ([], "no region"),
    (LINE, "no region"),
    (polygon([(0, 0), (5, 5), (9, 9)]), "no region"),
    ([SQUARE, feature(polygon(square(1000, 0, 9)), "Far")], r"'Far' \(x 1000 to 1009, y 0 to 9\) misses the slide"),
    ({"type": "Circle", "coordinates": [1, 2]}, "'Circle' is not supported"),
    (asap(asap_shape("Star", square(0, 0, 9))), "'Star' is not supported"),
    (aperio(aperio_shape(17, square(0, 0, 9))), "'17' is not supported"),
    (to_xml(annotations=ndpa_shape("star", x=1)), "'star' is not supported"),
    (zen(zen_shape("Donut")), "'Donut' is not supported"),
    (to_xml(annotations=ndpa_shape("circle", unit="pixels", x=1)), "not nanometres"),
    (to_xml(annotations=ndpa_shape("circle", x=1, y=1)), "missing"),
    (zen(zen_shape("Polygon")), "missing"),
    (zen(zen_shape("Circle", rotation="inf", CenterX=5, CenterY=5, Radius=1)), "not finite"),
    (aperio(aperio_shape(0, [(0, 0), (9, 0), ("NaN", 9)])), "not finite"),
    (polygon(square(0, 0, math.inf)), "not finite"),
    (polygon(square(0, 0, 1e300)), "absurdly large"),
    (polygon(square(0, 0, 10**400)), "not all numbers"),
    (polygon([(0, 0), (1,), (2, 2)]), "not all numbers"),
    (polygon([1, 2, 3]), "x, y pairs"),
    (polygon(np.random.default_rng(0).uniform(0, 800, (3000, 2)).tolist()), "crosses itself"),
    (feature({"type": "Polygon"}), "lacks its type or its coordinates"),
    (feature(SQUARE, classification="{'color': [9, 9, 9]}"), "no readable name"),
    (halo(Fibrosis=[halo_shape("Star", square(0, 0, 9))]), "'Star' is not supported"),
    ({"slides": []}, "not valid GeoJSON"),
    (feature(SQUARE) | {"properties": 3}, "not valid GeoJSON"),
    (b'{"type": ', "not valid JSON"),
    (json.dumps(SQUARE).encode("utf-16"), "Save it as UTF-8"),
    (b"[" * 200_000, "nested too deeply"),
    ("<a>" * 200_000, "nested too deeply"),
    ("", "not valid XML"),
    ('<?xml version="1.0" encoding="none"?><a/>', "not valid XML"),
    ('<?xml version="1.0" encoding="shift_jis"?><a/>', "not valid XML"),
    ('<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "entities"),
    ("<svg/>", "<svg> is not from"),
]


@pytest.mark.parametrize(("content", "cause"), BAD_FILES, ids=[cause for _, cause in BAD_FILES])
def test_bad_file_is_named_with_the_cause(read, content, cause):
    with pytest.raises(SlideError, match=rf"drawn\.\w+: .*{cause}"):
        read(content, NDPI)


def test_files_that_are_not_opened(tmp_path):
    with (tmp_path / "huge.json").open("wb") as sparse:
        sparse.truncate(200_000_001)
    for name, cause in {"huge.json": "200 MB", "absent.xml": "no such file", "a.qpdata": r"\.geojson"}.items():
        with pytest.raises(SlideError, match=cause):
            read_roi(tmp_path / name, FRAME)


def test_real_imagescope_file_has_the_area_that_imagescope_recorded(shared_data):
    shape = read_roi(shared_data / "annotations/aperio-negative-regions.xml", LARGE)
    # Two of the three negative regions stick out of the outline, by less than a tenth.
    assert 0.9 * (109_652 + 79_695) + 48_707 < 172_764_736 - shape.area < 109_652 + 79_695 + 48_707
    assert len(shape.interiors) == 1


@pytest.mark.parametrize(("layer", "label"), [("CaP", "Tumor"), ("Layer 3", "Negative"), ("Layer 4", "Other")])
def test_real_imagescope_and_qupath_files_of_one_slide_agree(shared_data, layer, label):
    from_xml = read_roi(shared_data / "annotations/tcga-5519-aperio.xml", LARGE, [layer])
    from_json = read_roi(shared_data / "annotations/tcga-5519-qupath-list.json", LARGE, [label])
    assert from_xml.symmetric_difference(from_json).area < 1e-4 * from_json.area


def test_real_qupath_files(shared_data):
    holed = read_roi(shared_data / "annotations/qupath-one-feature-hole.geojson", LARGE)
    assert holed.bounds == (10_098, 16_763, 13_369, 19_491)
    assert len(holed.interiors) == 1
    assert len(read_roi(shared_data / "annotations/qupath-collection.geojson", LARGE, ["I"]).geoms) == 2


@pytest.mark.parametrize("name", ["asap-polygons-spline.xml", "asap-rectangles-dot.xml"])
def test_real_asap_regions_reach_all_their_vertices(shared_data, name):
    path = shared_data / "annotations" / name
    nodes = ElementTree.parse(path).iterfind(".//Annotation[@PartOfGroup='malignant']//Coordinate")
    vertices = shapely.points([(float(node.get("X")), float(node.get("Y"))) for node in nodes])
    assert read_roi(path, LARGE, ["malignant"]).distance(vertices).max() < 1e-6


def test_real_zen_rectangles_hold_all_the_markers_placed_in_them(shared_data):
    path = shared_data / "annotations/zen-rotated-rectangles.cz"
    nodes = ElementTree.parse(path).iterfind("Elements/Marker/Geometry")
    markers = [(float(node.findtext("X")), float(node.findtext("Y"))) for node in nodes]
    shape = read_roi(path, LARGE)
    assert shapely.contains_xy(shape, markers).sum() == 288
    assert shape.area == pytest.approx(3 * 21_236.4764 * 10_680.9091)


def test_ndpa_example(shared_data):
    frame = AnnotationFrame(2000, 4000, mpp=0.5, centre_offset_nm=(0, 0))
    assert read_roi(shared_data / "annotations/ndpa-mixed.ndpa", frame).bounds == (300, 1000, 500, 1400)


def test_tiling_says_that_an_open_line_was_skipped(tmp_path, run):
    write_small_slide(tmp_path / "a.tif")
    (tmp_path / "a.geojson").write_text(json.dumps([polygon(square(0, 0, 5000)), LINE]))
    _, printed = run("tile", tmp_path / "a.tif", "--roi", tmp_path / "a.geojson", "-o", tmp_path / "store")
    assert "a.geojson: skipped 1 open line" in printed
