"""The contributions of patches to a call."""

import numpy as np

from wsi_ipf.pathology.prediction.explain import patch_contributions


def test_a_patch_for_any_other_class_counts_against_the_call():
    probabilities = np.array([[0.5, 0.4, 0.1], [0.9, 0.05, 0.05], [0.1, 0.01, 0.89], [0.4, 0.55, 0.05]])
    contributions = patch_contributions(probabilities, np.full(4, 0.25), call=0)
    strongest = [(patch.position, patch.alternative) for patch in contributions.strongest]
    assert strongest == [(1, 1), (0, 1), (2, 2), (3, 1)]
    assert contributions.agreeing == 2
    assert contributions.opposing == 2
