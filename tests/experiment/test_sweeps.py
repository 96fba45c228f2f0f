import errno
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pandas
import pytest

import mechx
from mechx import MechxError, run_experiment
from mechx.experiment.executor import Executor

CONFIG = Path("mine/acdc.yaml")
THRESHOLDS = [1e-4, 1e-3, 1e-2]


@pytest.fixture
def expected(project):
    """The table of the sweep when nothing disturbs it."""
    sweep = f"sweep:\n  found.threshold: {THRESHOLDS}\n  found.ablation: [corrupt, zero]\n"
    CONFIG.write_text(CONFIG.read_text() + sweep)
    run_experiment(CONFIG, "undisturbed")
    return table_in("undisturbed")


def table_in(folder):
    return Path(folder, "sweep.csv").read_text()


def same_table(folder):
    """Another process may sum in another order."""
    tables = (pandas.read_csv(Path(each, "sweep.csv")) for each in (folder, "undisturbed"))
    pandas.testing.assert_frame_equal(*tables, atol=1e-5)
    return True


def finished(folder):
    return {
        p: p.stat().st_mtime_ns
        for p in Path(folder).glob("runs/*/run.json")
        if '"finished": true' in p.read_text()
    }


def test_a_sweep_gives_one_table_and_skips_finished_runs(expected, saved_model, monkeypatch):
    model, task = mechx.Model(saved_model), mechx.Task.from_file("mine/pairs.csv")
    table = pandas.read_csv("undisturbed/sweep.csv")
    assert len(table) == 6 and Path("undisturbed/sweep.png").stat().st_size > 10_000
    for row in table.to_dict("records"):
        options = {name: row[f"found.{name}"] for name in ("threshold", "ablation")}
        circuit = mechx.acdc(model, task, granularity="head", **options)
        assert row["circuit.edges"] == len(circuit)
        assert row["circuit.kl"] == pytest.approx(mechx.evaluate(model, task, circuit), abs=1e-6)
    ran, run = [], Executor.run
    monkeypatch.setattr(Executor, "run", lambda *arguments: ran.append(run(*arguments)))
    CONFIG.write_text(CONFIG.read_text().replace("0.01]", "0.01, 0.1]"))
    assert len(run_experiment(CONFIG, "undisturbed").table) == 8
    assert len(ran) == 2 and ran[0]["model"] is ran[1]["model"]


def test_models_and_seeds_can_be_swept(project, saved_model):
    shutil.copytree(saved_model, "mine/copy")
    steps = {name: {"call": "tasks.induction", "n": 2, "length": 2} for name in ("task", "other")}
    steps["circuit"] = {"call": "acdc", "threshold": 0.01, "save": ["json"]}
    sweep = {"task.seed, other.seed": [0, 1], "model": [str(saved_model), "mine/copy"]}
    table = run_experiment({"steps": steps, "sweep": sweep}, "out").table
    assert table["model"].tolist() == [str(saved_model)] * 2 + ["mine/copy"] * 2
    edges = [mechx.load(Path("out/runs", run, "circuit.json")).edges for run in table["run"]]
    assert edges[0] == edges[2] != edges[1] == edges[3]


def test_a_full_disk_at_any_write_loses_nothing(expected, monkeypatch):
    """The disk fills after a few more files each time, until the sweep gets to its end."""
    draw, failures = random.Random(0), 0

    def flush(descriptor):
        nonlocal room
        if (room := room - 1) < 0:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", flush)
    while True:
        room, before = draw.randrange(16), finished("out")
        try:
            run_experiment(CONFIG, "out")
            break
        except MechxError as error:
            assert "No space left" in str(error) and (failures := failures + 1) < 200
        finally:
            assert before.items() <= finished("out").items()
    assert failures > 3 and table_in("out") == expected and not list(Path("out").rglob("*.part"))


def test_a_killed_sweep_resumes(expected):
    command = [sys.executable, "-m", "mechx", "run", CONFIG, "--out", "out"]
    with subprocess.Popen(command) as job:
        while job.poll() is None and not finished("out"):
            time.sleep(0.005)
        time.sleep(random.Random(0).uniform(0, 0.05))
        job.kill()
    before = finished("out")
    run_experiment(CONFIG, "out")
    assert before and before.items() <= finished("out").items() and same_table("out")


def test_ranks_share_the_runs(expected, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert run_experiment(CONFIG, "out").table is None and len(finished("out")) == 3
    monkeypatch.setenv("RANK", "0")
    assert len(run_experiment(CONFIG, "out").table) == 6 and table_in("out") == expected


def test_under_torchrun(expected):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [sys.executable, *launch, *local, "-m", "mechx", "run", CONFIG, "--out", "out"], check=True
    )
    assert same_table("out")
