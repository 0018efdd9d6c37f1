"""From the features of squares to a map."""

import numpy as np
import pytest
from sample_data import GLASS, tissue_on_glass
from sample_findings import MPP, TISSUE_BOX

import wsi_ipf
from wsi_ipf.pathology.demo.slides import write_svs
from wsi_ipf.pathology.squares.classifier import NOT_SCORED, SquareClassifier
from wsi_ipf.pathology.squares.grid import SquareGrid

LUNG, FOCUS = 0, 1


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """A slide with an alveolus from 96 to 128 px both ways, and whose tissue ends within its last patches."""
    folder = tmp_path_factory.mktemp("slide")
    x, y, width, height = TISSUE_BOX
    pixels = tissue_on_glass(460, 330, (x, y, width - 28, height), grain=3)
    pixels[96:128, 96:128] = GLASS
    write_svs(folder / "slide.svs", pixels, MPP)
    return wsi_ipf.tile(folder / "slide.svs", folder / "store", size=64).store


def draw_map(store, is_focus, air_shares=(0.4, 0)):
    """Return the cells of a map, and their labels, given the squares whose features say `focus`."""
    (entry,) = store.entries
    squares = SquareGrid.from_entry(store, entry)
    features = np.eye(2)[is_focus(squares.x, squares.y).astype(int)]
    classifier = SquareClassifier(5 * np.eye(2, dtype=np.float32), np.zeros(2, np.float32), np.array(air_shares))
    return SquareGrid.from_entry(store, entry, 16), classifier.predict(store, entry, [features], 16)


def in_alveolus(x, y, margin=0):
    return (abs(x - 110) < 16 + margin) & (abs(y - 110) < 16 + margin)


def test_glass_is_unscored_and_air_is_lung_whatever_their_features_say(store):
    cells, labels = draw_map(store, lambda x, y: in_alveolus(x, y) | (x >= 360))
    np.testing.assert_array_equal(labels, np.where(cells.x >= 356, NOT_SCORED, LUNG))


def test_air_beside_a_solid_finding_is_not_that_finding(store):
    cells, labels = draw_map(store, lambda x, y: (x >= 128) & (x < 160))
    assert set(labels[in_alveolus(cells.x, cells.y, -4)]) == {LUNG}
    assert set(labels[(cells.x >= 132) & (cells.x < 156)]) == {FOCUS}


@pytest.mark.parametrize("air_shares", [(0.4, 0.4), (0.001, 0)])
def test_air_within_a_finding_that_is_as_airy_as_any_belongs_to_it(store, air_shares):
    cells, labels = draw_map(store, lambda x, y: x < 192, air_shares)
    assert set(labels[in_alveolus(cells.x, cells.y)]) == {FOCUS}


def test_a_slanting_border_is_drawn_finer_than_the_squares(store):
    cells, labels = draw_map(store, lambda x, y: x + y >= 408)
    is_clear = (labels != NOT_SCORED) & (abs(cells.y - 160) < 80) & (cells.x + cells.y != 408)
    np.testing.assert_array_equal(labels[is_clear], (cells.x + cells.y > 408)[is_clear])
