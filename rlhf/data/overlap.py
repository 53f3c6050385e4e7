"""Parting a row's prompt from its replies, so that what the row says twice is read once."""

import os
import re

from rlhf.data.chats import as_chat
from rlhf.data.fields import Fields
from rlhf.types import Columns, Messages

Content = str | Messages
# Where the assistant's turn starts, in a conversation that is one string.
_TURN_MARKER = re.compile(
    r"\b(?:Assistant|ASSISTANT):|^(?:#+ ?)?(?:[Aa]ssistant|Response|Answer|AI|Bot|GPT):\n?|\[/INST\]"
    r"|<\|im_start\|>assistant\n|<\|assistant\|>\n?|assistant<\|end_header_id\|>\n\n|<start_of_turn>model\n",
    re.MULTILINE,
)


def marked_prompt(chosen: str, rejected: str) -> str | None:
    """What two whole texts share, up to the start of the assistant's last shared turn. None if no marker shows it."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071  (these are texts, not paths)
    markers = list(_TURN_MARKER.finditer(shared))
    return shared[: markers[-1].end()] if markers else None


def shared_words(chosen: str, rejected: str) -> str:
    """The whole words with which both texts begin."""
    prefix = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    end = max(prefix.rfind(" "), prefix.rfind("\n") + 1, 0)  # a space belongs to the next word
    return prefix[:end]


def without_repeated_text(fields: Fields, prompt: Content, replies: list[Content]) -> list[Content]:
    """Replies of text that each begin with the prompt's last words, and go on, are whole texts that hold the prompt."""
    words = (prompt if isinstance(prompt, str) else prompt[-1]["content"] if prompt else "").strip()
    texts = [reply.lstrip() for reply in replies if isinstance(reply, str) and reply.lstrip().startswith(words)]
    if not words or len(texts) < len(replies) or (len(replies) == 1 and words.isalnum()):
        return replies
    rests = [text[len(words) :] for text in texts]
    if any(not re.search(r"\w", rest) or (words[-1] + rest[0]).isalnum() for rest in rests):
        return replies
    fields.notes.append("the reply begins with its prompt, which is read only once.")
    follows_directly = isinstance(prompt, str) and prompt == prompt.rstrip()
    return [rest if follows_directly else rest.lstrip() for rest in rests]


def parted_chats(fields: Fields, prompt: Messages, replies: list[Messages]) -> tuple[Messages, list[Messages]]:
    """The messages before the replies, and each reply's own. A pair's replies begin where its sides part."""
    if (
        prompt
        and prompt[-1]["role"] == "assistant"
        and any(_holds(reply[-1], prompt[-1]) for reply in replies if reply)
    ):
        prompt = prompt[:-1]  # it ends in one of the replies, or in the words with which that begins
    joined = [_without_repeated_messages(fields, prompt, reply) for reply in replies]
    if len(joined) == 1:
        return joined[0][0], [joined[0][1]]
    (prompt, chosen), (other_prompt, rejected) = joined
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    first_roles = {side[shared]["role"] for side in (chosen, rejected)}
    if prompt != other_prompt or not (prompt or shared) or first_roles != {"assistant"}:
        raise fields.error(
            "chosen and rejected must share their first messages, with any images, and part at one of the assistant's. "
            "If they are the replies alone, add a prompt column, or name one in data.prompt_key."
        )
    return prompt + chosen[:shared], [chosen[shared:], rejected[shared:]]


def _without_repeated_messages(fields: Fields, prompt: Messages, reply: Messages) -> tuple[Messages, Messages]:
    """A reply that opens with the system or the user either repeats the prompt, or is the chat's next turn."""
    if not prompt or not reply or reply[0]["role"] not in ("system", "user"):
        return prompt, reply
    system = prompt[:1] if prompt[0]["role"] == "system" and reply[0]["role"] != "system" else []
    place = 0  # in the reply, after the last of the prompt's messages that has been found there
    for message in prompt[len(system) :]:
        place = next((at + 1 for at in range(place, len(reply)) if _holds(reply[at], message)), len(reply) + 1)
    if place <= len(reply):
        return system + reply[:place], reply[place:]
    if prompt[-1] == reply[0]:
        return prompt, reply[1:]
    if prompt[-1]["role"] == "user" or reply[0]["role"] == "system":
        raise fields.error(
            f"the prompt and the reply each have a {reply[0]['role']}'s message of their own, and these differ. "
            "Take it out of the reply, or list the prompt's column in data.ignore."
        )
    return prompt, reply


def _holds(message: Columns, other: Columns) -> bool:
    """Whether `message` says all that `other` does."""
    words, own_words = other["content"].strip(), message["content"].strip()
    has_words = own_words.startswith(words) if other["role"] == "assistant" else words in own_words
    return message["role"] == other["role"] and has_words and other.get("tool_calls") == message.get("tool_calls")


def is_within(content: Content, chat: Messages) -> bool:
    return all(any(_holds(message, wanted) for message in chat) for wanted in as_chat(content))
