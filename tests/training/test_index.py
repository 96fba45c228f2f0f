"""The gradient index: what it computes, and that it survives kills, full disks and damage."""

import errno
import json
import os
import random
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny import snapshot, tiny_model
from training_oracle import TEXTS, assert_close, block_weights, gradients, records

import mechx
from mechx import GradientIndex, MechxError
from mechx.training.gradients import Engine

CORPUS = [f"{TEXTS[number % 8]} {number}" for number in range(24)]
SETTINGS = {"size": 700, "shard_tokens": 40, "progress": False}
WORKER = Path(__file__).with_name("index_worker.py")


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.fixture(scope="module")
def built(model, tmp_path_factory):
    return GradientIndex.build(model, CORPUS, tmp_path_factory.mktemp("index"), **SETTINGS)


@pytest.fixture
def copy(built, tmp_path):
    return Path(shutil.copytree(built.path, tmp_path / "copy"))


def contents(folder):
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.parent.name != "locks")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def test_scores_are_products_of_projected_autograd_gradients(model, built):
    names, projection = block_weights(model), built.projection

    def vector(text):
        layers = zip(
            gradients(model, text, names), projection.lefts, projection.rights, projection.gains, strict=True
        )
        return torch.cat([(left @ g.float() @ right.T * gains).flatten() for g, left, right, gains in layers])

    assert 600 < len(vector(TEXTS[0])) <= 700
    wanted = torch.stack([vector(text) for text in CORPUS]) @ vector(TEXTS[0])
    assert_close(built.query(TEXTS[0], k=None).values, wanted, 0.01)


def test_at_full_size_it_follows_exact_ekfac_and_not_the_dot_product(model, tmp_path):
    found = GradientIndex.build(model, CORPUS, tmp_path).query(TEXTS, k=None).values.ravel()
    exact, dot = (mechx.influence(model, TEXTS, CORPUS, method=m).values.ravel() for m in ("ekfac", "dot"))
    assert np.corrcoef(found, exact)[0, 1] > max(0.97, np.corrcoef(found, dot)[0, 1])


@pytest.mark.parametrize("family", ["gpt2", "lora", "mixtral", "bert-classifier", "t5"])
def test_a_copy_of_the_query_ranks_first_and_the_check_agrees(family, tmp_path):
    model = tiny_model(family)
    examples, before = records(model), snapshot(model)
    scores = GradientIndex.build(model, iter(examples), tmp_path).query(examples[2], k=3, highlight=1)
    assert len(scores) == 3 and scores.sources[0]["document"] == 2 and (np.diff(scores.values) <= 0).all()
    best = scores.extremes[0]["supporting"][0]
    assert sum(best["values"]) + best["rest"] == pytest.approx(scores.values[0])
    assert family == "mixtral" or abs(best["rest"]) < 0.02 * best["value"]
    check = mechx.check_influence(model, scores, examples=1, step=1e-4)
    assert check.values[0] / check.learning_rate == pytest.approx(scores.values[0], rel=0.05)
    assert snapshot(model) == before


def test_many_queries_give_each_one_its_best(built):
    everything, best = built.query(TEXTS[:3], k=None), built.query(TEXTS[:3], k=2)
    rows = [source["document"] for source in best.sources]
    assert set(rows) == set(np.argsort(-everything.values, axis=0)[:2].ravel())
    assert_close(best.values, everything.values[rows])
    assert_close(everything.values[:, 1], built.query(TEXTS[1], k=None).values)
    assert len(built.query(TEXTS[0], k=1000)) == len(built) == 24


def test_half_precision_and_texts_without_a_loss(tmp_path):
    model = tiny_model("llama")
    model.hf.to(torch.bfloat16)
    values = GradientIndex.build(model, ["", *TEXTS, "a"], tmp_path).query(TEXTS[0], k=None).values
    assert values.argmax() == 1 and values[0] == values[-1] == 0


def test_the_size_is_shown_first_and_a_finished_build_is_not_repeated(model, tmp_path, capsys, monkeypatch):
    GradientIndex.build(model, TEXTS, tmp_path)
    assert "8 examples" in capsys.readouterr().err
    monkeypatch.setattr(Engine, "run", None)
    assert len(GradientIndex.build(model, TEXTS, tmp_path)) == 8


def test_appending_keeps_old_scores_and_numbers_on(model, built, copy):
    index = GradientIndex(model, copy).append([CORPUS[5], "Dan met Kate"]).append([CORPUS[5], "Dan met Kate"])
    scores = GradientIndex(model, copy).query(TEXTS[5], k=None)
    assert_close(scores.values[:24], built.query(TEXTS[5], k=None).values)
    assert scores.values[24] == pytest.approx(scores.values[5], rel=1e-3)
    assert [source["document"] for source in scores.sources] == [d.number for d in index] == list(range(26))


def test_an_append_that_fails_leaves_the_index_as_it_was(model, copy, monkeypatch):
    index = GradientIndex(model, copy)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(Engine, "run", None)
        index.append(TEXTS)
    assert len(GradientIndex(model, copy)) == 24
    assert len(index.append(TEXTS)) == 32


