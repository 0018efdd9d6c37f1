"""Digests of case ids."""

from wsi_ipf.core.digests import case_digest, case_digest_variants


def test_lineages_of_one_id_meet_whatever_its_spelling():
    assert case_digest("P-009") in case_digest_variants("P-009")
    assert case_digest_variants("P-009") & case_digest_variants("p 9")
    assert not case_digest_variants("1-12") & case_digest_variants("11-2")
