"""Building an output folder under a lock."""

from pathlib import Path

import pytest
from filelock import FileLock

import wsi_ipf
from wsi_ipf.workflow.folders import build_folder

pytestmark = pytest.mark.slow


def test_no_file_is_open_in_a_folder_when_it_is_renamed(tmp_path, monkeypatch):
    locks = []
    acquire = FileLock.acquire
    rename = Path.rename

    def watched(lock, **options):
        locks.append(lock)
        return acquire(lock, **options)

    def as_on_windows(folder, target):
        assert locks
        assert not [lock for lock in locks if lock.is_locked and Path(lock.lock_file).is_relative_to(folder)]
        assert not target.exists()
        return rename(folder, target)

    monkeypatch.setattr(FileLock, "acquire", watched)
    monkeypatch.setattr(Path, "rename", as_on_windows)
    (tmp_path / "made").mkdir()
    with build_folder(tmp_path / "made", "key") as folder:
        (folder / "file").touch()
        with pytest.raises(wsi_ipf.InputError, match="another run"), build_folder(tmp_path / "made", "key"):
            pass
    assert [path.name for path in tmp_path.rglob("*")] == ["made", "file"]
