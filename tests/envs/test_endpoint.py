"""The endpoint as the real `openai` client and a real framework see it, with a scripted policy behind it."""

import asyncio
import json
import socket
from urllib.parse import urlsplit

import httpx
import openai
import psutil
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import ROOT
from scripted import CHAT, episodes_of, json_call, played, start, tokenizer_of

from rlhf import UserError
from rlhf.envs.agent_history import History
from rlhf.envs.chat_format import ChatFormat
from rlhf.envs.endpoint import MAX_REQUEST_BYTES
from rlhf.types import Trajectory

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]


def asking(base_url, api_key):
    client = openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0)
    return lambda messages=CHAT, **options: client.chat.completions.create(model="any", messages=messages, **options)


def test_streams_choices_and_usage():
    async def agent(base_url, api_key, model):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            assert [each.id async for each in client.models.list()] == [model]
            options = {"model": "any", "messages": CHAT, "tools": TOOLS, "stream_options": {"include_usage": True}}
            async with client.chat.completions.stream(**options) as stream:
                seen.append(await stream.get_final_completion())
            seen.append(await client.chat.completions.create(model="any", messages=CHAT, n=2, max_tokens=4))

    seen, requests, tokenizer = [], [], tokenizer_of("qwen3")
    call = "<think>Hm.</think>So:" + json_call("add", '{"a": "東"}')
    sample = played(tokenizer, [call, "No</s>", "Yes indeed</s>"], agent=agent, requests=requests)
    streamed, pair = seen
    message = streamed.choices[0].message
    assert (message.content, message.reasoning_content, streamed.choices[0].finish_reason) == (
        "So:",
        "Hm.",
        "tool_calls",
    )
    assert [(each.function.name, json.loads(each.function.arguments)) for each in message.tool_calls] == [
        ("add", {"a": "東"})
    ]
    assert [(each.message.content, each.finish_reason) for each in pair.choices] == [("No", "stop"), ("Yes ", "length")]
    assert (pair.usage.prompt_tokens, pair.usage.completion_tokens) == (len(requests[1].prompt_ids), 7)
    assert sample.action_count == streamed.usage.completion_tokens + 7 and len(sample.forks) == 2
    assert len({request.seed for request in requests}) == 3


def test_a_key_dies_with_its_episode_and_the_server_with_the_run():
    def agent(base_url, api_key):
        keys.append(api_key)
        urls.append(base_url)
        for key in ("wrong", *keys[:-1]):
            with pytest.raises(openai.AuthenticationError, match="not that of a running episode"):
                asking(base_url, key)()
        assert httpx.get(f"{base_url}/models").status_code == 401
        return float(asking(base_url, api_key)().choices[0].message.content == "Yes")

    keys, urls, tokenizer = [], [], tiny.tokenizer()
    episodes = episodes_of(tokenizer, agent=agent)
    assert [start(episodes, tokenizer, ["Yes</s>"]).result(30).reward for _ in range(2)] == [1, 1]
    port = urlsplit(urls[0]).port
    listening = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert [address.ip for address in listening if address.port == port] == ["127.0.0.1"]
    episodes.close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


BAD_REQUESTS = [
    (b"{", 400, "Invalid JSON"),
    (b"[]", 400, "should be an object"),
    (b"[" * 100_000, 400, "recursion limit"),
    (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "Invalid JSON"),
    (b" " * (MAX_REQUEST_BYTES + 1), 413, "over the limit"),
    ({"messages": []}, 400, "messages: List should have at least 1"),
    ({"messages": [{"role": "judge", "content": ""}]}, 400, "messages.0.role"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, 400, "url: Field required"),
    ({"messages": CHAT, "max_tokens": 0}, 400, "max_tokens"),
    ({"messages": CHAT, "n": 10**6}, 400, "n: "),
    ({"messages": CHAT, "stop": [""]}, 400, "stop"),
    ({"messages": CHAT, "stop": ["x"] * 17}, 400, "stop: List should have at most 16"),
    ({"messages": CHAT, "tools": [{"type": "function"}]}, 400, "tools.0.function"),
    ({"messages": [{"role": "user", "content": "x" * 20_000}]}, 400, "maximum context length is 20000"),
    ({"messages": [{"role": "user", "content": "x" * 4_000_000}]}, 400, "maximum context length is 20000"),
]


