"""Several workers."""

import os
import signal
import ssl
import threading
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch
from dask_jobqueue import SLURMCluster
from distributed import Client, LocalCluster, Security
from distributed.comm import CommClosedError
from sample_data import TINY_SETTINGS, write_patch_cohort, write_slide_cohort

import wsi_ipf
from wsi_ipf.core.progress import Reporter
from wsi_ipf.workflow.cluster import connect_client, future_result, submit_call, worker_device
from wsi_ipf.workflow.machines import Machines

pytestmark = pytest.mark.slow

SETTINGS = TINY_SETTINGS | {"folds": 2}


@pytest.fixture(scope="module")
def cluster():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0", memory_limit=0
    ) as running:
        yield running
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def serial(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serial")
    table = write_slide_cohort(folder / "slides", 6)
    return table, wsi_ipf.run_study(table, folder / "out", devices=["cpu"], **SETTINGS)


def test_a_cluster_gives_the_serial_scores_and_a_killed_worker_loses_only_its_task(cluster, serial, tmp_path):
    finished = {}
    killed = []
    lines = []

    def kill_one_at_work(client):
        pids = client.run(os.getpid).values()
        while not killed and not (tmp_path / "report.html").exists():
            for process in map(psutil.Process, pids):
                held = [
                    file.path for file in process.open_files() if "/fold-2/" in file.path and ".partial" in file.path
                ]
                if held and not killed:
                    finished.update(
                        {
                            path: path.stat().st_mtime_ns
                            for path in tmp_path.glob("work/*/*/manifest.json")
                            if ".partial" not in str(path)
                        }
                    )
                    process.send_signal(signal.SIGKILL)
                    killed.append(process.pid)
            time.sleep(0.02)

    reporter = Reporter()
    reporter.say = lines.append
    with Client(cluster, set_as_default=False) as client:
        threading.Thread(target=kill_one_at_work, args=[client], daemon=True).start()
        results = wsi_ipf.run_study(
            serial[0], tmp_path, scheduler=cluster.scheduler_address, devices=None, reporter=reporter, **SETTINGS
        )
    assert killed
    assert finished
    assert all(path.stat().st_mtime_ns == when for path, when in finished.items())
    assert not list(tmp_path.glob("work/*/*.partial-*"))
    assert len([line for line in lines if ": done in" in line]) == len(list(tmp_path.glob("work/*/*")))
    pd.testing.assert_frame_equal(results.patches, serial[1].patches, check_exact=True)


@pytest.mark.gpu
def test_two_tasks_of_a_study_share_a_gpu(tmp_path):
    lines = []
    reporter = Reporter()
    reporter.say = lines.append
    table = write_slide_cohort(tmp_path / "slides", 6)
    results = wsi_ipf.run_study(table, tmp_path / "out", devices=[0], tasks_per_gpu=2, reporter=reporter, **SETTINGS)
    assert any("cuda:0, with 2 tasks at once on a GPU" in line for line in lines)
    assert not any("no room" in line for line in lines)
    assert results.patches["case"].nunique() == 6
    assert results.patches["probability"].between(0, 1).all()


def test_tile_and_predict_spread_their_slides(cluster, serial, tmp_path, monkeypatch):
    alone = wsi_ipf.predict(serial[1].path / "model", serial[0], tmp_path / "alone")
    (tmp_path / "bad.svs").write_bytes(serial[0].with_name("s0.svs").read_bytes()[:300])
    monkeypatch.chdir(tmp_path)
    # Only the workers can cut and score.
    monkeypatch.setattr("wsi_ipf.pathology.store.writer.PartWriter._write_slide", None)
    monkeypatch.setattr("wsi_ipf.pathology.classifiers.predictor.Predictor.score", None)
    tiled = wsi_ipf.tile([serial[0], "bad.svs"], "store", scheduler=cluster.scheduler_address)
    assert tiled.store.key == wsi_ipf.Store.open("alone/store").key
    assert len(tiled.failures) == 1
    spread = wsi_ipf.predict(serial[1].path / "model", serial[0], "spread", scheduler=cluster)
    pd.testing.assert_frame_equal(spread.cases, alone.cases, atol=2e-3)


class Trusting(Security):
    """Has no certificate and accepts any server, so that a refusal is the scheduler's."""

    def get_connection_args(self, role):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        return {"ssl_context": context, "require_encryption": True}


def test_its_own_cluster_listens_on_loopback_and_takes_no_work_without_its_certificate():
    def listening():
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return {c.laddr for process in processes for c in process.net_connections() if c.status == psutil.CONN_LISTEN}

    before = listening()
    with connect_client(Machines(("cpu", "cpu"))) as client:
        assert len(client.nthreads()) == 2
        assert future_result(submit_call(client, "device", worker_device)) == "cpu"
        assert {address.ip for address in listening() - before} == {"127.0.0.1"}
        address = client.scheduler.address
        for target, security in ((address, Trusting()), (address.replace("tls:", "tcp:"), None)):
            with pytest.raises((OSError, CommClosedError)):
                Client(target, security=security, timeout=1, set_as_default=False)


def test_devices_are_checked(tmp_path, tiny_config, run):
    command = (
        "study",
        write_patch_cohort(tmp_path / "in"),
        "-o",
        tmp_path / "out",
        "--config",
        tiny_config,
        "--folds",
        2,
    )
    assert "There is no device 99" in run(*command, "--devices", "99")[1]
    status, printed = run(*command, "--dry-run")
    assert status == 0
    assert list(tmp_path.glob("out/work/*")) == []
    assert all(part in printed for part in ("fold-2/generator-negative: ", "Estimated time", "Disk: "))


def test_the_slurm_recipe_starts_one_thread_on_one_gpu(monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/machines.md").read_text()
    recipe = manual.partition("```python\n")[2].partition("cluster.adapt")[0]

    def unsubmitted(**options):
        keys = (
            "queue",
            "cores",
            "processes",
            "job_cpu",
            "memory",
            "walltime",
            "job_extra_directives",
            "worker_extra_args",
        )
        return SLURMCluster.job_cls(
            "tls://127.0.0.1:1", name="a", **{key: options[key] for key in keys if key in options}
        )

    monkeypatch.setattr("dask_jobqueue.SLURMCluster", unsubmitted)
    exec(recipe, names := {})
    script = names["cluster"].job_script()
    assert all(part in script for part in ("--gres=gpu:1", "--nthreads 1", "--cpus-per-task=8"))
