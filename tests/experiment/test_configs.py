import inspect
import json
from pathlib import Path

import pytest

import mechx
from mechx import MechxError, run_experiment
from mechx.experiment.notation import dump, parse, parse_setting
from mechx.experiment.signatures import accepts, signature_of
from mechx.experiment.steps import public_functions

CONFIG = Path("mine/acdc.yaml")


@pytest.fixture
def no_model(monkeypatch):
    def loading_is_forbidden():
        monkeypatch.setattr("mechx.core.model.load_model", lambda *_: pytest.fail("a model was loaded"))

    return loading_is_forbidden


def edit(old, new):
    assert old in CONFIG.read_text()
    CONFIG.write_text(CONFIG.read_text().replace(old, new))


def test_a_config_is_the_python_call_and_its_replay_repeats_it(project, saved_model):
    model, task = mechx.Model(saved_model), mechx.Task.from_file("mine/pairs.csv")
    expected = mechx.assess(model, task, mechx.acdc(model, task, threshold=1e-3, granularity="head"))
    outcome = run_experiment(CONFIG, "out")
    assert outcome["circuit"] == mechx.load("out/circuit.json") == expected and len(expected) > 3
    assert outcome["gap"] == mechx.evaluate(model, task, expected, metric="logit_diff")
    assert json.loads(Path("out/gap.json").read_text())["value"] == outcome["gap"]
    replay = parse(Path("out/config.yaml").read_text(), "")["steps"]
    assert (replay["task"]["path"], replay["found"]["metric"]) == ("../mine/pairs.csv", "kl")
    assert run_experiment("out/config.yaml", "again")["circuit"] == expected


def test_finished_steps_are_reused_until_their_input_changes(project, no_model, monkeypatch):
    edit("  gap: {call: evaluate, metric: logit_diff}\n", "")
    first = run_experiment(CONFIG, "out")["circuit"]
    with monkeypatch.context() as patch:
        patch.setattr("mechx.core.model.load_model", None)
        assert run_experiment(CONFIG, "out")["circuit"] == first
    pairs = Path("mine/pairs.csv")
    pairs.write_text("".join(pairs.read_text().splitlines(keepends=True)[:3]))
    assert run_experiment(CONFIG, "out")["circuit"].evidence["pairs"] == 2
    assert mechx.load("out/earlier/1/circuit.json") == first


