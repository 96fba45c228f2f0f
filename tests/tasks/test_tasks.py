import json

import pytest
import torch
from tiny import pretrained, tiny_model, tiny_task

import mechx

REAL = ["gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"]
FRANCE = {"clean": "The capital of France is", "corrupt": "The capital of Spain is"}


def log_probabilities(model, prompt, answer):
    """At each of the answer's steps, on the plain model."""
    start, ids = len(model.encode(prompt)), model.encode(prompt + answer)
    with torch.no_grad():
        return model.hf(torch.tensor([ids])).logits[0, start - 1 : -1].double().log_softmax(-1), ids[start:]


def log_probability(model, prompt, answers):
    steps = [log_probabilities(model, prompt, answer) for answer in answers]
    return torch.stack([table[range(len(ids)), ids].sum() for table, ids in steps]).logsumexp(0)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_metrics_compare_whole_answers(batch_size):
    model = tiny_model("llama")
    ends = [
        (" Paris", " Ouagadougou"),
        (" Tom gave a", [" Tom went", " Ben"]),
        ([" to the", " to a", " at"], " is"),
    ]
    task = mechx.Task(
        {"clean": p.clean, "corrupt": p.corrupt, "answer": answer, "wrong": wrong}
        for p, (answer, wrong) in zip(tiny_task(3, uneven=True), ends, strict=True)
    )
    empty = mechx.Circuit.from_edges(model, [])
    right, wrong = (
        torch.stack([log_probability(model, p.corrupt, getattr(p, s)) for p in task])
        for s in ("answer", "wrong")
    )
    kl = []
    for pair in task:
        clean, corrupt = (
            log_probabilities(model, text, pair.answer[0])[0] for text in (pair.clean, pair.corrupt)
        )
        kl.append((clean.exp() * (clean - corrupt))[: None if len(pair.answer) == 1 else 1].sum())
    expected = {
        "logit_diff": right - wrong,
        "logprob": right,
        "prob_diff": right.exp() - wrong.exp(),
        "kl": torch.stack(kl),
    }
    together = mechx.assess(model, task, empty, metrics=list(expected), batch_size=batch_size).evidence[
        "metrics"
    ]
    for metric, values in expected.items():
        alone = mechx.evaluate(model, task, empty, metric=metric, batch_size=batch_size)
        assert [alone, together[metric]["empty"]] == pytest.approx([values.mean().item()] * 2, rel=1e-4)


def test_a_users_metric():
    model, task = tiny_model(), tiny_task(uneven=True)

    def mine(logits, pairs):
        answer, wrong = (
            [model.encode(getattr(p, side)[0])[0] for p in pairs] for side in ("answer", "wrong")
        )
        return logits[range(len(pairs)), answer] - logits[range(len(pairs)), wrong]

    for method in (mechx.patch, mechx.eap):
        assert method(model, task, metric=mine, batch_size=3).values == pytest.approx(
            method(model, task).values, abs=1e-5
        )
    with pytest.raises(mechx.MechxError, match="one value for each of 4 pairs"):
        mechx.patch(model, task, metric=lambda logits, pairs: logits.mean())
    with pytest.raises(mechx.MechxError, match="gradient"):
        mechx.eap(model, task, metric=lambda logits, pairs: logits.argmax(-1))


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize("build", [mechx.tasks.ioi, mechx.tasks.greater_than, mechx.tasks.induction])
def test_built_in_tasks_fit_the_tokenizer(name, build):
    model = pretrained(name)
    task = build(model, n=40, seed=1)
    assert task.pairs == build(model, n=40, seed=1).pairs != build(model, n=40, seed=2).pairs
    assert len(set(task)) == 40
    assert all(
        len(model.encode(p.clean)) == len(model.encode(p.corrupt)) and p.clean != p.corrupt for p in task
    )
    check = mechx.check_task(model, task[: 6 if name == "gpt2" else 2])
    assert check.corrupt["kl"] > 0.01
    if name == "gpt2":
        assert check.ok, check


def test_greater_than_has_its_published_probability_difference():
    model = pretrained("gpt2")
    assert mechx.check_task(model, mechx.tasks.greater_than(model, n=32)).clean["prob_diff"] == pytest.approx(
        0.82, abs=0.07
    )


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        (
            {"clean": "Mary went to", "corrupt": "Bartholomew Fitzwilliam went to"},
            r"Pair 2.*\['Mary'.*' Fitz'",
        ),
        ({**FRANCE, "answer": "Paris"}, "Pair 2.*Write ' Paris'"),
        ({**FRANCE, "answer": " Paris", "wrong": "Rome"}, "Write ' Rome'"),
        (
            {"clean": "It is in ", "corrupt": "It is at ", "answer": "Paris"},
            "start the answer with the space",
        ),
        ({**FRANCE, "answer": " Paris", "wrong": " Paris"}, "both the answer and the wrong"),
        ({**FRANCE, "anwser": " Paris"}, "Did you mean 'answer'"),
        ({"clean": "a"}, "corrupt must be a text"),
        ({"clean": " a" * 1025, "corrupt": " b" * 1025}, "1,025 tokens"),
    ],
)
def test_bad_pairs_are_named(pair, message):
    with pytest.raises(mechx.MechxError, match=message):
        mechx.check_task(pretrained("gpt2"), mechx.Task([FRANCE, pair]))


