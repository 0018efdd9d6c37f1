"""The caveats that follow from a CT method's settings."""

import pytest

from wsi_ipf.ct.study.registry import get_method_class


@pytest.mark.parametrize("method", ["ila", "nodules"])
@pytest.mark.parametrize("pretrained", [True, False])
def test_a_random_start_is_a_caveat(method, pretrained):
    ct_method = get_method_class(method).from_preset("standard", None, {"pretrained": pretrained})
    assert ct_method.caveat_keys == ([] if pretrained else ["random-start"])
