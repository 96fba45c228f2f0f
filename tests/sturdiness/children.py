"""Jobs in child processes that are killed, or held to the kernel's limits. A warm process forks each one."""

import itertools
import os
import resource
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context

import psutil
import torch

import mechx

SPARE_BYTES, CPU_SECONDS = 2**30, 20


@cache
def _warm():
    """Forking the test process itself would copy the state of its thread pools and of CUDA."""
    return ProcessPoolExecutor(1, get_context("spawn"), _prepare)


def _prepare():
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TOKENIZERS_PARALLELISM": "false"}
    torch.set_num_threads(1)


def in_warm(job, *args):
    return _warm().submit(job, *args).result()


def in_child(hardship, job, *args):
    """How `job(*args)` ends: "done", the message of a MechxError, or the name of a signal or other error."""
    return in_warm(_fork, hardship, job, args)


def _fork(hardship, job, args):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            hardship()
            job(*args)
            os.write(writer, b"done")
        except BaseException as error:
            own = isinstance(error, mechx.MechxError)
            os.write(writer, (str(error) if own else f"Crashed with {error!r}").encode())
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        said = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return signal.Signals(-status).name if status else said


def killed_at(step):
    """SIGKILL before that many operations on files, which Python reports to audit hooks."""
    steps, events = itertools.count(), ("open", "os.rename", "os.remove", "os.mkdir", "fcntl.flock")

    def hook(event, _):
        if event in events and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def files_up_to(size, fatal):
    """The kernel cuts a longer write short. Then the next write fails, or with `fatal` ends the process."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fatal else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115, PTH123 - pytest's captures are files too


def little_memory_and_time():
    memory = psutil.Process().memory_info().vms + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS + 1))
