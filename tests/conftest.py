import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared_data():
    folder = os.environ.get("WSI_IPF_TEST_DATA")
    if not folder:
        pytest.skip("WSI_IPF_TEST_DATA is not set")
    return Path(folder)
