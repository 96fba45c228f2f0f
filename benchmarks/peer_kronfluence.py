"""kronfluence on a causal language model, with the settings that mechx uses by default."""

from tempfile import TemporaryDirectory

import numpy as np
import torch


def scores(hf, modules: list[str], train: torch.Tensor, queries: torch.Tensor, strategy: str) -> np.ndarray:
    """[example, query] for rows of token ids. It wraps and freezes `hf` for good, so pass a copy."""
    from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task, prepare_model

    class LanguageModelling(Task):
        def compute_train_loss(self, batch, model, sample=False):
            logits, labels = model(batch[0]).logits[:, :-1].flatten(0, 1), batch[0][:, 1:].flatten()
            if sample:
                labels = torch.multinomial(logits.detach().softmax(-1), 1)[:, 0]
            return torch.nn.functional.cross_entropy(logits, labels, reduction="sum")

        def compute_measurement(self, batch, model):
            return self.compute_train_loss(batch, model)

        def get_influence_tracked_modules(self):
            return modules

    task, examples = LanguageModelling(), torch.utils.data.TensorDataset(train)
    with TemporaryDirectory() as folder:
        analyzer = Analyzer(
            "run", prepare_model(hf, task), task, cpu=True, disable_tqdm=True, output_dir=folder
        )
        arguments = FactorArguments(strategy=strategy)
        analyzer.fit_all_factors("factors", examples, per_device_batch_size=16, factor_args=arguments)
        analyzer.compute_pairwise_scores(
            "scores",
            "factors",
            torch.utils.data.TensorDataset(queries),
            examples,
            per_device_query_batch_size=len(queries),
            per_device_train_batch_size=16,
            score_args=ScoreArguments(damping_factor=None),  # a tenth of each layer's mean eigenvalue
        )
        return analyzer.load_pairwise_scores("scores")["all_modules"].T.double().numpy()
