"""Telling ITK's lack of memory from a bad file."""

import pytest

from wsi_ipf.ct.scans.scan import itk_memory_errors


@pytest.mark.parametrize(
    ("said", "raised"),
    [
        ("ITK ERROR: Failed to allocate memory for image.", MemoryError),
        ("ITK ERROR: File cannot be read: scan.mha for reading.\nReason: Cannot allocate memory", RuntimeError),
    ],
)
def test_an_errno_left_by_an_earlier_call_is_no_lack_of_memory(said, raised):
    with pytest.raises(raised), itk_memory_errors():
        raise RuntimeError(said)
