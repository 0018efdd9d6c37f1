"""Attribution maps, which must point at what decides the score."""

import pytest
import torch
from torch import nn

from classify.attribution import Attributor
from classify.backbones import Encoder
from classify.settings import EncoderSettings

PURPLE = torch.tensor([90, 20, 160]).view(3, 1, 1)
MEAN_TOKEN = {"global_pool": "avg", "fc_norm": False}
# Each encoder's settings, whether it has a class activation map, and the map's cells along a side.
ENCODERS = {
    "convolutions": (EncoderSettings("test_resnet", 128), True, 4),
    "eight views": (EncoderSettings("test_resnet", 128, views=8), True, 4),
    "too coarse": (EncoderSettings("test_resnet", 64), False, 4),
    "mean token": (EncoderSettings("test_vit", 128, MEAN_TOKEN, views=2), True, 8),
    "class token": (EncoderSettings("test_vit", 64), False, 4),
    "tiles": (EncoderSettings("test_vit", 32, tiles=4), True, 4),
    "cells of tiles": (EncoderSettings("test_vit", 32, MEAN_TOKEN, tiles=2), True, 4),
    "normalised after pooling": (EncoderSettings("test_convnext", 128), False, 4),
}


def planted(side, row, column):
    """Return faint noise, and the same with one square of a 4 x 4 grid painted purple."""
    plain = 200 + 3 * torch.randn(1, 3, side, side, generator=torch.Generator().manual_seed(row))
    spotted = plain.clone()
    step = side // 4
    spotted[..., row * step : (row + 1) * step, column * step : (column + 1) * step] = PURPLE
    return plain, spotted


@pytest.mark.slow
@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize("spot", [(0, 2), (2, 1)])
def test_the_map_peaks_on_a_spot_that_decides_the_score(name, spot):
    settings, uses_cam, across = ENCODERS[name]
    torch.manual_seed(0)
    encoder = Encoder(settings).eval()
    plain, spotted = planted(settings.side, *spot)
    with torch.no_grad():
        without = encoder(plain)[0]
        with_spot = encoder(spotted)[0]
    direction = (with_spot - without) / (with_spot - without).square().sum()

    def log_odds(features):  # -3 without the spot, and 3 with it
        return 6 * (features - without) @ direction - 3

    attributor = Attributor(encoder, plain)
    features, evidence = attributor(spotted, log_odds)
    assert attributor.uses_cam == uses_cam
    assert evidence.shape == (across, across)
    assert tuple(index * 4 // across for index in divmod(int(evidence.argmax()), across)) == spot
    torch.testing.assert_close(features, with_spot, atol=1e-4, rtol=1e-4)
    if uses_cam:
        assert float(evidence.mean()) == pytest.approx(3, abs=0.01)
    assert attributor(spotted, lambda features: -log_odds(features)).evidence.argmin() == evidence.argmax()


def test_under_hidden_units_the_cells_still_average_to_the_score():
    torch.manual_seed(0)
    encoder = Encoder(EncoderSettings("test_resnet", 128)).eval()
    _, image = planted(128, row=1, column=1)
    head = nn.Sequential(nn.Linear(encoder.width, 32), nn.ReLU(), nn.Linear(32, 1), nn.Flatten(0))
    evidence = Attributor(encoder, image)(image, head).evidence
    assert evidence.std() > 0
    assert float(evidence.mean()) == pytest.approx(head(encoder(image)).item(), abs=1e-5)