def test_an_answer_may_go_on_with_a_word_when_the_task_says_so():
    pair = {"clean": "Mr Dursley met Mrs Durs", "corrupt": "Mr Dursban met Mrs Durs", "answer": "ley"}
    assert mechx.check_task(pretrained("gpt2"), mechx.Task([pair], joined=True)).tokens[0]["answer"] == [
        "ley"
    ]


def test_files(tmp_path):
    path, task = tmp_path / "pairs.jsonl", tiny_task()
    rows = [
        {"clean": p.clean, "corrupt": p.corrupt, "answer": p.answer[0], "wrong": list(p.wrong)} for p in task
    ]
    path.write_text("\n".join(map(json.dumps, [*rows, {"clean": "When", "corrupt": "When Mary"}])))
    read = mechx.Task.from_file(path)
    assert read[:4].pairs == task.pairs
    with pytest.raises(mechx.MechxError, match=r"line 5.*uneven"):
        mechx.patch(tiny_model(), read, metric="kl")
    path.write_text("")
    with pytest.raises(mechx.MechxError, match=r"no rows|empty"):
        mechx.Task.from_file(path)
    with pytest.raises(mechx.MechxError, match="empty"):
        mechx.Task([])
    with pytest.raises(mechx.MechxError, match="has no 'answer', which logit_diff needs"):
        mechx.patch(tiny_model(), mechx.Task([{"clean": " Tom", "corrupt": " Ben"}]))


def test_templates():
    model = tiny_model()
    people = [
        {"name": "Mary", "at": "store"},
        {"name": "Tom", "at": "park"},
        {"name": "Bartholomew", "at": "war"},
    ]
    template = {
        "clean": "When {p1[name]} went to",
        "corrupt": "When {p2[name]} went to",
        "answer": " {p1[at]}",
    }
    task = mechx.Task.from_template(model, **template, words={"p": people}, n=2)
    assert {(pair.clean, pair.corrupt, pair.answer) for pair in task} == {
        ("When Mary went to", "When Tom went to", (" store",)),
        ("When Tom went to", "When Mary went to", (" park",)),
    }
    assert [len(part) for part in tiny_task(10).split(0.3)] == [7, 3]
    for change, message in [
        ({"n": 3}, "Only 2 different"),
        ({"clean": "{person}"}, "Unknown word list"),
        ({"clean": "{p.__class__}"}, "Unknown word list"),
        ({"clean": "{p1[age]}"}, "does not fit"),
        ({"clean": "{p1"}, "malformed"),
        ({"clean": "{p1[name]:>9}"}, "takes no format"),
    ]:
        with pytest.raises(mechx.MechxError, match=message):
            mechx.Task.from_template(model, **{**template, "words": {"p": people}, "n": 2, **change})


def test_the_check_tells_when_a_model_does_not_do_the_task():
    model = pretrained("gpt2")
    backwards = [
        {"clean": p.clean, "corrupt": p.corrupt, "answer": p.wrong, "wrong": p.answer}
        for p in mechx.tasks.ioi(model, n=4)
    ]
    check = mechx.check_task(model, mechx.Task(backwards))
    assert not check.ok and check.accuracy == 0 and "does not do this task" in repr(check)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("When Mary,When Tom, went, gave ", "stray space"),
        ("When Mary,When Tom,  went, gave", "stray space"),
        ("When Mary,When Tom,\xa0went, gave", "stray space"),
        ("When Mary,When Tom, went, ", "just a space"),
        ("a Mary, a Tom, went, gave", "spaces at their start or end"),
        ("When Mary ,When Tom and, went, gave", "spaces at their start or end"),
    ],
)
def test_stray_spaces_in_a_file(tmp_path, row, message):
    model, path = tiny_model(), tmp_path / "p.csv"
    path.write_text(f"clean,corrupt,answer,wrong\n{row}\n", encoding="utf-8")
    with pytest.raises(mechx.MechxError, match=f"line 2.*{message}"):
        mechx.check_task(model, mechx.Task.from_file(path))
    mechx.check_task(model, mechx.Task.from_file(path, joined=True))
