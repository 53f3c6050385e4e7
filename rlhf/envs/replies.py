"""Reading a turn of the policy: its reasoning, its words and its calls of tools."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import parse_response

from rlhf.envs.response_templates import ResponseTemplate
from rlhf.envs.tools import ToolCall, as_call, calls_in_json
from rlhf.errors import first_line
from rlhf.types import Columns

REASONING_TAGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "<|channel>thought": "<channel|>",
}
_PARSE_ERRORS = (ValueError, KeyError, TypeError, RecursionError)


class Reply(NamedTuple):
    reasoning: str
    content: str
    calls: list[ToolCall]

    def as_message(self) -> Columns:
        """Returns the reply as TRL gives it to a reward."""
        message: Columns = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if calls := [call.as_in_a_message() for call in self.calls if not call.fault]:
            message["tool_calls"] = calls
        return message


@dataclass(frozen=True)
class ReplyReader:
    response_template: ResponseTemplate | None  # with None, only calls in plain JSON are read
    reasoning_tags: Sequence[str]  # those of REASONING_TAGS that the chat template knows

    def read(self, prompt: str, text: str, end_token: str, tools: Sequence[Any]) -> Reply:
        """`end_token` is empty if the turn was cut off. With no `tools`, nothing is taken for a call."""
        reasoning, answer = self._split_reasoning(prompt, text, is_cut_off=not end_token)
        parsed, fault = self._parsed(answer, end_token, tools)
        reasoning = reasoning or parsed.get("thinking") or parsed.get("reasoning_content") or ""
        content = str(parsed.get("content", "")).removesuffix(end_token)
        calls = _calls_of(parsed)
        is_structured = bool(parsed.keys() - {"role", "content"})
        if (calls and not tools) or (not is_structured and content.strip() in ("", answer.strip())):
            content = answer  # the parser strips spaces, and drops what it cannot place
        if not tools:
            return Reply(reasoning, content, [])
        if calls and not any(call.fault for call in calls):
            return Reply(reasoning, content, calls)
        words = content if "thinking" in parsed else answer  # a call in the reasoning is only a thought
        if calls := calls_in_json(words):
            return Reply(reasoning, words.partition("<tool_call>")[0] if "<tool_call>" in words else "", calls)
        return Reply(reasoning, content, [ToolCall("", {}, f"the call is malformed: {fault}")] if fault else [])

    def own_calls(self, text: str, end_token: str, tools: Sequence[Any]) -> list[ToolCall]:
        """Returns only the calls that the response template finds."""
        return _calls_of(self._parsed(text, end_token, tools)[0])

    def _split_reasoning(self, prompt: str, text: str, is_cut_off: bool) -> tuple[str, str]:
        for opening in self.reasoning_tags:
            if prompt.rstrip().endswith(opening) or text.lstrip().startswith(opening):
                reasoning, closing, answer = text.lstrip().removeprefix(opening).partition(REASONING_TAGS[opening])
                # A model may pass over the reasoning that its prompt has opened, but not over what it opens itself.
                if closing or is_cut_off or text.lstrip().startswith(opening):
                    return reasoning.strip(), answer.lstrip()
        return "", text

    def _parsed(self, text: str, end_token: str, tools: Sequence[Any]) -> tuple[Columns, str | None]:
        """Some syntaxes need the end token to close a call, and others would take it for a part of the arguments."""
        fault = None
        if self.response_template:
            for whole in (text + end_token, text):
                try:
                    return parse_response(whole, self.response_template, prefix="", tools=list(tools)), None
                except _PARSE_ERRORS as error:
                    fault = first_line(error)
        return {}, fault


def _calls_of(parsed: Columns) -> list[ToolCall]:
    return [as_call(call.get("function") if isinstance(call, dict) else None) for call in parsed.get("tool_calls", ())]
