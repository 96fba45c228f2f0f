"""Chat messages as one text, and which stretches of a text belong to the chat template."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from mechx.errors import MechxError
from mechx.features.units import Span

Messages = Sequence[Mapping[str, str]]

BLANK = "\ue000content\ue001"  # stands where a message's content goes
CONVERSATIONS = (["user"], ["system", "user"], ["user", "assistant", "user"], ["user", "assistant"])


def check_messages(messages: Any) -> None:
    if not isinstance(messages, Sequence) or not messages:
        raise MechxError(f"The text must be a string or a list of chat messages; got {messages!r:.60}.")
    if all(isinstance(message, str | list) for message in messages):
        raise MechxError("This method explains one text. For several, call mechx.explain_all(model, texts).")
    for number, message in enumerate(messages):
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise MechxError(f"Message {number} needs a 'role' and a 'content', both strings.")


def render(tokenizer: Any, messages: Messages) -> str:
    """The prompt for the assistant's next turn, or for the rest of its last one."""
    if not tokenizer.chat_template:
        raise MechxError("This model's tokenizer has no chat template. Pass the prompt as a string.")
    try:
        return _apply(tokenizer, messages, continued=messages[-1]["role"] == "assistant")
    except (TemplateError, ValueError) as error:
        raise MechxError(f"The model's chat template refuses these messages: {error}") from error


def _apply(tokenizer: Any, messages: Messages, continued: bool = False, opened: bool = True) -> str:
    return tokenizer.apply_chat_template(
        [dict(message) for message in messages],
        tokenize=False,
        add_generation_prompt=opened and not continued,
        continue_final_message=continued,
    )


def template_spans(tokenizer: Any, text: str, messages: Messages | None = None) -> tuple[list[Span], bool]:
    """The stretches of `text` that the template wrote, and whether it wrote the text's beginning."""
    marks = [token for token in tokenizer.get_added_vocab() if token in text and token.strip()]
    if not tokenizer.chat_template or not (messages or marks):
        return [], False
    conversations = [[{"role": role} for role in roles] for roles in CONVERSATIONS]
    openings, parts = set(), set()
    for conversation in (*conversations, *([messages] if messages else [])):
        for opened in (True, False):
            try:
                frame = _apply(tokenizer, [{**m, "content": BLANK} for m in conversation], opened=opened)
            except TemplateError:  # such as a template with no system role
                continue
            openings.add(frame.split(BLANK)[0])
            parts.update(frame.split(BLANK))
    # Text put together by hand may begin or end at any of the template's marks.
    parts |= {
        part[m.start() :] for part in parts for mark in marks for m in re.finditer(re.escape(mark), part)
    }
    found = [part for part in parts if part.strip() and part in text]
    spans = [match.span() for part in found for match in re.finditer(re.escape(part), text)]
    return spans, bool(messages) or any(opening and text.startswith(opening) for opening in openings)


def transcript(messages: Messages) -> tuple[str, list[Span]]:
    """Messages for a function, which has no template: a text to show, and each content's place in it."""
    text, contents = "", []
    for message in messages:
        text += f"{message['role']}: "
        contents.append((len(text), len(text) + len(message["content"])))
        text += message["content"] + "\n"
    return text, contents
