"""What a config imports and reads, and when its cached results stop being valid."""

import sys
from pathlib import Path

import pytest

import mechx
from mechx import MechxError, run_experiment

TASK = {"call": "Task.from_file", "path": "mine/pairs.csv"}
HEAD = """from __future__ import annotations
import dataclasses, functools, mechx, torch
from pathlib import Path
def scores(value): return mechx.Scores([value], ["n"], "mine")
"""


@pytest.fixture
def run(project, saved_model):
    return lambda steps, **more: run_experiment({"model": str(saved_model), "steps": steps, **more}, "out")


@pytest.mark.parametrize("source", ["my.py", "my_module"])
@pytest.mark.parametrize(
    "code",
    [
        "@torch.no_grad()\ndef f(): return scores(%d)",
        "f = functools.partial(scores, %d)",
        "@dataclasses.dataclass\nclass F:\n  n: int\n  def __call__(self): return scores(self.n)\nf = F(%d)",
    ],
)
def test_an_edit_to_any_imported_callable_is_seen(run, project, monkeypatch, source, code):
    monkeypatch.syspath_prepend(project)
    for value in (1, 20):
        Path(source).with_suffix(".py").write_text(HEAD + code % value)
        assert run({"s": {"call": {"import": f"{source}:f"}}})["s"].values[0] == value
    sys.modules.pop("my_module", None)


def test_an_imported_file_hides_no_module_and_may_take_a_path(run):
    Path("json.py").write_text(HEAD + "def f(file: Path): return scores(len(file.read_text()))")
    for text in ("a", "abc"):
        Path("data").write_text(text)
        assert run({"s": {"call": {"import": "json.py:f"}, "file": "data"}})["s"].values[0] == len(text)
    assert hasattr(sys.modules["json"], "loads")


def test_a_list_names_files_or_holds_texts(project, saved_model):
    def labels(corpus, call="influence, query: Mary, method: dot, corpus"):
        Path("mine/c.yaml").write_text(f"model: {saved_model}\nsteps: {{s: {{call: {call}: {corpus}}}}}")
        return sorted(run_experiment("mine/c.yaml", "out")["s"].labels)

    Path("mine/a.jsonl").write_text('{"text": "Mary went"}')
    for text in ("John went", "Tom went"):
        Path("mine/b.txt").write_text(text)
        assert labels("[a.jsonl, b.txt]") == sorted(["Mary went", text])
    assert sorted(run_experiment("out/config.yaml", "again")["s"].labels) == ["Mary went", "Tom went"]
    Path("out/c.txt").write_text("Anna went")
    assert labels("[a.jsonl, {out: c.txt}]") == ["Anna went", "Mary went"]
    assert labels("[mine, Tom went]") == ["Tom went", "mine"]
    for corpus, message in [("[a.jsonl, bb.txt]", "No file"), ("[a.jsonl, Tom went]", "only files")]:
        with pytest.raises(MechxError, match=message):
            labels(corpus)
    with pytest.raises(MechxError, match="takes one file"):
        labels("[a.jsonl, b.txt]", "explain_all, data")


def test_a_tilde_is_the_home_folder(project, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(project / "mine"))
    mechx.Scores([1.0], ["a"], "mine").save("~/s.json")
    assert mechx.load("~/s.json").labels == ["a"]
    Path("mine/c.yaml").write_text("steps: {index: {call: TextIndex.build, corpus: [a b], path: ~/index}}")
    run_experiment("~/c.yaml", "~/out")
    assert all(Path("mine", name).exists() for name in ("s.json", "index", "out")) and not Path("~").exists()
