"""What the model itself answers: greedy decoding, in batches."""

from mechx.core.batching import batches, memory_budget, pad
from mechx.core.model import Model
from mechx.features.prompt import Ids
from mechx.features.steps import Runner
from mechx.progress import progress_bar

# A model's saved settings may sample, or make an answer depend on the padding beside it.
GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "forced_eos_token_id": None,
    "return_dict_in_generate": False,
}


def generate(runner: Runner, jobs: list[tuple[Ids, int]]) -> list[Ids]:
    """The greedy continuation of each (prompt, most tokens), with its end token if it reached one."""
    model, answers = runner.model, {}
    ends = end_tokens(model)
    cache_bytes = 2 * model.config.num_hidden_layers * model.config.hidden_size * model.dtype.itemsize
    for most in {most for _, most in jobs}:
        prompts = list(dict.fromkeys(ids for ids, limit in jobs if limit == most))
        # Decoding reads all the weights for each token, so it wants far more rows than a forward pass does.
        tokens = max(
            model.token_budget(extra_bytes=cache_bytes), memory_budget(model.device) // cache_bytes // 2
        )
        with model.session(), progress_bar("generating", len(prompts), runner.progress) as advance:
            for batch in batches([len(ids) + most for ids in prompts], tokens, runner.batch_size):
                chosen = [prompts[row] for row in batch]
                for ids, answer in zip(chosen, _greedy(model, chosen, most), strict=True):
                    length = next((n for n, token in enumerate(answer, 1) if token in ends), len(answer))
                    answers[ids, most] = tuple(answer[:length])
                advance(len(batch))
    return [answers[job] for job in jobs]


def _greedy(model: Model, prompts: list[Ids], most: int) -> list[list[int]]:
    causal = model.kind == "causal"
    ids, mask = pad([row[::-1] if causal else row for row in prompts], model.pad_id, model.device)
    output = model.hf.generate(
        input_ids=ids.flip(1) if causal else ids,  # padded on the left; generate works out the positions
        attention_mask=mask.flip(1) if causal else mask,
        max_new_tokens=most,
        pad_token_id=min(end_tokens(model), default=model.pad_id),
        **GREEDY,
    )
    return output[:, ids.shape[1] if causal else 1 :].tolist()


def end_tokens(model: Model) -> set[int]:
    ends = model.hf.generation_config.eos_token_id
    return set() if ends is None else {ends} if isinstance(ends, int) else set(ends)
