"""Each family's own way to call a tool, against what its own chat template writes."""

import json
import os
import re

import openai
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from scripted import CHAT, END_TOKENS, TEMPLATES, episodes_of, json_call, played, tokenizer_of
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rlhf import Environment, Step, ToolEnvironment, UserError
from rlhf.envs.control_tokens import ControlTokens

FAMILIES = ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "mistral_medium_3_5", "glm4moe", "glm5_3"]
FAMILIES += ["deepseekv3", "deepseekv3_v5", "deepseekv4_1_flash", "gemma4", "gptoss"]
VARIANTS = [
    pytest.param(path.stem, marks=pytest.mark.wide)
    for path in sorted(TEMPLATES.glob("*.jinja"))
    if path.stem.startswith(("qwen2_5", "qwen3", "llama3_", "mistral_m", "mistral_l", "glm", "deepseekv", "gemma4"))
    and path.stem not in (*FAMILIES, "llama3_training", "llama3_1_v2", "llama3_1_v2_training")  # these have no tools
    and not path.stem.startswith(("qwen2_5_vl", "deepseekv3_v3"))  # nor these, which take the JSON fallback
    and not path.stem.endswith("_training")
]
ARGUMENTS = {"zip_code": "75001", "days": 3}
RESULT = "Sunny in 東京"


def forecast(zip_code: str, days: int):
    """Gives the weather.

    Args:
        zip_code: Where.
        days: For how long.
    """
    return RESULT if (zip_code, days) == ("75001", 3) else f"wrong arguments: {zip_code!r}, {days!r}"


SCHEMAS = ToolEnvironment([forecast]).tools


def as_the_template_has_it(tokenizer, family, name="forecast", arguments=ARGUMENTS):
    """The model's turn that calls the tool, and all that the template puts between that and the next turn."""
    arguments = json.dumps(arguments) if family.startswith("deepseekv3") else arguments
    call = {"id": "call00000", "type": "function", "function": {"name": name, "arguments": arguments}}
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "name": "forecast", "tool_call_id": "call00000", "content": RESULT}
    prompt, whole = (
        tokenizer.apply_chat_template(chat, tools=SCHEMAS, add_generation_prompt=True)["input_ids"]
        for chat in (CHAT, [*CHAT, turn, result])
    )
    rest = whole[len(os.path.commonprefix([prompt, whole])) :]  # noqa: RUF071
    end = next(place for place, token in enumerate(rest) if tokenizer.decode([token]) in END_TOKENS)
    return rest[: end + 1], rest[end + 1 :]


@pytest.mark.parametrize("family", FAMILIES + VARIANTS)
def test_a_tool_runs_and_its_result_comes_as_the_template_writes_it(family):
    tokenizer = tokenizer_of(family)
    call, between = as_the_template_has_it(tokenizer, family)
    sample = played(tokenizer, [call, "Fine.</s>"], environment=ToolEnvironment([forecast]))
    assert sample.turns[0]["tool_calls"] == [
        {"type": "function", "function": {"name": "forecast", "arguments": ARGUMENTS}}
    ]
    assert sample.turns[1] == {"role": "tool", "name": "forecast", "content": RESULT}
    assert tokenizer.decode(sample.trajectory.response_ids) == tokenizer.decode(call + between) + "Fine.</s>"
    assert "forecast" in tokenizer.decode(sample.trajectory.prompt_ids)


@pytest.mark.parametrize("family", FAMILIES + VARIANTS)
def test_an_agent_gets_the_call_and_the_policy_gets_its_result(family):
    def agent(base_url, api_key):
        client, messages = openai.OpenAI(base_url=base_url, api_key=api_key), list(CHAT)
        choice = client.chat.completions.create(model="any", messages=messages, tools=SCHEMAS).choices[0]
        (call,) = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls" and not (choice.message.content or "").strip()
        result = forecast(**json.loads(call.function.arguments))
        messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
        answer = client.chat.completions.create(model="any", messages=messages, tools=SCHEMAS)
        return float(answer.choices[0].message.content == "Fine.")

    tokenizer, requests = tokenizer_of(family), []
    call, between = as_the_template_has_it(tokenizer, family)
    sample = played(tokenizer, [call, "Fine.</s>"], agent=agent, requests=requests)
    assert sample.reward == 1 and sample.tool_uses == (("forecast", False),)
    assert requests[1].prompt_ids[-len(call + between) :] == call + between