def test_another_model_corpus_or_setting_is_refused(model, copy):
    before, changed = contents(copy), tiny_model("llama")
    index = GradientIndex(changed, copy)
    changed.hf.model.norm.weight.data[3] += 1e-6
    for call in (
        lambda: index.query(TEXTS[0]),
        lambda: index.append(TEXTS),
        lambda: GradientIndex(changed, copy),
    ):
        with pytest.raises(MechxError, match=r"different model.*weights"):
            call()
    with pytest.raises(MechxError, match=r"different model.*settings"):
        GradientIndex(tiny_model("llama", hidden_act="relu"), copy)
    with pytest.raises(MechxError, match="size=700, not 500"):
        GradientIndex.build(model, CORPUS, copy, **{**SETTINGS, "size": 500})
    with pytest.raises(MechxError, match="other parameters"):
        GradientIndex.build(model, CORPUS, copy, parameters="*.mlp", **SETTINGS)
    with pytest.raises(MechxError, match="another corpus"):
        GradientIndex.build(model, CORPUS[::-1], copy, **SETTINGS)
    assert contents(copy) == before


def test_a_folder_of_other_files_is_left_alone(model, tmp_path):
    (tmp_path / "part-0001").write_text("mine")
    with pytest.raises(MechxError, match="holds other files"):
        GradientIndex.build(model, TEXTS, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["part-0001"]


@pytest.mark.parametrize(
    "bad", [[*TEXTS, {"prompt": "a", "answer": " Paris" * 300}], ["", "a"], [*TEXTS, None]]
)
def test_a_corpus_that_was_refused_can_be_mended_and_built(model, tmp_path, bad):
    with pytest.raises(MechxError, match=r"corpus\[8\]|No example"):
        GradientIndex.build(model, bad, tmp_path)
    assert len(GradientIndex.build(model, TEXTS, tmp_path)) == 8


@pytest.mark.parametrize(
    "pattern", ["index.json", "projection*", "*/plan.json", "*/*1.jsonl", "*/*1.safetensors"]
)
@pytest.mark.parametrize("harm", ["cut", "removed", "flipped"])
def test_damage_is_an_error_and_never_a_number(model, copy, pattern, harm):
    [path] = copy.glob(pattern)
    content = bytearray(path.read_bytes())
    content[-20 if path.suffix != ".json" else 0] ^= 0x10
    path.write_bytes(content[: len(content) // 2] if harm == "cut" else content)
    if harm == "removed":
        path.unlink()
    with pytest.raises(MechxError, match=r"damaged|Cannot read|no finished index"):
        GradientIndex(model, copy).query(TEXTS[0], k=None)


def test_a_deleted_shard_is_rebuilt_and_a_newer_format_refused(model, built, copy):
    next(copy.glob("*/*1.safetensors")).unlink()
    GradientIndex.build(model, CORPUS, copy, **SETTINGS)
    assert contents(copy) == contents(built.path)
    manifest = json.loads((copy / "index.json").read_text())
    (copy / "index.json").write_text(json.dumps({**manifest, "format_version": 2}))
    with pytest.raises(MechxError, match="Upgrade mechx"):
        GradientIndex(model, copy)


def test_a_disk_that_fills_at_any_write_loses_nothing(model, built, tmp_path, monkeypatch):
    real, chance, failures = os.fsync, random.Random(0), 0
    room = 0

    def fsync(descriptor):
        nonlocal room
        if (room := room - 1) < 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    done = {}
    while True:
        room = chance.randint(1, 2) if (tmp_path / "index.json").exists() else 2 * failures
        try:
            GradientIndex.build(model, CORPUS, tmp_path, **SETTINGS)
            break
        except MechxError as error:
            assert "No space left" in str(error)
        failures += 1
        with pytest.raises(MechxError, match="finished"):
            GradientIndex(model, tmp_path)
        stamps = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.safetensors")}
        assert done.items() <= stamps.items()
        done = stamps
    assert failures > 8 and contents(tmp_path) == contents(built.path)


def test_an_index_that_cannot_fit_is_refused_before_any_gradient(model, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(Engine, "run", None)
    with pytest.raises(MechxError, match=r"needs .* GB"):
        GradientIndex.build(model, CORPUS, tmp_path)


def run(*command):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    done = subprocess.run(
        [sys.executable, *map(str, command)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_builds_killed_at_random_points_resume_to_the_same_bytes(tmp_path):
    kills = int(run(WORKER, "kill", tmp_path))
    assert kills >= 12
    for number in range(4):
        assert contents(tmp_path / f"killed{number}") == contents(tmp_path / "alone")


@pytest.mark.skipif(sys.platform == "win32", reason="uses SIGKILL")
def test_two_ranks_of_which_one_is_killed_and_restarted(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={port}"]
    run("-m", "torch.distributed.run", *launch, WORKER, "ranks", tmp_path)
    assert contents(tmp_path / "shared") == contents(tmp_path / "alone")
    writes = [line.split() for line in (tmp_path / "writes").read_text().splitlines()]
    first = {rank: int(shard) for attempt, rank, shard in writes[::-1] if attempt == "0"}
    assert first == {"0": 0, "1": 1} and any(attempt == "1" for attempt, _, _ in writes)