def test_a_bad_request_gets_openais_error_and_the_episode_goes_on():
    def agent(base_url, api_key):
        with httpx.Client(base_url=base_url, headers={"Authorization": f"Bearer {api_key}"}) as client:
            for body, *_ in BAD_REQUESTS:
                content = body if isinstance(body, bytes) else json.dumps(body)
                replies.append(client.post("/chat/completions", content=content))
            replies.append(client.post("/embeddings", json={}))
        asking(base_url, api_key)()

    replies = []
    assert played(tiny.tokenizer(), ["Yes</s>"], agent=agent).action_count == 4
    for reply, (_, status, words) in zip(replies, [*BAD_REQUESTS, (None, 404, "Only POST")], strict=True):
        assert reply.status_code == status and words in reply.json()["error"]["message"]
        assert reply.json()["error"].keys() == {"message", "type", "param", "code"}


def test_calls_at_once_share_the_episodes_tokens_and_a_call_past_them_ends_with_length():
    async def agent(base_url, api_key):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            calls = (client.chat.completions.create(model="any", messages=CHAT) for _ in range(5))
            seen.extend(await asyncio.gather(*calls))

    seen = []
    sample = played(tiny.tokenizer(), ["Yes</s>"] * 5, "env.max_turns=1", agent=agent, max_tokens=10)
    ends = sorted((each.usage.completion_tokens, each.choices[0].finish_reason) for each in seen)
    assert ends == [(0, "length"), (0, "length"), (2, "length"), (4, "stop"), (4, "stop")]
    assert (sample.action_count, sample.trajectory.finish) == (10, "length")


def test_sampling_follows_the_run_and_says_so(capsys):
    def agent(base_url, api_key):
        asking(base_url, api_key)(temperature=0, top_p=1, stop="END")

    requests = []
    played(tiny.tokenizer(), ["Yes</s>"], agent=agent, requests=requests)
    assert (requests[0].sampling.temperature, requests[0].sampling.stop) == (1, ("END",))
    assert capsys.readouterr().out.count("which is ignored") == 1


@pytest.mark.parametrize(("history", "forks"), [("kept", 0), ("summarized", 1), ("without its reasoning", 1)])
def test_a_kept_history_goes_on_from_the_sampled_ids_and_any_other_forks(history, forks):
    def agent(base_url, api_key):
        ask = asking(base_url, api_key)
        reply = ask().choices[0].message
        past = [{"role": "user", "content": "In short"}] if history == "summarized" else [*CHAT, reply]
        ask([*past, {"role": "user", "content": "Sure?"}])

    tokenizer, requests = tokenizer_of("qwen3" if "reasoning" in history else "qwen2_5"), []
    first = [*tokenizer.convert_tokens_to_ids(["a", "b"]), *tokenizer.encode("<|im_end|>", add_special_tokens=False)]
    if "reasoning" in history:
        first = tokenizer.encode("<think>Hm.</think>", add_special_tokens=False) + first
    sample = played(tokenizer, [first, "Yes</s>"], agent=agent, requests=requests)
    assert len(sample.forks) == forks and sample.action_count == len(first) + 4
    assert sample.trajectories[0].response_ids[: len(first)] == first  # although ab is one token
    assert sample.trajectory.prompt_ids + sample.trajectory.response_ids[:-4] == requests[1].prompt_ids
    assert "Hm." not in tokenizer.decode(requests[1].prompt_ids)


CHAT_FORMAT = ChatFormat(tiny.tokenizer(), {}, uses_own_syntax=True)


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.integers(0), st.text("ab", max_size=3), st.text("ab", min_size=1, max_size=4), st.booleans()),
        min_size=1,
    )
)
def test_each_sampled_token_is_an_action_once_and_in_the_context_that_it_was_sampled_in(calls):
    """Each call goes on from any earlier text. A reply is sampled letter by letter, where ab would be one token."""
    history, tokenizer, texts, expected = History(CHAT_FORMAT), CHAT_FORMAT.tokenizer, ["<s>"], []
    for earlier, added, reply, ends in calls:
        text = texts[earlier % len(texts)] + added
        prompt_ids, ids = history.context_of(text)[0], tokenizer.convert_tokens_to_ids(list(reply)) + [tiny.EOS] * ends
        assert tokenizer.decode(prompt_ids) == text
        history.add(text, Trajectory(prompt_ids, ids, [True] * len(ids), [], "eos" if ends else "length"))
        texts += [text, text + reply, text + reply + "</s>"]
        expected += [prompt_ids + ids[: place + 1] for place in range(len(ids))]
    actions = [
        each.prompt_ids + each.response_ids[: place + 1]
        for each in history.trajectories(tree=0)
        for place, is_action in enumerate(each.action_mask)
        if is_action
    ]
    assert sorted(actions) == sorted(expected)


