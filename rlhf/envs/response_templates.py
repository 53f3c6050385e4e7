"""Descriptions of each family's replies, for transformers' `parse_response`.

Most come with the tokenizer or from TRL. The three here are those that TRL lacks, or has only in part.
"""

import copy
from collections.abc import Iterator
from typing import Any

from rlhf.types import Tokenizer

ResponseTemplate = dict[str, Any]


def _described(calls: dict[str, object], **other_fields: dict[str, object]) -> ResponseTemplate:
    as_a_call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"tool_calls": {"repeats": True, "content": "json", "transform": as_a_call} | calls, **other_fields}
    return {"start_anchor_pattern": r"\A", "fields": fields}


_MISTRAL = _described(
    {
        "open_pattern": r"\[TOOL_CALLS\](?P<name>[\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])|</s>",
    },
    content={},
)
_DSML = "\uff5cDSML\uff5c ?"  # DeepSeek's markup, from V3.2 on
_DEEPSEEK = _described(
    {
        "open_pattern": rf'(?:<{_DSML}\w*calls>\s*)?<{_DSML}invoke name="(?P<name>[^"]+)">',
        "close_pattern": rf"</{_DSML}invoke>\s*(?:</{_DSML}\w*calls>)?",
        "content": "xml-inline",
        "content_args": {"tag_pattern": rf'<{_DSML}parameter name="(?P<key>[^"]+)"[^>]*>(?P<value>.*?)</{_DSML}par'},
    },
    content={},
)
# The template of gpt-oss names the tool before the channel, and the model itself usually names it after.
_GPT_OSS = _described(
    {
        "open_pattern": r"to=functions\.(?P<name>[\w.-]+)(?:(?!<\|message\|>).){0,60}<\|message\|>",
        "close_pattern": r"<\|(?:call|end|return)\|>",
    },
    thinking={"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
    content={"open_pattern": r"<\|channel\|>(?:final|commentary)<\|message\|>", "close": ["<|return|>", "<|end|>"]},
)


def candidates(tokenizer: Tokenizer) -> Iterator[ResponseTemplate]:
    if own := getattr(tokenizer, "response_template", None):
        yield _adapted(own)
    yield from map(_adapted, (_MISTRAL, _DEEPSEEK, _GPT_OSS))
    from trl import chat_template_utils

    for name, value in vars(chat_template_utils).items():
        if name.endswith("_template") and isinstance(value, dict):
            yield _adapted(value)


def _adapted(template: ResponseTemplate) -> ResponseTemplate:
    # `ReplyReader` reads <think> tags itself, and only if the chat template knows them. Qwen 2.5's does not.
    fields = {name: field for name, field in template["fields"].items() if "</think>" not in str(field)}
    if "content" in fields:  # or the words after a call would replace those before it
        fields["content"] = fields["content"] | {"repeats": True, "join": ""}
    if "tool_calls" in fields:
        fields["tool_calls"] = _for_any_name_and_value(fields["tool_calls"])
    return template | {"fields": fields}


def _for_any_name_and_value(calls: dict[str, Any]) -> dict[str, Any]:
    """A tool's name may have a hyphen. A text keeps the spaces around it, which in code are its indentation."""
    calls = copy.deepcopy(calls)
    if "open_pattern" in calls:
        calls["open_pattern"] = calls["open_pattern"].replace(r"(?P<name>\w+)", r"(?P<name>[\w.-]+)")
    options = calls.get("content_args", {})
    if options.get("value_parser", {}).get("name") == "text":
        options["value_parser"]["args"] = {"strip": False}
        options["tag_pattern"] = options["tag_pattern"].replace(r"\s*(?P<value>.*?)\s*", r"\n?(?P<value>.*?)\n?")
    return calls