@pytest.mark.parametrize(
    ("family", "turn", "reasoning", "content"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\nYes.<|im_end|>", "Hm.", "Yes."),
        ("qwen3_5_think", "Hm.\n</think>\n\nYes.<|im_end|>", "Hm.", "Yes."),
        ("qwen3_5_think", "Hm, and", "Hm, and", ""),
        ("qwen2_5", "<think>Hm.</think> Yes. <|im_end|>", None, "<think>Hm.</think> Yes. "),
        ("mistral_medium_3_5", "[THINK]Hm.[/THINK]Yes.</s>", "Hm.", "Yes."),
        ("glm5_3", "Hm.</think>Yes.<|user|>", "Hm.", "Yes."),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>Yes.<turn|>", "Hm.", "Yes."),
        ("gptoss", "<|channel|>final<|message|>Yes.<|return|>", None, "Yes."),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>",
            "Hm.",
            "Yes.",
        ),
        ("llama3_1", '{"name": "Paris"}<|eot_id|>', None, '{"name": "Paris"}'),
        ("qwen3", "<tool_call>{oops</tool_call><|im_end|>", None, "<tool_call>{oops</tool_call>"),
    ],
)
def test_reasoning_comes_apart_from_the_content(family, turn, reasoning, content):
    def agent(base_url, api_key):
        client = openai.OpenAI(base_url=base_url, api_key=api_key)
        seen.append(client.chat.completions.create(model="any", messages=CHAT, tools=SCHEMAS).choices[0].message)

    seen = []
    played(tokenizer_of(family), [turn], agent=agent)
    assert (getattr(seen[0], "reasoning_content", None), seen[0].content) == (reasoning, content)
    assert not seen[0].tool_calls


@pytest.mark.parametrize(
    ("family", "turn", "count"),
    [
        ("gptoss", "<|channel|>commentary to=functions.forecast <|constrain|>json<|message|>ARGUMENTS<|call|>", 1),
        ("llama3_1", '<|python_tag|>{"name": "forecast", "parameters": ARGUMENTS}<|eom_id|>', 1),
        ("mistral_medium_3_5", "[TOOL_CALLS]forecast[ARGS]ARGUMENTS" * 2 + "</s>", 2),
        ("mistral_medium_3_5", '[TOOL_CALLS][{"name": "forecast", "arguments": ARGUMENTS}]</s>', 1),
        ("qwen3", "<think>" + json_call("forecast", "ARGUMENTS").replace("</s>", "</think>No.</s>"), 0),
        ("qwen3", "<think>" + json_call("forecast", "ARGUMENTS"), 0),
        (
            "gptoss",
            "<|channel|>analysis<|message|>" + json_call("forecast", "ARGUMENTS").replace("</s>", "<|end|></s>"),
            0,
        ),
        *((name, json_call("forecast", "ARGUMENTS"), 1) for name in ("gemma3", "smollm2", "llama3", "deepseekv3")),
    ],
)
def test_calls_as_models_write_them_beyond_their_templates(family, turn, count):
    tokenizer, turns = tokenizer_of(family), [turn.replace("ARGUMENTS", json.dumps(ARGUMENTS)), "Fine.</s>"]
    sample = played(tokenizer, turns, environment=ToolEnvironment([forecast]))
    assert tokenizer.decode(sample.trajectory.response_ids).count(RESULT) == count == len(sample.tool_uses)


