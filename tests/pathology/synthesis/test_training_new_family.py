"""A new family takes one file and one registration."""

import numpy as np
import pytest
from sample_data import PINK, PURPLE, TINY_SETTINGS, write_patch_cohort
from toy_family import TOY

import wsi_ipf
from gan.families import FAMILIES, register_family

pytestmark = pytest.mark.slow


@pytest.fixture
def toy():
    register_family(TOY)
    yield TINY_SETTINGS | {"generator": {"model": "toy", "resolution": 8, "images": 240}, "arms": ["gan"], "folds": 2}
    del FAMILIES[TOY.name]


def test_a_study_runs_with_a_family_that_has_no_critic(toy, tmp_path):
    arguments = write_patch_cohort(tmp_path), tmp_path / "out"
    assert "# Standard deviation of the noise on the colour.\n# grain = 0.05" in wsi_ipf.settings_file(**toy)
    assert wsi_ipf.plan_study(*arguments, **toy).tasks
    assert len(wsi_ipf.run_study(*arguments, **toy).cases) == 6
    synthetic = wsi_ipf.Store.open(next(tmp_path.glob("out/work/fold-1/synthetic-*"))).view()
    colours = [part.load().mean((0, 1, 2)) for part in synthetic.by_case().values()]
    np.testing.assert_allclose(colours, [PURPLE, PINK], atol=12)
    assert not wsi_ipf.plan_study(*arguments, **toy).tasks
