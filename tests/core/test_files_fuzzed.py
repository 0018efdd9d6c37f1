"""Whatever a table, region file or point file holds, its reader gives a result or a message."""

import copy
import json
from contextlib import suppress
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from wsi_ipf import InputError
from wsi_ipf.ct.annotations import read_point_file
from wsi_ipf.ct.ila.slices import read_graded_ranges
from wsi_ipf.ct.nodules.reference import read_lidc_nodules, read_tabulated_nodules
from wsi_ipf.ct.patterns.method import PatternsMethod
from wsi_ipf.ct.scans.scan import AcquisitionInfo, Scan
from wsi_ipf.ct.table import MethodColumns, ScanRow, read_scan_table
from wsi_ipf.pathology.cohort.table import read_cohort
from wsi_ipf.pathology.slides.annotations import AnnotationFrame, read_roi

pytestmark = pytest.mark.slow

FUZZ = settings(
    max_examples=120, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
AWKWARD = [
    "",
    " ",
    "0",
    "-1",
    "1e308",
    "nan",
    "inf",
    "9" * 400,
    "1,5",
    '"',
    "\0",
    "é",
    "..",
    "/",
    "~/",
    "=1",
    "a" * 5000,
    "\n",
]
TEXT = st.sampled_from(AWKWARD) | st.text(max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=5,
)
SCAN = Scan(
    np.zeros((9, 60, 60), np.int16), np.ones(3), np.zeros(3), np.eye(3), acquisition=AcquisitionInfo(series="1")
)
TRIANGLE = [(10, 10), (50, 10), (30, 50)]


def read_regions(path):
    return not read_roi(path, AnnotationFrame(100, 100, 0.5, centre_offset_nm=(0, 0))).is_empty


def read_points(path):
    found = read_point_file(path, "a", PatternsMethod.vocabulary, ())
    return all(np.isfinite(point.coordinates).all() for point, _ in found)


def for_each_vertex(template, scale=1):
    return "".join(template.format(x=x * scale, y=y * scale, n=n) for n, (x, y) in enumerate(TRIANGLE))


TABLES = {
    "cohort": (
        "case,label,path,roi,mpp,scene,fold\na,IPF,a.svs,a.xml,0.5,1,1\nb,NSIP,b.svs,b.xml,0.5,1,2",
        read_cohort,
    ),
    "scans": (
        "case,path,mask,scanner\na,a.nii,m.nii,GE\nb,b.nii,,ge",
        lambda path: read_scan_table(path, MethodColumns()),
    ),
    "points": ("case,x,y,z,label\na,1,2,3,normal\na,4,5,6,reticular", read_points),
    "slices": ("z,to_z,label\n1,2,ILA\n3,,0", lambda path: read_graded_ranges(path, "a")),
    "nodules": (
        "x,y,z,diameter_mm,label\n1,2,3,4,solid",
        lambda path: read_tabulated_nodules(path, ScanRow("a", {"path": path})),
    ),
}
POLYGON = {"type": "Polygon", "coordinates": [[*map(list, TRIANGLE), [10, 10]]]}
JSON = {
    "qupath": (
        {
            "type": "FeatureCollection",
            "features": [{"type": "Feature", "geometry": POLYGON, "properties": {"classification": {"name": "a"}}}],
        },
        read_regions,
    ),
    "slicer": (
        {"markups": [{"coordinateSystem": "LPS", "controlPoints": [{"label": "normal", "position": [1, 2, 3]}]}]},
        read_points,
    ),
}
XML = {
    "asap": (
        '<ASAP_Annotations><Annotations><Annotation Type="Polygon" PartOfGroup="a"><Coordinates>'
        + for_each_vertex('<Coordinate Order="{n}" X="{x}" Y="{y}"/>')
        + "</Coordinates></Annotation></Annotations></ASAP_Annotations>",
        read_regions,
    ),
    "imagescope": (
        '<Annotations><Annotation Name="a"><Regions><Region Type="0" NegativeROA="0"><Vertices>'
        + for_each_vertex('<Vertex X="{x}" Y="{y}"/>')
        + "</Vertices></Region></Regions></Annotation></Annotations>",
        read_regions,
    ),
    "ndpa": (
        '<annotations><ndpviewstate><title>a</title><annotation type="freehand"><closed>1</closed><pointlist>'
        + for_each_vertex("<point><x>{x}</x><y>{y}</y></point>", 100)
        + "</pointlist></annotation></ndpviewstate></annotations>",
        read_regions,
    ),
    "zen": (
        "<GraphicsDocument><Elements><Polygon><Geometry><Points>"
        + for_each_vertex("{x},{y} ")
        + "</Points></Geometry></Polygon><Ellipse><Geometry><CenterX>50</CenterX><CenterY>50</CenterY>"
        "<RadiusX>9</RadiusX><RadiusY>5</RadiusY></Geometry></Ellipse></Elements></GraphicsDocument>",
        read_regions,
    ),
    "cip": (
        "<GeometryTopologyData><CoordinateSystem>RAS</CoordinateSystem><Point><ChestType>1</ChestType><Coordinate>"
        + for_each_vertex("<value>{x}</value>")
        + "</Coordinate></Point></GeometryTopologyData>",
        read_points,
    ),
    "lidc": (
        "<LidcReadMessage><ResponseHeader><SeriesInstanceUid>1</SeriesInstanceUid></ResponseHeader>"
        "<readingSession><unblindedReadNodule><characteristics><texture>1</texture></characteristics>"
        "<roi><imageZposition>3</imageZposition><inclusion>TRUE</inclusion>"
        + for_each_vertex("<edgeMap><xCoord>{x}</xCoord><yCoord>{y}</yCoord></edgeMap>")
        + "</roi></unblindedReadNodule></readingSession></LidcReadMessage>",
        lambda path: read_lidc_nodules(path, SCAN, 1) is not None,
    ),
}


def read_both(read, path, clean, spoiled):
    path.write_text(clean, "utf-8")
    assert read(path)
    path.write_bytes(spoiled)
    with suppress(InputError):
        assert read(path) is not False


@pytest.mark.parametrize("kind", TABLES)
@FUZZ
@given(data=st.data())
def test_tables(kind, tmp_path, data):
    clean, read = TABLES[kind]
    rows = [line.split(",") for line in clean.splitlines()]
    for _ in range(data.draw(st.integers(1, 3))):
        row = rows[data.draw(st.integers(1, len(rows))) % len(rows)]
        row[data.draw(st.integers(0, len(row) - 1))] = data.draw(TEXT)
    spoiled = "\n".join(map(data.draw(st.sampled_from(",;\t")).join, rows)).encode() + data.draw(
        st.just(b"") | st.binary(max_size=4)
    )
    read_both(read, tmp_path / "table.csv", clean, spoiled)


@pytest.mark.parametrize("kind", JSON)
@FUZZ
@given(data=st.data())
def test_json(kind, tmp_path, data):
    def find_slots(node):
        keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
        return [slot for key in keys for slot in [(node, key), *find_slots(node[key])]]

    clean, read = JSON[kind]
    found = find_slots(root := [copy.deepcopy(clean)])
    parent, key = found[data.draw(st.integers(0, len(found) - 1))]
    parent[key] = data.draw(VALUES)
    read_both(read, tmp_path / "file.json", json.dumps(clean), json.dumps(root[0]).encode())


@pytest.mark.parametrize("kind", XML)
@FUZZ
@given(data=st.data())
def test_xml(kind, tmp_path, data):
    clean, read = XML[kind]
    elements = list((root := ElementTree.fromstring(clean)).iter())
    for _ in range(data.draw(st.integers(1, 2))):
        element = elements[data.draw(st.integers(0, len(elements) - 1))]
        match data.draw(st.sampled_from(["text", "children", *element.attrib])):
            case "text":
                element.text = data.draw(TEXT)
            case "children":
                element.clear()
            case name:
                element.set(name, data.draw(TEXT))
    read_both(read, tmp_path / "file.xml", clean, ElementTree.tostring(root))
