"""ACDC on GPT-2's shape and EAP on Llama-3-8B's, with random weights and no network.

python benchmarks/gpu.py            # needs about 60 GB of GPU memory
python benchmarks/gpu.py --smoke    # two narrow layers on any device, to check this script
"""

import random
import sys

import harness
import reference
import torch
import transformers
from harness import measure, row
from tokenizers import Tokenizer, models, pre_tokenizers

import mechx

WORDS = [f"w{index}" for index in range(1000)]
LLAMA_3_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_key_value_heads": 8,
}
SMOKE = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 8}


def random_model(config: transformers.PretrainedConfig, dtype: torch.dtype) -> mechx.Model:
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token=WORDS[0]))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        hf = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    return mechx.Model(hf, transformers.PreTrainedTokenizerFast(tokenizer_object=words))


def random_pairs() -> mechx.Task:
    """32 pairs of 14 tokens that differ in three, like the reference ones."""
    rng, pairs = random.Random(0), []
    for _ in range(32):
        *clean, answer, wrong = rng.sample(WORDS, 16)
        corrupt = [rng.choice(WORDS) if place in (2, 4, 10) else word for place, word in enumerate(clean)]
        pairs.append(
            {
                "clean": " ".join(clean),
                "corrupt": " ".join(corrupt),
                "answer": f" {answer}",
                "wrong": f" {wrong}",
            }
        )
    return mechx.Task(pairs)


def main() -> None:
    shape, task = SMOKE if "--smoke" in sys.argv else {}, random_pairs()
    if not shape and not torch.cuda.is_available():
        sys.exit("There is no GPU. Try --smoke.")
    harness.header()
    model = random_model(transformers.GPT2Config(**shape), torch.float32)
    plain = reference.forward_pass(model, task)[0]
    empty = mechx.evaluate(model, task, mechx.Circuit.from_edges(model, []))
    for share in (0.01, 0.003):
        timing = measure(
            lambda share=share, model=model: mechx.acdc(model, task, threshold=share * empty, progress=False)
        )
        trials = timing.result.info["trials"]
        row(
            "ACDC, GPT-2 shape, fp32",
            timing,
            plain,
            note=f"{trials:,} trials; {6000 * timing.seconds / trials:.1f} s for 6,000",
        )
    model = random_model(transformers.LlamaConfig(**LLAMA_3_8B | shape), torch.bfloat16)
    timing = measure(lambda: mechx.eap(model, task, steps=1, progress=False), repeats=3)
    row(
        "EAP, Llama-3-8B shape, bf16",
        timing,
        reference.forward_pass(model, task)[0],
        note=f"{len(timing.result):,} edges",
    )


if __name__ == "__main__":
    main()
