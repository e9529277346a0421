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


def launch(scenario, size, folder, meanwhile=None):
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
        if meanwhile:
            meanwhile()
        return [(process.wait(timeout=400), log.read_text()) for process, log in zip(processes, logs, strict=True)]
    finally:
        for process in processes:
            process.kill()


def results(scenario, size, folder, meanwhile=None):
    for status, output in launch(scenario, size, folder, meanwhile):
        assert status == 0, output[-3000:]
    return [pickle.loads((folder / f"{scenario}{rank}").read_bytes()) for rank in range(size)]


@functools.cache
def alone():
    return {name: worker.fit(name, slice(None)).history["train"] for name in worker.FITS}


@pytest.mark.parametrize("size", [2, 3])
def test_processes_agree_with_each_other_and_with_one(size, tmp_path):
    (first, *others), exchanges = zip(*results("train_all", size, tmp_path, alone), strict=True)
    for name, (predictions, history) in first.items():
        for other in others:
            np.testing.assert_array_equal(other[name][0], predictions)
            assert other[name][1] == history
    for name, series in alone().items():
        tolerance = 0.05 if name in ("group", "key") else 0.005  # each process has its own random draws
        assert first[name][1]["train"]["loss"][-1] == pytest.approx(series["loss"][-1], rel=tolerance), name
    errors = np.abs(first["squared"][0] - worker.problem()[1])
    assert first["squared"][1]["train"]["worst"][-1] == pytest.approx(errors.max())
    assert first["squared"][1]["train"]["l1"][-1] == pytest.approx(errors.mean())
    expected = worker.classifier(slice(None)).model_.history["train"]["loss"]
    assert first["classes"][1]["train"]["loss"] == pytest.approx(expected, rel=0.005)
    for own in exchanges:
        for (n, dtype), (total, gathered, agreed) in zip(worker.EXCHANGED, own, strict=True):
            np.testing.assert_array_equal(total, sum(worker.numbers(n, dtype, rank) for rank in range(size)))
            assert gathered == ["é" * (n * rank) for rank in range(size)]
            assert agreed == [0] * n


def test_an_error_on_one_process_is_raised_on_all(tmp_path):
    words = {
        "dataset": "weight",
        "offset": "having offset",
        "init_model": "disagree on init_model",
        "rates": "learning_rate in round 1",
        "metric": "maximize=True",
        "valid group": "in valid has rows in several",
        "valid weight": "having weight in valid",
        "valid empty": "valid has no rows",
        "estimator": "y is None",
        "nan": "NaN",
        "columns": "'z'",
        "setting": "max_depth",
        "typo": "max_dept",
        "domain": "in process 1",
        "callback": "the disk is full",
        "schedule": "-1.0 in round 3",
        "constant": "other values in process 1",
        "group": "several processes",
        "cluster": "The cluster 'p' has rows in several",
        "no cluster": "having cluster",
        "all": 'scope="all"',
    }
    first, second = results("fail_on_one", 2, tmp_path)
    for name, word in words.items():
        assert word in first[name]
        assert word in second[name]
    assert first["callback"].startswith("OSError")
    assert first["interrupted"] == second["interrupted"]
    assert first["interrupted"][0] == 3


def test_a_killed_process_ends_the_other_and_the_run_resumes(tmp_path):
    survivor, killed = launch("die_midway", 2, tmp_path)
    assert survivor[0] != 0 != killed[0]
    assert "last checkpoint as init_model" in survivor[1]
    for n_saved, resumed, uninterrupted in results("resume", 2, tmp_path):
        assert n_saved == 10
        np.testing.assert_array_equal(resumed, uninterrupted)


def test_distributed_needs_the_runtime():
    with pytest.raises(RuntimeError, match="jax.distributed.initialize"):
        jb.train(worker.squared, np.zeros((3, 1)), np.zeros(3), distributed=True)
