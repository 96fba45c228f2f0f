"""Leave one unit out."""

from collections.abc import Sequence

import numpy as np

from mechx.core.scores import Scores
from mechx.features.case import Explained, check_masks, open_case
from mechx.features.prompt import Text, Units
from mechx.features.scalarizers import Scalarizer
from mechx.features.steps import Runner, Steps, method
from mechx.features.targets import Answer


@method
def occlusion(
    model: Explained,
    text: Text,
    *,
    target: Answer | None = None,
    foil: Answer | None = None,
    units: Units = "word",
    fixed: Sequence[str] = (),
    replacement: str | None = None,
    scalarizer: Scalarizer | None = None,
    by_token: bool = False,
    max_new_tokens: int = 32,
    batch_size: int | None = None,
    progress: bool = True,
) -> Steps[Scores]:
    """How much the target's value falls when each unit alone is absent.

    These options are shared by the methods that explain a text:

    - `model`: a `Model`; or, for methods that only remove text, a function from text to text or a number.
    - `text`: a string or chat messages.
    - `target`, `foil`: a label, masked word or answer. The value is the target's mean log-probability per
      token, minus the foil's. Without a target, the model's own answer of up to `max_new_tokens` is used.
    - `units`: a kind of unit, or a list of pieces of the text. `fixed` lists parts that always stay.
    - `replacement`: what stands in for an absent unit, which is otherwise deleted.
    - `scalarizer`: "log_prob"; or "cosine", "bertscore", "nli" or a function(answer, reference), which
      compare a fresh answer with the target as text.
    - `by_token`: a column for each token of the answer.
    """
    runner = Runner(model, batch_size, progress)
    case = yield from open_case(
        runner, text, target, foil, units, fixed, by_token, max_new_tokens, replacement, scalarizer
    )
    count = len(case.prompt)
    check_masks(count + 1, count)
    values = yield from case.values(~np.eye(count + 1, count, dtype=bool))
    return case.scores(values[-1] - values[:-1], value=float(values[-1].mean()))
