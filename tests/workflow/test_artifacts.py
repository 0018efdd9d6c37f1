"""Opening an artifact."""

from wsi_ipf.workflow.artifacts import Artifact, write_manifest


def test_an_artifact_prints_without_its_manifest(tmp_path):
    write_manifest(tmp_path, "model", "abc", details={"losses": [0.5] * 1000})
    assert repr(Artifact.open(tmp_path)) == f"Artifact({str(tmp_path)!r}, kind='model', key='abc')"