def test_an_agent_of_the_openai_agents_sdk():
    tokenizer = tokenizer_of("qwen2_5")
    episodes = episodes_of(tokenizer, f"env.agent={ROOT}/examples/framework_agent.py:agent")
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 20, "b": 22}}\n</tool_call><|im_end|>'
    right, wrong = (start(episodes, tokenizer, turns, answer=42) for turns in ([call, "42.</s>"], [json_call("sub")]))
    right, wrong = right.result(60), wrong.result(60)
    episodes.close()
    assert (right.reward, right.extras, right.forks) == (1, {"agent/gave_up": 0}, ())
    assert right.turns[1] == {"role": "tool", "name": "add", "content": "42"}
    assert (wrong.reward, wrong.tool_uses) == (0, (("unknown", True),))


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (dict, "must be a function"),
        (lambda base_url: asking(base_url, "wrong")(), r"AuthenticationError.*test_endpoint\.py:\d+"),
        (lambda: "good", "returned 'good' as its reward"),
        (lambda: float("inf"), "not a finite number"),
        (lambda: {"score": 1}, "has no 'reward'"),
        (lambda url: 1, "missing a required argument: 'url'.* row, base_url, api_key, model"),
    ],
)
def test_a_faulty_agent_is_named(agent, message):
    with pytest.raises(UserError, match=message):
        played(tiny.tokenizer(), [], agent=agent)


def test_a_reply_that_the_agent_gave_up_on_is_not_trained():
    def agent(base_url, api_key):
        with pytest.raises(openai.APITimeoutError):
            asking(base_url, api_key)(timeout=0.2)
        asking(base_url, api_key)()

    tokenizer = tiny.tokenizer()
    episodes = episodes_of(tokenizer, agent=agent)
    sample = start(episodes, tokenizer, ["LOST</s>", "seen</s>"], seconds=0.6).result(30)
    episodes.close()
    assert [tokenizer.decode(each.response_ids) for each in sample.trajectories] == [
        "seen</s>"
    ] and sample.text == "seen"


def test_waiting_for_the_policy_or_for_other_episodes_is_not_silence():
    async def blocks_the_loop(base_url, api_key):
        for _ in range(2):
            asking(base_url, api_key)()
        return 1

    tokenizer = tiny.tokenizer()
    episodes = episodes_of(tokenizer, "env.timeout=1", agent=blocks_the_loop)
    started = [start(episodes, tokenizer, ["a</s>"] * 2, seconds=0.7) for _ in range(3)]
    assert [each.result(30).reward for each in started] == [1] * 3
    episodes.close()


def test_an_agent_that_goes_on_calling_without_tokens_times_out():
    def endless(base_url, api_key):
        ask = asking(base_url, api_key)
        while True:
            ask()

    with pytest.raises(UserError, match=r"env\.timeout.*has spent rollout\.max_tokens"):
        played(tiny.tokenizer(), ["abc"], "env.timeout=0.5", agent=endless, max_tokens=2)


def test_choices_share_the_episodes_tokens_equally():
    def agent(base_url, api_key):
        seen.extend(choice.message.content for choice in asking(base_url, api_key)(n=3).choices)

    seen = []
    played(tiny.tokenizer(), ["x" * 99] * 3, agent=agent, max_tokens=12)
    assert seen == ["xxxx"] * 3


def test_an_episode_without_a_call_is_warned_of(capsys):
    assert not played(tiny.tokenizer(), [], agent=lambda: 1).trajectories
    assert "ended without a reply from the policy" in capsys.readouterr().out
