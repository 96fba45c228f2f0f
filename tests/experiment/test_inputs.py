"""What a config imports and reads, and when its cached results stop being valid."""

import sys
from pathlib import Path

import pytest

import mechx
from mechx import MechxError, run_experiment

HEAD = """from __future__ import annotations
import dataclasses, functools, mechx, torch
from pathlib import Path
def scores(value): return mechx.Scores([value], ["n"], "mine")
"""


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


def indexing(path, appended=None):
    build = {"call": "GradientIndex.build", "corpus": ["Mary went", "Tom went"], "path": path, "size": 64}
    query = {"call": "index.query", "query": "Mary went", "save": ["json"]}
    more = {"more": {"call": "index.append", "corpus": [appended]}, "after": query} if appended else {}
    return {"index": build, "before": query, **more}


@pytest.mark.parametrize("path", ["ix", {"out": "ix"}])
def test_a_query_follows_appends_and_an_unchanged_config_resumes(run, path):
    for _ in range(2):
        outcome = run(indexing(path, "John went"))
        assert (len(outcome["before"].labels), len(outcome["after"].labels)) == (2, 3)
    assert not Path("out/earlier").exists()
    assert "Anna went" in run(indexing(path, "Anna went"))["after"].labels


def test_a_built_index_is_unchanged_until_someone_appends(run):
    run(indexing("ix"))
    index = run(indexing("ix"))["index"]
    assert not Path("out/earlier").exists()
    index.append(["John went"])
    assert "John went" in run(indexing("ix"))["before"].labels


def test_runs_of_a_sweep_share_an_index_only_if_none_appends(run):
    run(indexing({"out": "ix"}), sweep={"before.k": [1, 2]})
    assert len(list(Path("out/runs").glob("*/ix"))) == 1
    table = run(indexing({"out": "ix"}, "x"), sweep={"more.corpus": [["John went"], ["Anna went"]]}).table
    assert [len(mechx.load(f"out/runs/{name}/after.json").labels) for name in table["run"]] == [3, 3]


def test_an_input_in_the_output_folder_is_part_of_the_key(run):
    for value in (1.0, 20.0):
        mechx.Scores([value], ["a"], "mine").save("out/given.json")
        assert run({"s": {"call": "load", "path": {"out": "given.json"}}})["s"].values[0] == value


@pytest.mark.parametrize("path", ["g.json", {"out": "g.json"}])
def test_a_step_reads_what_an_earlier_one_wrote(run, path):
    for edge in ("embed->logits", "m0->logits", "m0->logits"):
        steps = {
            "result": {"call": "Circuit.from_edges", "names": [edge], "save": ["json"]},
            "export": {"call": "to_mib", "path": path},
            "back": {"call": "circuit_from_mib", "path": path, "save": []},
            "loaded": {"call": "load", "path": {"out": "result.json"}, "save": []},
        }
        outcome = run(steps)
        assert list(outcome["back"].edges) == list(outcome["loaded"].edges) == [edge]
    assert [folder.name for folder in Path("out/earlier").iterdir()] == ["1"]


def test_a_step_reads_what_imported_code_wrote(run):
    Path("my.py").write_text(HEAD + "def f(to, value): scores(value).save(to)")
    for value in (1, 20, 20):
        make = {"call": {"import": "my.py:f"}, "to": "made.json", "value": value}
        assert run({"make": make, "s": {"call": "load", "path": "made.json"}})["s"].values[0] == value
    assert not Path("out/earlier/2").exists()
