"""Texture features, against the IBSI's reference values."""

import numpy as np
import pytest
import SimpleITK as sitk

from wsi_ipf.ct.texture import features

pytestmark = pytest.mark.slow


def test_features_match_the_ibsi_reference_values(shared_data):
    folder = shared_data / "ct/ibsi"
    image, mask = (sitk.GetArrayFromImage(sitk.ReadImage(folder / f"{name}.nii.gz")) for name in ("phantom", "mask"))
    levels = np.where(mask > 0, image, features.IGNORED_LEVEL).astype(np.uint8)
    by_direction = np.zeros((len(image), 4, 6))
    for plane, out in zip(levels, by_direction, strict=True):
        features.cooccurrence_features(plane, out)
    run_lengths = np.mean([features.run_length_emphases(plane) for plane in levels], 0)
    mean, std, skewness, kurtosis = features.intensity_moments(image[mask > 0].astype(float))
    tags = ["cm_energy", "cm_contrast", "cm_corr", "cm_inv_diff_mom", "cm_joint_entr", "rlm_sre", "rlm_lre"]
    values = [*by_direction.mean((0, 1))[:5], *run_lengths]
    actual = {f"{tag}_2D_avg": value for tag, value in zip(tags, values, strict=True)}
    actual |= {"stat_mean": mean, "stat_var": std**2, "stat_skew": skewness, "stat_kurt": kurtosis}
    lines = [line.split(";") for line in (folder / "reference_values.csv").read_text().splitlines()]
    expected = {tag: float(value) for value, _, tag in lines if tag in actual}
    assert {tag: float(f"{value:.3g}") for tag, value in actual.items()} == expected
