import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mechx
from mechx.cli import main

PROMPT = "When Mary and John went to"


@pytest.fixture
def command(project, saved_model, monkeypatch, capsys):
    """Runs a command line in this process; gives its output and its exit status or message."""
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    def run(line):
        monkeypatch.setattr(
            sys, "argv", ["mechx", *shlex.split(line.replace("MODEL", saved_model.as_posix()))]
        )
        with pytest.raises(SystemExit) as ended:
            main()
        return capsys.readouterr().out, ended.value.code

    return run


def test_run_prints_the_evidence_and_show_and_draw_read_its_result(command):
    printed, status = command("run mine/acdc.yaml --set found.threshold=0.002")
    circuit = mechx.load("runs/acdc/circuit.json")
    assert status == 0 and circuit.options["threshold"] == 0.002
    assert repr(circuit) in printed and all(word in printed for word in ("kl", "logit_diff", "full", "empty"))
    assert command("show runs/acdc/circuit.json") == (f"{circuit!r}\n", 0)
    assert command("draw runs/acdc/circuit.json c.svg")[1] == 0 and "logits" in Path("c.svg").read_text()
    command("draw runs/acdc/circuit.json c.html --compare runs/acdc/circuit.json")
    assert f"in both ({len(circuit)})" in Path("c.html").read_text(encoding="utf-8")


def test_circuit_is_tested_on_pairs_that_the_search_did_not_see(command, saved_model):
    assert (
        command("circuit MODEL mine/pairs.csv --edges 12 --held-out 0.25 --set steps=9 --out found")[1] == 0
    )
    model, task = mechx.Model(saved_model), mechx.Task.from_file("mine/pairs.csv")
    search, held_out = task.split(0.25)
    assert len(held_out) == 1 and held_out[0] not in search.pairs
    expected = mechx.assess(model, held_out, mechx.discover(model, search, edges=12, steps=9))
    assert mechx.load("found/circuit.json") == expected and Path("found/explorer.html").exists()


def test_check_fails_where_the_model_does_not_do_the_task(command):
    printed, status = command("check MODEL mine/pairs.csv")
    assert status == 1 and "' Mary' ' and'" in printed


def test_explain_is_the_python_call(command, saved_model):
    printed, _ = command(f"explain MODEL '{PROMPT}' --method lime --target ' Mary' --set seed=3 --out s.json")
    expected = mechx.lime(mechx.Model(saved_model), PROMPT, target=" Mary", seed=3)
    assert np.allclose(mechx.load("s.json").values, expected.values) and "'John'" in printed


def test_index_query_and_report(command):
    Path("corpus.txt").write_text("The capital of France is Paris\nJohn gave a drink to Mary\nBen met Kate\n")
    assert "3 examples" in command("index MODEL corpus.txt index --set size=256")[0]
    command("query MODEL index 'John gave a drink to Mary' -k 1 --out s.json")
    assert mechx.load("s.json").labels == ["John gave a drink to Mary"]
    line = f"report MODEL '{PROMPT}' --target ' Mary' --index index"
    assert command(line)[0].count("Check:") == 3 and Path("report.html").exists()
    assert "report.html exists" in command(line)[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run none.yaml", "Cannot read none.yaml"),
        ("run mine/acdc.yaml --set threshold=1", "step.argument"),
        ("check MODEL ioy", "Did you mean 'ioi'"),
        ("check ./nowhere/ mine/pairs.csv", "Cannot load the model"),
        ("explain MODEL text --method shapp", "Did you mean 'shap'"),
        ("explain MODEL text --set budgt=3", "Did you mean 'budget'"),
        ("explain MODEL text --out s.jpeg", "Unknown file type"),
        (f"explain MODEL '{PROMPT}' --target Mary", "' Mary'"),
        ("show mine/pairs.csv", "not JSON"),
    ],
)
def test_bad_input_gets_one_message(command, line, message):
    printed, status = command(line)
    assert printed == "" and message in status


def test_an_error_has_no_traceback(project):
    done = subprocess.run(
        [sys.executable, "-m", "mechx", "show", "none.json"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (1, "mechx: Cannot read none.json: No such file or directory.\n")
