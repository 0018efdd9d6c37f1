"""The findings study that these tests share."""

from types import SimpleNamespace

import pytest
from sample_findings import FINDINGS_SETTINGS, write_outlined_cohort

import wsi_ipf


@pytest.fixture(scope="session")
def studied(tmp_path_factory):
    """A findings study of six cases, of which c0 to c3 have outlines."""
    root = tmp_path_factory.mktemp("findings")
    table, shapes = write_outlined_cohort(root / "slides")
    results = wsi_ipf.study_findings(table, root / "out", **FINDINGS_SETTINGS)
    return SimpleNamespace(table=table, slides=table.parent, shapes=shapes, results=results, out=root / "out")
