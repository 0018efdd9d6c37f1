"""The features of squares."""

import numpy as np
import pytest
import torch
from sample_data import tissue_on_glass
from sample_findings import MPP

import wsi_ipf
from classify.settings import EncoderSettings
from wsi_ipf.pathology.demo.slides import write_svs
from wsi_ipf.pathology.squares.encoder import SquareEncoder


def store_of(folder, pixels, **options):
    write_svs(folder / "slide.svs", pixels, MPP)
    return wsi_ipf.tile(folder / "slide.svs", folder / "store", **{"size": 64, **options}).store


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "settings",
    [
        EncoderSettings("test_resnet", 128),
        EncoderSettings("test_vit", 128),
        EncoderSettings("test_mambaout", 128),  # channels last
        EncoderSettings("test_vit", 64, tile_um=246.4, tiles=2),
    ],
    ids=["convolutions", "tokens", "channels last", "tiles"],
)
def test_a_spot_shows_in_the_features_of_its_own_square(tmp_path, settings, device):
    pixels = tissue_on_glass(260, 260, (64, 64, 128, 64), grain=3)
    pixels[64:128, 128:192] = pixels[64:128, 64:128]
    pixels[80:88, 168:176] = 30, 30, 120  # row 2 and column 5 of the second patch
    torch.manual_seed(0)
    batches = SquareEncoder(settings).features(store_of(tmp_path, pixels, size=128).view(), device)
    plain, spotted = np.concatenate(list(batches)).astype(float).reshape(2, 64, -1)
    assert divmod(np.abs(spotted - plain).sum(1).argmax(), 8) == (2, 5)
