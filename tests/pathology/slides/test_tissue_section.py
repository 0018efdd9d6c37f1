"""The section: tissue with its air spaces, and without the glass around and between its pieces."""

import cv2
import numpy as np

from wsi_ipf.pathology.slides.tissue import find_section

MPP = 10


def test_alveoli_are_inside_even_where_the_edge_cuts_them_open():
    walls = np.zeros((200, 200), bool)
    walls[20:181:16, 20:181] = True
    walls[20:181, 20:166:16] = True  # the last alveoli of each row lack their right wall
    section = find_section(walls, MPP)
    assert section[20:181, 20:175].all()
    assert not section[:, 181:].any()
    assert not section[:20].any()


def test_a_gap_between_solid_pieces_and_a_large_hole_are_glass():
    tissue = np.zeros((300, 300), np.uint8)
    tissue[10:290, 10:290] = 1
    tissue[:, 60:72] = 0  # 120 µm, which is narrower than an alveolus
    cv2.circle(tissue, (180, 150), 70, (0,), -1)  # 1.5 mm²
    section = find_section(tissue > 0, MPP)
    assert (section != tissue).mean() < 0.002


def test_specks_of_dirt_enclose_no_air_spaces():
    tissue = np.zeros((200, 200), bool)
    tissue[:, :60] = True
    tissue[20:180:12, 72:150:12] = True
    assert not (find_section(tissue, MPP) & ~tissue)[:, 65:].any()
