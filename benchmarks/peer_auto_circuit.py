"""Times auto-circuit on a model and a pairs file. Runs in an environment of its own, without mechx."""

import json
import resource
import sys
import time
from pathlib import Path

import torch
from auto_circuit.data import PromptDataLoader, PromptDataset
from auto_circuit.experiment_utils import load_tl_model
from auto_circuit.prune_algos.mask_gradient import mask_gradient_prune_scores
from auto_circuit.utils.ablation_activations import src_ablations
from auto_circuit.utils.graph_utils import patch_mode, patchable_model


def main() -> None:
    rows = [json.loads(line) for line in Path(sys.argv[2]).read_text().splitlines()]
    cpu = torch.device("cpu")
    model = load_tl_model(sys.argv[1], cpu)
    clean, corrupt, answer, wrong = (
        model.to_tokens([row[column] for row in rows], prepend_bos=False)
        for column in ("clean", "corrupt", "answer", "wrong")
    )
    loader = PromptDataLoader(
        PromptDataset(clean, corrupt, list(answer), list(wrong)), None, 0, batch_size=len(rows)
    )
    model = patchable_model(model, factorized=True, slice_output="last_seq", separate_qkv=True, device=cpu)
    start = time.perf_counter()
    mask_gradient_prune_scores(model, loader, None, "logit", "avg_diff", mask_val=0.0)
    seconds = {"eap": time.perf_counter() - start}
    start = time.perf_counter()
    mask_gradient_prune_scores(
        model, loader, None, "logit", "avg_diff", integrated_grad_samples=4
    )  # 5 passes
    seconds["eap-ig"] = time.perf_counter() - start
    with torch.no_grad(), patch_mode(model, src_ablations(model, corrupt)):
        start = time.perf_counter()
        model(clean)  # each ACDC trial, and each circuit evaluated, is one such pass
        seconds["trial"] = time.perf_counter() - start
    with torch.no_grad():
        start = time.perf_counter()
        src_ablations(model, corrupt)
        seconds["evaluate"] = seconds["trial"] + time.perf_counter() - start
    print(json.dumps({**seconds, "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6}))


if __name__ == "__main__":
    main()
