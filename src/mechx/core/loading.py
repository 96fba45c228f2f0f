"""Loading models and tokenizers by name, and telling what kind of model one is."""

import os
from typing import Any, Literal

import torch

from mechx.errors import MechxError, check_choice
from mechx.files import PathLike

Kind = Literal["causal", "masked", "classifier", "seq2seq"]
DTYPES = ("float32", "bfloat16", "float16", "float64")
SUPPORTED = "causal and masked language models, text classifiers and encoder-decoders"


def kind_of(hf: Any) -> Kind:
    from transformers import PreTrainedModel

    names = [cls.__name__ for cls in type(hf).__mro__]
    if isinstance(hf, PreTrainedModel) and hf.main_input_name == "input_ids":
        if any(name.endswith("ForSequenceClassification") for name in names):
            return "classifier"
        if any(name.endswith("ForMaskedLM") for name in names):
            return "masked"
        if hf.can_generate():
            return "seq2seq" if hf.config.is_encoder_decoder else "causal"
    raise MechxError(
        f"{names[0]} is not supported. mechx explains {SUPPORTED} from transformers; "
        "load the model with its head, for example through AutoModelForCausalLM."
    )


def load_model(
    name: PathLike, device: str | None, dtype: str | torch.dtype | None, hub: dict[str, Any]
) -> Any:
    import transformers

    if not isinstance(name, str | os.PathLike):
        raise MechxError(
            f"A model is a hub name, a folder or a transformers model; got {type(name).__name__}."
        )
    if isinstance(dtype, str):
        check_choice("dtype", dtype, DTYPES)
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        config = transformers.AutoConfig.from_pretrained(name, **hub)
        hf = _auto_class(config).from_pretrained(
            name,
            dtype=dtype or torch.float32,
            weights_only=True,
            device_map="auto" if device == "auto" else None,
            **hub,
        )
        if getattr(config, "attn_logit_softcapping", None):
            hf.set_attn_implementation("eager")  # SDPA has no soft cap
        return hf if device == "auto" else hf.to(device)
    except (OSError, ValueError, RuntimeError, ImportError, AssertionError) as error:
        raise MechxError(f"Cannot load the model {str(name)!r}: {error}") from error


def _auto_class(config: Any) -> Any:
    import transformers

    saved_as = (config.architectures or ["CausalLM"])[0]
    if saved_as.endswith("ForSequenceClassification"):
        return transformers.AutoModelForSequenceClassification
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if saved_as.endswith(("ForMaskedLM", "ForPreTraining")):
        return transformers.AutoModelForMaskedLM
    if saved_as.endswith(("CausalLM", "LMHeadModel", "ForConditionalGeneration")):
        return transformers.AutoModelForCausalLM
    raise MechxError(
        f"{config.name_or_path} is a {saved_as}, which is not supported. mechx explains {SUPPORTED}."
    )


def load_tokenizer(name: str, hub: dict[str, Any]) -> Any:
    from transformers import AutoTokenizer

    advice = "Pass one: Model(model, tokenizer)."
    if not name:
        raise MechxError(f"This model has no tokenizer. {advice}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **hub)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise MechxError(f"Cannot load a tokenizer from {name!r}. {advice} ({error})") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what a folder without tokenizer files gives
        raise MechxError(f"{name!r} holds no tokenizer. {advice}")
    return tokenizer
