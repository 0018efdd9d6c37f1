"""The caveats that go with a CT model."""

import pytest

from wsi_ipf.ct.study.registry import get_method_class


@pytest.mark.parametrize("method", ["ila", "nodules"])
@pytest.mark.parametrize("pretrained", [True, False])
def test_a_random_start_is_marked(method, pretrained):
    chosen = get_method_class(method).from_preset("standard", None, {"pretrained": pretrained})
    assert chosen.caveat_keys == ([] if pretrained else ["random-start"])