@pytest.mark.parametrize("name", ["config.yaml", "circuit.json", "run.json"])
def test_other_files_are_never_overwritten(project, no_model, name):
    no_model()
    Path("mine", name).write_text("{}")
    with pytest.raises(MechxError, match=name):
        run_experiment(CONFIG, "mine")
    assert Path("mine", name).read_text() == "{}"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps:", "step:", "Did you mean 'steps'"),
        ("threshold:", "treshold:", "step 'found'.*Did you mean 'threshold'"),
        ("call: acdc", "call: adcc", "Did you mean 'acdc'"),
        ("threshold: 1e-3, ", "", "acdc needs `threshold`"),
        ("1e-3", "low", "threshold must be a number; got 'low'"),
        ("1e-3", "1e-3, ablation: zeros", "Did you mean 'zero'"),
        ("logit_diff", "logit_dif", "Did you mean 'logit_diff'"),
        ("1e-3", "1e-3, threshold: 2", "line 5.*given twice"),
        ("step: found", "step: fond", "Did you mean 'found'"),
        ("step: found", "step: task", "circuit must be a Circuit; got the result of task"),
        ("json, dot", "jsn", "Did you mean 'json'"),
        ("pairs.csv", "missing.csv", "Cannot read missing.csv"),
        ("pairs.csv", "{out: ../pairs.csv}", "inside the output folder"),
        ("  gap:", "  ../gap:", "one word"),
        ("steps:", "format_version: 2\nsteps:", "Upgrade mechx"),
        ("steps:", "sweep: {found.treshold: [1, 2]}\nsteps:", "Did you mean 'threshold'"),
        ("steps:", "sweep: {found.threshold: [1, x]}\nsteps:", "must be a number"),
        ("steps:", "sweep: {found.threshold: 1}\nsteps:", "needs a list"),
        ("steps:", f"sweep: {{a.b: {list(range(200))}, a.c: {list(range(200))}}}\nsteps:", "40,000 runs"),
        ("steps:", "steps: [", "not valid YAML"),
        ("1e-3", "&a [*a]", "more than 1,000,000 values"),
        # Nothing outside mechx can be reached without {import: …}.
        ("call: acdc", "call: os.getcwd", "Unknown call"),
        ("call: acdc", "call: files.write_text", "Unknown call"),
        ("call: acdc", "call: task.__init__", "Unknown method"),
        ("call: acdc", "call: model.hf.save_pretrained", "Unknown method"),
        ("step: found", "step: found.__class__", "not a public part"),
        ("1e-3", "!!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_mistakes_are_named_before_a_model_loads(project, no_model, old, new, message):
    no_model()
    edit(old, new)
    with pytest.raises(MechxError, match=message):
        run_experiment(CONFIG, "out")


def test_imported_functions_run_and_are_part_of_the_key(project):
    edit("  gap: {call: evaluate, metric: logit_diff}", "  top: {call: {import: 'my.py:top'}}")
    code = "import mechx\ndef top(circuit):\n    return mechx.Scores([len(circuit) * %d], ['n'], 'mine')\n"
    for factor in (1, 20):
        Path("mine/my.py").write_text(code % factor)
        outcome = run_experiment(CONFIG, "out")
        assert outcome["top"].values[0] == factor * len(outcome["circuit"])
    assert run_experiment("out/config.yaml", "again")["top"].values == outcome["top"].values


def test_steps_share_a_model_and_a_cache(project, saved_model):
    steps = {
        "first": {"call": "model.run", "texts": "When Mary went", "cache": ["embed"]},
        "second": {
            "call": "model.run",
            "texts": "When Tom went",
            "edits": {"embed": {"step": "first.cache.embed"}},
        },
    }
    outcome = run_experiment({"model": {"name": str(saved_model), "dtype": "float64"}, "steps": steps})
    assert outcome["second"].model is outcome["first"].model
    assert outcome["second"].logits.allclose(outcome["first"].logits)


def test_every_public_default_passes_its_own_check():
    for name, function in public_functions().items():
        for parameter in signature_of(function).parameters.values():
            if parameter.default is not inspect.Parameter.empty and "factory" not in repr(parameter.default):
                assert accepts(parameter.annotation, parameter.default), (name, parameter)


def test_text_stays_text():
    words = ["no", "on", "07", "2024-01-02", "1:30", "$5"]
    assert parse(f"[{', '.join(words)}, 1e-3, true]", "") == [*words, 0.001, True]
    tricky = [" Paris", "1e-3", "true", "", "a: b", "#", "line\n", 1e-7, None]
    assert parse(dump(tricky), "") == tricky
    settings = ["a= Paris", "a=x: #1", "a=1e-3", "a=[1, b]", 'a="1"']
    assert [parse_setting(setting)[1] for setting in settings] == [" Paris", "x: #1", 0.001, [1, "b"], "1"]


def test_load_refuses_what_is_damaged_or_newer(project):
    run_experiment(CONFIG, "out")
    text = Path("out/circuit.json").read_text()
    for changed, message in [
        (text[:99], "damaged"),
        (text.replace('n": 1,', 'n": 9,'), "Upgrade"),
        ("[]", "not a"),
    ]:
        Path("changed.json").write_text(changed)
        with pytest.raises(MechxError, match=message):
            mechx.load("changed.json")


def test_a_changed_path_starts_from_the_working_folder(project):
    Path("pairs.csv").write_text("clean,corrupt\na,b\n")
    Path("mine/read.yaml").write_text("steps: {task: {call: Task.from_file, path: pairs.csv}}")
    assert len(run_experiment("mine/read.yaml")["task"]) == 4
    assert len(run_experiment("mine/read.yaml", changes={"task.path": Path("pairs.csv")})["task"]) == 1


def test_an_unknown_step_of_the_outcome_is_named(project):
    outcome = run_experiment({"steps": {"task": {"call": "Task.from_file", "path": "mine/pairs.csv"}}})
    with pytest.raises(MechxError, match="Did you mean 'task'"):
        outcome["tsk"]
