"""The choice between the learned and the rule-based search."""

from wsi_ipf.ct.nodules.blobs import BlobRanker
from wsi_ipf.ct.nodules.method import NodulesMethod
from wsi_ipf.ct.table import ScanRow


def test_older_models_and_patients_who_shaped_the_ranker_get_the_search_by_rule():
    method = NodulesMethod.from_preset("quick", None, {})
    cases = ["ours", "LIDC-IDRI-0001", BlobRanker.load_bundled().patients[-1].lower(), "scan-0123abcd"]
    rows = [ScanRow(case, {}, line=2) for case in cases]
    assert [method._choose_search(row) for row in rows] == ["learned", "shells", "shells", "shells"]
    assert "3 scans" in method.warnings(rows)[0]
    assert NodulesMethod({}).recipe.search == "shells"
