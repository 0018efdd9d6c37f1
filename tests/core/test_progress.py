"""What reaches the terminal, and what only the log."""

import pytest

from wsi_ipf.core.progress import LoggingReporter, Terminal


@pytest.mark.parametrize("interactive", [False, True])
def test_the_parts_of_a_work_are_named_in_the_log_alone(tmp_path, capsys, monkeypatch, interactive):
    if interactive:
        monkeypatch.setenv("FORCE_COLOR", "1")
    reporter = LoggingReporter(Terminal(), tmp_path)
    for work in ("first work", "second work"):
        with reporter.track(work), reporter.track("a part") as progress:
            progress(1, 2)
            reporter.detail("a detail")
    printed = capsys.readouterr().out
    logged = (tmp_path / "run.log").read_text()
    for line in ("first work: done", "second work: done"):
        assert line in printed
    for line in ("a part: done", "a detail"):
        assert line in logged
        assert line not in printed
