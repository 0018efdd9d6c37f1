"""What a lineage keeps when it is anonymised or written."""

from wsi_ipf.core.digests import digest
from wsi_ipf.pathology.store.index import lineage_name
from wsi_ipf.workflow.lineage import Lineage


def test_an_anonymous_lineage_knows_content_but_no_id():
    lineage = Lineage(frozenset({"id"}), frozenset({"image"}), frozenset({"patch"}), frozenset({"fingerprint"}))
    anonymous = lineage.anonymised()
    assert anonymous.to_json() == {"cases": [], "sources": ["image"], "patches": ["patch"]}
    assert anonymous.match(Lineage(patches=frozenset({"patch"}))) == "content"
    assert anonymous.match(Lineage(cases=frozenset({"id"}))) is None


def test_a_lineage_without_fingerprints_keeps_its_released_form_and_name():
    written = {"cases": ["a"], "sources": ["b"], "patches": ["c", "d"]}
    assert lineage_name(Lineage.from_json(written)) == digest(written)
    assert Lineage.from_json(written | {"fingerprints": ["e"]}).to_json()["fingerprints"] == ["e"]
