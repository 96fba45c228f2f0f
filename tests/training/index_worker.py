"""Index builds in processes of their own, which test_index.py starts and which kill themselves."""

import itertools
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch
from tiny import tiny_model
from training_oracle import TEXTS

import mechx
from mechx.training.shards import Shard

MODEL = tiny_model("llama")


def build(folder):
    corpus = [f"{TEXTS[number % 8]} {number}" for number in range(24)]
    mechx.GradientIndex.build(MODEL, corpus, folder, size=700, shard_tokens=40, progress=False)


def at_each_file_operation(action):
    """Python reports opening, renaming and removing files, and locking them, just before it does so."""
    sys.addaudithook(
        lambda event, _: event.startswith(("open", "os.", "fcntl")) and event != "os.kill" and action()
    )


def kill(root):
    build(root / "alone")
    chance, kills = random.Random(0), 0
    for number in range(4):
        for attempt in itertools.count():
            left = chance.randrange(1, 60 + 15 * attempt)
            if (child := os.fork()) == 0:
                events = itertools.count()
                at_each_file_operation(lambda: next(events) == left and os.kill(os.getpid(), signal.SIGKILL))  # noqa: B023
                build(root / f"killed{number}")
                os._exit(0)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            if status == 0:
                break
            assert status == -signal.SIGKILL
            kills += 1
    print(kills)


def ranks(root):
    attempt, rank, write = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"], Shard.write
    if attempt == "0":  # the restart goes without a process group, by torchrun's variables alone
        torch.distributed.init_process_group("gloo")

    def logged(shard, *args):
        with (root / "writes").open("a") as log:
            print(attempt, rank, shard.stem.name, file=log)
        if attempt == "0" and int(shard.stem.name) > 1:
            if rank == "1":
                while "0 0 000002" not in (root / "writes").read_text():
                    time.sleep(0.01)
                os.kill(os.getpid(), signal.SIGKILL)
            signal.pause()  # until torchrun stops this rank too
        write(shard, *args)

    Shard.write = logged
    build(root / "shared")
    if rank == "0":
        Shard.write = write
        build(root / "alone")


if __name__ == "__main__":
    {"kill": kill, "ranks": ranks}[sys.argv[1]](Path(sys.argv[2]))
