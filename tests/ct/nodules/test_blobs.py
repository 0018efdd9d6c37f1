"""The shape features of blobs."""

import numpy as np

from wsi_ipf.ct.nodules import blobs


def test_a_blob_is_described_alike_from_the_opposite_side():
    rays = np.random.default_rng(0).normal(100, 80, (3, len(blobs.RADII), len(blobs.DIRECTIONS))).astype(np.float32)
    centre = np.full(3, 300, np.float32)
    in_lung = np.ones(rays.shape, bool)
    opposite = np.roll(rays, len(blobs.HEMISPHERE), 2)
    np.testing.assert_allclose(*(blobs._shape_features(centre, side, in_lung) for side in (rays, opposite)), atol=1e-4)
