"""The tokens that a reward model which rlhf trained reads. Training and scoring both come here, and so agree."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from rlhf.data.chats import as_chat
from rlhf.data.prompts import render_whole, template_variables
from rlhf.data.special_tokens import added_ids, with_start
from rlhf.types import Messages, Prompt, Tokenizer

CONFIG_KEY = "rlhf_reads"  # in the model's config.json


class RewardInput(NamedTuple):
    """How the model read its training pairs. With `both`, it read each as its prompt was given."""

    form: Literal["chat", "text", "both"]
    template_kwargs: Mapping[str, object]


def chat_text(tokenizer: Tokenizer, prompt: Prompt, response: str, template_kwargs: Mapping[str, object]) -> str:
    chat = joined(as_chat(prompt.content), as_chat(response, "assistant"))
    variables = template_variables(prompt, template_kwargs)
    return render_whole(tokenizer, chat, f"{prompt.row}, for the reward model", variables, prompts_for_a_turn=False)


def joined(prompt: Messages, reply: Messages) -> Messages:
    """A prompt that ends in the assistant's words is continued by the reply, and not answered."""
    if prompt and reply and prompt[-1]["role"] == reply[0]["role"] == "assistant":
        return [*prompt[:-1], reply[0] | {"content": prompt[-1]["content"] + reply[0]["content"]}, *reply[1:]]
    return prompt + reply


def reward_ids(tokenizer: Tokenizer, encoded: list[int], is_chat: bool) -> list[int]:
    """Returns what a reward model reads.

    A plain text gets the start and end tokens, which a chat has from its template.

    transformers scores the last token that is not padding, so any at the end is left out.
    """
    ids = list(encoded) if is_chat else with_start(list(encoded), added_ids(tokenizer)[0])
    if not is_chat and ids[-2:-1] == [tokenizer.eos_token_id] and tokenizer.decode(ids[-1:]).isspace():
        ids.pop()  # the text was saved with its end token and a new line
    if not is_chat and tokenizer.eos_token_id is not None and ids[-1:] != [tokenizer.eos_token_id]:
        ids.append(tokenizer.eos_token_id)
    while len(ids) > 1 and ids[-1] == padding_id(tokenizer):
        ids.pop()
    return ids


def end_of(ids: list[int], limit: int, bos: int | None) -> list[int]:
    """A text that is too long keeps its end, where the reply is, and its start token."""
    kept = ids[:1] if ids[:1] == [bos] else []
    return ids if len(ids) <= limit else kept + ids[len(kept) - limit :]


def padding_id(tokenizer: Tokenizer) -> int | None:
    return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
