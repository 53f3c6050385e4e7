"""The endpoint's Responses and Messages APIs, as their real clients see them."""

import json

import anthropic
import openai
import pytest
from scripted import CHAT, json_call, played, tokenizer_of

PARAMETERS = {"type": "object", "properties": {"a": {"type": "string"}}}
TURNS = ["<think>Hm.</think>So:" + json_call("add", '{"a": "東"}'), "It is 7.</s>"]


def by_chat_completions(base_url, api_key):
    client, messages = (
        openai.OpenAI(base_url=base_url, api_key=api_key),
        [{"role": "system", "content": "Be brief."}, *CHAT],
    )
    tools = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": PARAMETERS}}]
    first = client.chat.completions.create(model="any", messages=messages, tools=tools).choices[0].message
    messages += [first, {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "7"}]
    client.chat.completions.create(model="any", messages=messages, tools=tools)
    return 1


def by_responses(base_url, api_key, how):
    client = openai.OpenAI(base_url=base_url, api_key=api_key, _strict_response_validation=True)

    def ask(**options):
        tools = [{"type": "function", "name": "add", "description": "Adds.", "parameters": PARAMETERS}]
        options |= {"model": "any", "instructions": "Be brief.", "tools": tools}
        if how != "stream":
            return client.responses.create(**options)
        with client.responses.stream(**options) as stream:
            deltas = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
            assert deltas == stream.get_final_response().output_text
            return stream.get_final_response()

    first = ask(input="hi")
    reasoning, _, call = first.output
    assert (reasoning.content[0].text, first.output_text, json.loads(call.arguments)) == ("Hm.", "So:", {"a": "東"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "7"}
    second = (
        ask(input=[result], previous_response_id=first.id) if how == "id" else ask(input=[*CHAT, *first.output, result])
    )
    return float((second.output_text, second.status) == ("It is 7.", "completed"))


def by_messages(base_url, api_key, how):
    client = anthropic.Anthropic(base_url=base_url, api_key=api_key, _strict_response_validation=True)

    def ask(messages):
        tools = [{"name": "add", "description": "Adds.", "input_schema": PARAMETERS}]
        options = {"model": "any", "max_tokens": 500, "system": "Be brief.", "tools": tools, "messages": messages}
        if how != "stream":
            return client.messages.create(**options)
        with client.messages.stream(**options) as stream:
            return stream.get_final_message()

    first = ask(CHAT)
    thinking, words, call = first.content
    assert (thinking.thinking, words.text, call.input, first.stop_reason) == ("Hm.", "So:", {"a": "東"}, "tool_use")
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "7"}]}
    second = ask([*CHAT, {"role": "assistant", "content": first.content}, result])
    return float((second.content[0].text, second.stop_reason) == ("It is 7.", "end_turn"))


@pytest.mark.parametrize(
    ("agent", "how"),
    [
        (by_responses, "whole"),
        (by_responses, "stream"),
        (by_responses, "id"),
        (by_messages, "whole"),
        (by_messages, "stream"),
    ],
)
def test_the_policy_sees_the_same_tokens_as_through_chat_completions(agent, how):
    tokenizer = tokenizer_of("qwen3")
    expected = played(tokenizer, TURNS, agent=by_chat_completions)
    sample = played(tokenizer, TURNS, f"env.kwargs.how={how}", agent=agent)
    assert sample.reward == 1 and sample.trajectories == expected.trajectories and sample.turns == expected.turns


def test_each_client_raises_its_own_errors_and_sees_a_cut():
    def agent(base_url, api_key):
        responses = openai.OpenAI(base_url=base_url, api_key=api_key).responses
        with pytest.raises(openai.BadRequestError, match=r"tools.0"):
            responses.create(model="any", input="hi", tools=[{"type": "web_search"}])
        with pytest.raises(openai.NotFoundError, match="no such response"):
            responses.create(model="any", input="hi", previous_response_id="resp_1")
        for url, message in (("/etc/hostname", "should match pattern"), ("data:image/png;base64,AA", "env.max_images")):
            with pytest.raises(openai.BadRequestError, match=message):
                responses.create(
                    model="any", input=[{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]
                )
        assert responses.create(model="any", input="hi", max_output_tokens=2).status == "incomplete"

        with pytest.raises(anthropic.AuthenticationError):
            anthropic.Anthropic(base_url=base_url, api_key="wrong").messages.create(
                model="a", max_tokens=2, messages=CHAT
            )
        messages = anthropic.Anthropic(base_url=base_url.removesuffix("/v1"), api_key=api_key).messages
        with pytest.raises(anthropic.BadRequestError, match=r"messages.0.content.0.type"):
            messages.create(model="a", max_tokens=2, messages=[{"role": "user", "content": [{"type": "document"}]}])
        return float(messages.create(model="a", max_tokens=2, messages=CHAT).stop_reason == "max_tokens")

    assert played(tokenizer_of("qwen3"), ["Long words</s>"] * 2, agent=agent).reward == 1
