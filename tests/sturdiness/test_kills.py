"""Each long job is killed, or its writes fail in the kernel, again and again until it gets to its end."""

import itertools
import json
import random
import sys
from functools import partial

import pytest

if sys.platform != "linux":
    pytest.skip("needs fork and the kernel's limits", allow_module_level=True)

from sturdiness import jobs
from sturdiness.children import files_up_to, in_child, in_warm, killed_at


@pytest.fixture(scope="module", params=[jobs.acdc, jobs.sweep, jobs.index])
def undisturbed(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job") / "undisturbed"
    in_warm(request.param, folder)
    return request.param, folder


def visible(folder):
    """The files under the names that a reader looks for."""
    paths = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    scratch = {"locks", ".planning"}
    return {name: p for name, p in paths.items() if p.suffix != ".part" and not scratch & set(name.parts)}


def finished(folder, whole):
    """Each piece of finished work with its time of writing, and each search's count of trials."""
    stamps, trials = {}, {}
    for name, path in visible(folder).items():
        body = json.loads(path.read_text()) if path.suffix in (".json", ".checkpoint") else {}
        if "settled" in body:
            trials[name] = body["settled"]["trials"]
        elif body.get("finished") is not False and body.get("parts") != {}:
            assert same(path, whole / name)
            if path.suffix == ".safetensors" or path.name == "run.json" or path.parent.name == ".cache":
                stamps[name] = path.stat().st_mtime_ns
    return stamps, trials


def same(path, other):
    """A resumed search may sum in another order, which also changes the hashes of its files."""
    if path.suffix not in (".json", ".checkpoint"):
        return path.read_bytes() == other.read_bytes()
    near = json.loads(other.read_text(), parse_float=lambda text: pytest.approx(float(text), abs=1e-5))
    return json.loads(path.read_text()) | {"hashes": None} == near | {"hashes": None}


def endure(undisturbed, name, hardships):
    """How each attempt before the last one ended."""
    job, whole = undisturbed
    folder, endings, stamps, trials = whole.with_name(name), [], {}, {}
    for hardship in itertools.islice(hardships, 100):
        endings.append(in_child(hardship, job, folder))
        earlier, before, (stamps, trials) = stamps, trials, finished(folder, whole)
        assert earlier.items() <= stamps.items() and all(trials[k] >= n for k, n in before.items())
        if endings[-1] == "done":
            break
    assert endings.pop() == "done" and visible(folder).keys() == visible(whole).keys()
    assert all(same(path, whole / name) for name, path in visible(folder).items())
    assert endings[0].startswith("SIG") or not list(folder.rglob("*.part"))
    return endings


def test_kills_at_random_points(undisturbed):
    chance = random.Random(0)
    points = (chance.randrange(12 + 6 * attempt) for attempt in itertools.count())
    endings = endure(undisturbed, "killed", (partial(killed_at, point) for point in points))
    assert len(endings) >= 3 and set(endings) == {"SIGKILL"}


@pytest.mark.parametrize("fatal", [False, True], ids=["an error", "death in mid-write"])
def test_writes_that_the_kernel_cuts_short(undisturbed, fatal):
    sizes = sorted({path.stat().st_size for path in visible(undisturbed[1]).values()})
    limits = [0, *(size * 3 // 4 for size in sizes[:: 1 + len(sizes) // 5]), sizes[-1] - 200, 2 * sizes[-1]]
    endings = endure(undisturbed, f"cut{fatal}", (partial(files_up_to, size, fatal) for size in limits))
    assert len(endings) >= 3
    for ending in endings:
        assert ending == "SIGXFSZ" if fatal else "Cannot write" in ending and "File too large" in ending
