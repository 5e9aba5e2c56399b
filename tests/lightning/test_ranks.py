"""Real runs of several processes on the CPU."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from lit_collate import FolderDataModule
from lit_collate.cli import main
from tests.support.lightning import Given, painted_samples, trainer
from tests.support.ranks import NearlyRight, fastai_learner


def run_ranks(scenario, count=2):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(count),
        "NODE_RANK": "0",
    }
    command = [sys.executable, "-m", "tests.support.ranks", scenario]
    with subprocess.Popen(command, env=env, start_new_session=True) as launcher:
        try:
            assert launcher.wait(timeout=240) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)
    return [json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(count)]


def test_two_ranks_are_exact():
    first, second = run_ranks("exact")
    assert first["prepared"] and "prepared" not in second
    for name, count in (("odd", 5), ("one", 1), ("stream", 5), ("one in a stream", 1)):
        ours, theirs = first[name], second[name]
        assert sorted(ours["val"] + theirs["val"]) == sorted([*range(count)] * 2)
        for stage in ("test", "predict"):
            assert sorted(ours[stage] + theirs[stage]) == list(range(count))
        for epoch in (slice(4), slice(4, 8)):
            assert len({*ours["train"][epoch], *theirs["train"][epoch]}) == 8
        assert len({*ours["draws"], *theirs["draws"]}) == 16
    assert first["odd"]["train"][:4] != first["odd"]["train"][4:]
    for count in (7, 1):
        (alone,) = trainer().validate(
            NearlyRight(), Given(val=painted_samples(count, count=3)), verbose=False
        )
        assert first[f"map of {count}"] == second[f"map of {count}"] == alone["val_map"]
    assert 0.05 < first["map of 7"] < 0.95


@pytest.mark.parametrize(("scenario", "words"), [("validator", "label 99"), ("collate", "x2 < x1")])
def test_one_ranks_fault_stops_both_with_its_message(scenario, words):
    assert [words in outcome["message"] for outcome in run_ranks(scenario)] == [True, True]


def joined(outcomes, *keys):
    for key in keys:
        outcomes = [outcome[key] for outcome in outcomes]
    return sorted(value for outcome in outcomes for value in outcome)


@pytest.mark.parametrize("count", [2, 3])
def test_a_cluster_run_in_lightning(count, shapes):
    assert main(["pack", str(shapes), "packed"]) == 0
    ranks = run_ranks("cluster", count)
    assert joined(ranks, "direct", "train") == list(range(12))
    assert joined(ranks, "direct", "val") == list(range(7))
    alone, of_folder = (
        trainer().validate(NearlyRight(), data, verbose=False)[0]["val_map"]
        for data in (Given(val=painted_samples(7, count=3)), FolderDataModule(shapes, 64))
    )
    assert joined(ranks, "packed", "val") == sorted([f"val_{i:04d}" for i in range(5)] * 2)
    epoch = len(ranks[0]["packed"]["train"]) // 2
    assert len({key for rank in ranks for key in rank["packed"]["train"][:epoch]}) == 12
    for rank in ranks:
        assert rank["written"] == sorted([*range(7)] * 3)
        assert rank["even list"] == rank["even Stream"] == [-(-7 // count), alone]
        assert rank["packed again"] == rank["packed"]["train"] and rank["packed map"] == of_folder
        assert "'train' differs between ranks" in rank["random split"]


@pytest.mark.parametrize("count", [2, 3])
def test_a_cluster_run_in_fastai(count):
    ranks, learn = run_ranks("fastai", count), fastai_learner()
    learn.fit(1)
    assert joined(ranks, "train") == list(range(21))
    for rank in ranks:
        assert rank["ids"] == list(range(9)) and rank["weight"] == ranks[0]["weight"]
        assert 0.05 < rank["map"] == learn.final_record[-1] < 0.95
