from wsi_ipf.workflow.lineage import Lineage


def test_an_anonymous_lineage_knows_content_but_no_id():
    lineage = Lineage(frozenset({"id"}), frozenset({"image"}), frozenset({"patch"}))
    anonymous = lineage.anonymous()
    assert anonymous.to_json() == {"cases": [], "sources": ["image"], "patches": ["patch"]}
    assert anonymous.match(Lineage(patches=frozenset({"patch"}))) == "content"
    assert anonymous.match(Lineage(cases=frozenset({"id"}))) is None