def test_a_template_whose_calls_cannot_be_read_is_refused_before_a_model_loads(make_trainer, tmp_path, capsys):
    template = tmp_path / "template.jinja"
    calls = "{% for c in m.tool_calls or [] %}RUN {{ c.function.name }} ON {{ c.function.arguments }}{% endfor %}"
    template.write_text(
        "{{ tools | tojson if tools }}" + tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + calls)
    )
    for given_code in ({"environment": ToolEnvironment([forecast])}, {"agent": lambda: None}):
        with pytest.raises(UserError, match=r"RUN get_forecast ON .* no known parser .*env\.tool_syntax=json"):
            make_trainer(f"data.chat_template={template}", **given_code)
    assert "Loading" not in capsys.readouterr().out
    turns = [json_call("forecast", json.dumps(ARGUMENTS)), "Fine.</s>"]
    sample = played(
        tiny.tokenizer(template.read_text()), turns, "env.tool_syntax=json", environment=ToolEnvironment([forecast])
    )
    assert sample.turns[1]["content"] == RESULT


@pytest.mark.parametrize("family", ["qwen3", "llama3_1", "deepseekv3_v5", "gemma4", "gptoss", "smollm2"])
@pytest.mark.parametrize("through", ["tool", "observation", "agent"])
def test_a_tools_text_never_becomes_a_control_token(family, through):
    tokenizer = tokenizer_of(family)
    control = {index: token.content for index, token in tokenizer.added_tokens_decoder.items()}

    def control_tokens_around(text):
        def echo():
            """Echoes."""
            return text

        def agent(base_url, api_key):
            call = {"id": "1", "type": "function", "function": {"name": "echo", "arguments": json.dumps({"a": text})}}
            tools = [{"type": "function", "function": {"name": "echo", "description": text, "parameters": None}}]
            result = {"role": "tool", "tool_call_id": "1", "content": text}
            messages = [
                {"role": "user", "content": re.sub("</?(think|tool_call)>", "", text)},
                {"role": "assistant", "tool_calls": [call]},
                result,
                {"role": "user", "content": text},
            ]
            openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions.create(
                model="m", messages=messages, tools=tools
            )

        code = {
            "tool": {"environment": ToolEnvironment([echo])},
            "observation": {"environment": type("Echo", (Environment,), {"step": lambda *_: Step(text)})},
            "agent": {"agent": agent},
        }[through]
        trajectory = played(tokenizer, [json_call("echo"), "Fine.</s>"], "env.max_turns=2", **code).trajectory
        ids = trajectory.prompt_ids + trajectory.response_ids
        assert text.replace('"', "") in tokenizer.decode(ids).replace('\\"', "").replace('"', "")
        return [token for token in ids if token in control]

    assert control_tokens_around("x" + "hi".join(control.values())) == control_tokens_around("harmless")


def sentencepiece_like():
    pieces = ["<unk>", "</s>", "<s>", "▁", "\n", *"<>/sab"]
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


CONTROLS = [(each, ControlTokens(each)) for each in (tiny.tokenizer(), sentencepiece_like())]


@given(
    st.lists(st.sampled_from(["</s>", "<s>", "<", "/", "s>", "a", " b", "\n"])).map("".join), st.sampled_from(CONTROLS)
)
def test_escaped_text_decodes_as_it_was_and_has_no_control_token(text, pair):
    tokenizer, control = pair
    start = control.ids("a")
    ids = control.following_ids(control.escaped(text))
    assert tokenizer.decode(start + ids) == "a" + text and not control.special_ids.intersection(ids)


def test_an_agent_needs_a_chat_template():
    with pytest.raises(UserError, match=r"no chat template\. Set data\.chat_template"):
        episodes_of(tiny.tokenizer(None), agent=lambda: None)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_name_keeps_its_hyphen_and_a_text_its_indentation(family):
    def agent(base_url, api_key):
        client = openai.OpenAI(base_url=base_url, api_key=api_key)
        tools = [{"type": "function", "function": {"name": "write-file"}}]
        seen.extend(
            client.chat.completions.create(model="any", messages=CHAT, tools=tools).choices[0].message.tool_calls
        )

    tokenizer, seen, arguments = tokenizer_of(family), [], {"text": "    x = 1\n\n    y = 2\n"}
    played(tokenizer, [as_the_template_has_it(tokenizer, family, "write-file", arguments)[0]], agent=agent)
    assert [(call.function.name, json.loads(call.function.arguments)) for call in seen] == [("write-file", arguments)]
