"""Loading models and tokenizers by name, and telling what kind of model one is."""

import os
import pickle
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


def check_adapters(wrapper: Any) -> None:
    """Refuse the PEFT methods that act in the wrapper's forward pass, which mechx does not call."""
    config = getattr(wrapper, "active_peft_config", None)
    name = "aLoRA" if getattr(config, "alora_invocation_tokens", None) else type(config).__name__
    if getattr(config, "is_prompt_learning", False) or name in ("aLoRA", "XLoraConfig"):
        raise MechxError(
            f"PEFT's {name.removesuffix('Config')} is not supported: it acts outside the wrapped model. "
            "Adapters inside the model, such as LoRA, work. For the model without it, pass .get_base_model()."
        )


def load_model(
    name: PathLike,
    device: str | None,
    dtype: str | torch.dtype | None,
    hub: dict[str, Any],
    headless: bool = False,
) -> Any:
    """`headless` loads a model for its hidden states alone."""
    import transformers
    from safetensors import SafetensorError

    if not isinstance(name, str | os.PathLike):
        raise MechxError(
            f"A model is a hub name, a folder or a transformers model; got {type(name).__name__}."
        )
    if isinstance(dtype, str):
        check_choice("dtype", dtype, DTYPES)
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        config = transformers.AutoConfig.from_pretrained(name, **hub)
        hf, found = (transformers.AutoModel if headless else _auto_class(config)).from_pretrained(
            name,
            dtype=dtype or torch.float32,
            weights_only=True,
            device_map="auto" if device == "auto" else None,
            output_loading_info=True,
            **hub,
        )
        used = [key for key, _ in hf.named_parameters() if not (headless and key.startswith("pooler."))]
        if missing := [key for key in used if key in found["missing_keys"]]:
            others = (
                f" It has others, such as {min(found['unexpected_keys'])}."
                if found["unexpected_keys"]
                else ""
            )
            raise MechxError(
                f"The checkpoint {str(name)!r} lacks {len(missing)} of {len(used)} weights, such as "
                f"{missing[0]}, which would be random.{others} Save it again with save_pretrained, from the "
                "unwrapped model; or load it yourself and pass the model."
            )
        if getattr(config, "attn_logit_softcapping", None):
            hf.set_attn_implementation("eager")  # SDPA has no soft cap
        return hf if device == "auto" else hf.to(device)
    except (SafetensorError, pickle.UnpicklingError, EOFError) as error:
        raise MechxError(
            f"Cannot load the model {str(name)!r}: its weights file is damaged or a git LFS pointer. "
            f"Download it again, or run git lfs pull. ({error})"
        ) from error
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
