"""The caveats that go with a CT model."""

import pytest

from wsi_ipf.ct.study.method import method_named


@pytest.mark.parametrize("method", ["ila", "nodules"])
@pytest.mark.parametrize("pretrained", [True, False])
def test_a_random_start_is_marked(method, pretrained):
    chosen = method_named(method).chosen("standard", None, {"pretrained": pretrained})
    assert chosen.marks == ([] if pretrained else ["random-start"])
