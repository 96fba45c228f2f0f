"""Whose files are in an output folder, and what a sweep's table holds."""

import json
from pathlib import Path

import pytest

from mechx import MechxError

STEPS = {
    "task": {"call": "Task.from_file", "path": "mine/pairs.csv"},
    "scores": {"call": "eap", "save": []},
    "circuit": {"call": "Circuit.from_scores", "edges": 5, "save": ["json"]},
    "kl": {"call": "evaluate", "save": []},
}


def with_circuit(**changes):
    return {**STEPS, "circuit": {**STEPS["circuit"], **changes}}


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def test_only_files_that_a_run_wrote_are_its_own(run):
    run(STEPS)
    for name in ("circuit.notes.csv", "circuit.dot", "task.json"):
        Path("out", name).write_text('[{"clean": "Mary went", "corrupt": "Tom went"}]')
    with pytest.raises(MechxError, match=r"overwrite .*circuit\.dot"):
        run(with_circuit(save=["dot"]))
    run(with_circuit(edges=6))
    assert names("out/earlier/1") == ["circuit.json", "config.yaml", "run.json"]
    assert len(run({"task": {**STEPS["task"], "path": "out/task.json"}})["task"]) == 1


@pytest.mark.parametrize(
    "step", [{"call": "circuit.save", "path": {"out": "g.json"}}, {"call": {"import": "os:getpid"}}]
)
def test_no_kind_of_step_overwrites_another_file(run, step):
    Path("out").mkdir()
    Path("out/g.json").write_text("mine")
    with pytest.raises(MechxError, match=r"overwrite .*g\.json"):
        run({**STEPS, "g": step})
    assert Path("out/g.json").read_text() == "mine"


def test_an_edited_result_is_kept(run):
    run(STEPS)
    Path("out/circuit.json").write_text("my edit")
    run(STEPS)
    assert Path("out/earlier/1/circuit.json").read_text() == "my edit"


@pytest.mark.parametrize("finished", [True, False])
def test_a_folder_of_format_1_resumes(run, finished):
    run(STEPS, sweep={"circuit.edges": [5]})
    [path] = Path("out/runs").glob("*/run.json")
    record = json.loads(path.read_text())
    del record["hashes"]
    old = {"format_version": 1, "finished": finished, "numbers": {}, "files": record["files"] * finished}
    path.write_text(json.dumps(record | old))
    assert "kl" in run(STEPS, sweep={"circuit.edges": [5]}).table and not list(Path("out").rglob("earlier"))


@pytest.mark.parametrize("name", ["sweep.csv", "sweep.png"])
def test_a_sweep_refuses_a_table_or_plot_of_the_user(run, name):
    Path("out/runs").mkdir(parents=True)
    Path("out", name).write_text("size,run\n1,first\n")
    with pytest.raises(MechxError, match=name):
        run(STEPS, sweep={"circuit.edges": [5]})


def test_a_table_has_every_number_and_is_kept_when_another_replaces_it(run):
    for _ in range(2):
        table = run(STEPS, sweep={"circuit.edges": [5, 9]}).table
    assert table["circuit.edges"].tolist() == [5, 9] and {"kl", "circuit.edges (result)"} < set(table)
    first = Path("out/sweep.csv").read_text()
    run(STEPS, sweep={"kl.metric": ["kl", "logit_diff"]})
    assert names("out/earlier") == ["1"] and Path("out/earlier/1/sweep.csv").read_text() == first
