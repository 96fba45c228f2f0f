import pytest
from tiny import tiny_hf, tokenizer

from mechx import run_experiment

PAIRS = """clean,corrupt,answer,wrong
When Mary and John went,When Tom and Anna went, Mary, John
When Anna and Tom went,When John and Mary went, Anna, Tom
When John and Anna went to,When Mary and Tom went to, John, Anna
When Tom and Mary went,When Anna and John went, Tom, Mary
"""


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_hf("gpt2").save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def project(tmp_path, saved_model, monkeypatch):
    """The working folder of a user who has a model, pairs and a config."""
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/pairs.csv").write_text(PAIRS)
    (tmp_path / "mine/acdc.yaml").write_text(f"""
model: {saved_model}
steps:
  task: {{call: Task.from_file, path: pairs.csv}}
  found: {{call: acdc, threshold: 1e-3, granularity: head, save: []}}
  circuit: {{call: assess, circuit: {{step: found}}, save: [json, dot]}}
  gap: {{call: evaluate, metric: logit_diff}}
""")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run(project, saved_model):
    """Runs steps into the folder `out`."""
    return lambda steps, **more: run_experiment({"model": str(saved_model), "steps": steps, **more}, "out")
