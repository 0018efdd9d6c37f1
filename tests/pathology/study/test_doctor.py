"""The doctor's advice on what is missing."""

from wsi_ipf import ct
from wsi_ipf.core import errors
from wsi_ipf.pathology.study import doctor


def test_what_is_missing_comes_with_its_install_line(run, monkeypatch):
    monkeypatch.setitem(doctor.READERS, "no_such_reader", ("some-reader", ""))
    monkeypatch.setitem(errors.EXTRAS, "ct", ("no_such_package",))
    monkeypatch.delitem(vars(ct), "scan_info", raising=False)  # an earlier test may have loaded it
    status, printed = run("doctor")
    assert status == 1
    assert "--force-reinstall some-reader" in printed
    assert "GB free" in printed
    assert "pip install '.[ct]'" in run("ct", "info", "scan.nii")[1]
