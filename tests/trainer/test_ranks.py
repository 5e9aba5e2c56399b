"""Real runs of two processes on the CPU."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.lightning import Given, painted_samples, trainer
from tests.support.ranks import NearlyRight


def run_two_ranks(scenario):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "NODE_RANK": "0",
    }
    command = [sys.executable, "-m", "tests.support.ranks", scenario]
    ranks = [subprocess.Popen(command, env={**env, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads(Path(f"rank{rank}.json").read_text()) for rank in "01"]


def test_two_ranks_are_exact():
    first, second = run_two_ranks("exact")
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
    assert [words in outcome["message"] for outcome in run_two_ranks(scenario)] == [True, True]
