"""Pretrained weights are keyed by all of their bytes."""

import timm
from safetensors.torch import save_file

from wsi_ipf.core import digests
from wsi_ipf.experiment.backbones import find_backbone


def test_a_change_that_a_sampled_digest_misses_changes_the_backbone(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "WHOLE_FILE_BYTES", 0)  # the file is sampled as a large one would be
    monkeypatch.setattr(digests, "SAMPLE_BYTES", 1)
    state, file = timm.create_model("test_resnet").state_dict(), tmp_path / "weights.safetensors"
    found = []
    for value in (0.25, 0.5):
        state["conv1.0.weight"][1, 1, 1, 1] = value
        save_file(state, file)
        found.append(
            (digests.sampled_file_digest(file), find_backbone(f"test_resnet.r160_in1k={file}", 32).settings.weights)
        )
    (sampled, weights), (sampled_after, weights_after) = found
    assert sampled == sampled_after
    assert weights != weights_after
