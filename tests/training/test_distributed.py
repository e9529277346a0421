"""Real processes on loopback."""

import functools
import os
import pickle
import socket
import subprocess
import sys

import numpy as np
import pytest

import jaxboost as jb

worker = pytest.importorskip("distributed_worker")


def launch(scenario, size, folder):
    """Each process's exit status and output."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment["JAX_PLATFORMS"] = "cpu"
    commands = [
        [sys.executable, worker.__file__, scenario, *map(str, (port, rank, size, folder))] for rank in range(size)
    ]
    logs = [folder / f"log{rank}" for rank in range(size)]
    processes = []
    try:
        for command, log in zip(commands, logs, strict=True):
            with log.open("w") as output:
                processes.append(subprocess.Popen(command, env=environment, stdout=output, stderr=output))
        return [(process.wait(timeout=400), log.read_text()) for process, log in zip(processes, logs, strict=True)]
    finally:
        for process in processes:
            process.kill()


def results(scenario, size, folder):
    for status, output in launch(scenario, size, folder):
        assert status == 0, output[-3000:]
    return [pickle.loads((folder / f"{scenario}{rank}").read_bytes()) for rank in range(size)]


@functools.cache
def alone(name):
    return worker.fit(name, slice(None)).history["train"]


@pytest.mark.parametrize("size", [2, 3])
def test_processes_agree_with_each_other_and_with_one(size, tmp_path):
    expected = {name: alone(name) for name in worker.FITS}
    first, *others = results("train_all", size, tmp_path)
    for name, (predictions, history) in first.items():
        for other in others:
            np.testing.assert_array_equal(other[name][0], predictions)
            assert other[name][1] == history
    for name, series in expected.items():
        tolerance = 0.05 if name == "group" else 0.005  # its curvature is a random estimate, drawn per process
        assert first[name][1]["train"]["loss"][-1] == pytest.approx(series["loss"][-1], rel=tolerance), name
    errors = np.abs(first["squared"][0] - worker.problem()[1])
    assert first["squared"][1]["train"]["worst"][-1] == pytest.approx(errors.max())
    assert first["squared"][1]["train"]["l1"][-1] == pytest.approx(errors.mean())


def test_an_error_on_one_process_is_raised_on_all(tmp_path):
    words = {
        "nan": "NaN",
        "columns": "'z'",
        "setting": "max_depth",
        "typo": "max_dept",
        "domain": "in process 1",
        "callback": "the disk is full",
        "group": "several processes",
        "all": 'scope="all"',
    }
    for messages in results("fail_on_one", 2, tmp_path):
        for name, word in words.items():
            assert word in messages[name]


def test_a_killed_process_ends_the_other_and_the_run_resumes(tmp_path):
    assert all(status != 0 for status, _ in launch("die_midway", 2, tmp_path))
    for n_saved, resumed, uninterrupted in results("resume", 2, tmp_path):
        assert n_saved == 10
        np.testing.assert_array_equal(resumed, uninterrupted)


def test_distributed_needs_the_runtime():
    with pytest.raises(RuntimeError, match="jax.distributed.initialize"):
        jb.train(worker.squared, np.zeros((3, 1)), np.zeros(3), distributed=True)
