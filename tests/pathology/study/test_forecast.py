"""The forecast of a study's remaining work."""

from wsi_ipf.pathology.study.forecast import Forecast, PendingTask


def test_a_forecast_prints_one_short_line_however_many_tasks_it_has():
    tasks = [PendingTask(f"fold-{index}/model", "model", 1.0, 2_000_000, []) for index in range(500)]
    printed = repr(Forecast(tasks, finished=7, free_bytes=0))
    assert printed.startswith("Forecast(500 tasks pending, 7 finished; about ")
    assert printed.endswith(" on one device, 1.0 GB)")


def test_a_forecast_says_when_nothing_is_pending():
    assert repr(Forecast([], finished=7, free_bytes=0)) == "Forecast(nothing pending, 7 tasks finished)"
