"""Episodes in which the policy's turns are given, and tokenizers with each family's template and control tokens."""

import asyncio
import re
from importlib.util import find_spec
from pathlib import Path

import tiny

from rlhf import load_config
from rlhf.envs.episodes import Episodes, Surroundings
from rlhf.envs.spec import EnvSpec
from rlhf.types import Prompt, Request, Sampling, Trajectory

CHAT = [{"role": "user", "content": "hi"}]
TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
END_TOKENS = ["</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|user|>", "<|observation|>", "<turn|>"]
END_TOKENS += ["<|tool_response>", "<|call|>", "<|return|>", "<\uff5cend▁of▁sentence\uff5c>"]
_SPECIAL = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]")
_TAGS = re.compile(r"</?(?:think|tool_call|tool_response)>|<\uff5c[\w▁]+\uff5c>")  # added, and not marked as special


def tokenizer_of(family):
    template = (TEMPLATES / f"{family}.jinja").read_text(encoding="utf-8")
    tokenizer = tiny.tokenizer(template)
    tokenizer.add_tokens(sorted(set(_SPECIAL.findall(template))), special_tokens=True)
    tokenizer.add_tokens(sorted(set(_TAGS.findall(template))))
    return tokenizer


def episodes_of(tokenizer, *settings, wanted="no", **given):
    config = load_config(None, list(settings))
    return Episodes(config, EnvSpec.of(config.env, **given), Surroundings(tokenizer, wanted, 9000, 20_000))


def start(episodes, tokenizer, turns, max_tokens=9000, requests=None, seconds=0, prompt=None, **columns):
    """Each turn is text or ids. One that ends in no end token counts as cut off. Returns a future of the sample."""
    vocabulary, turns = tokenizer.get_vocab(), iter(turns)
    eos_ids = tuple(vocabulary[token] for token in END_TOKENS if token in vocabulary)

    async def sample(request):
        if requests is not None:
            requests.append(request)
        turn = next(turns)
        await asyncio.sleep(seconds)
        ids = tokenizer.encode(turn, add_special_tokens=False) if isinstance(turn, str) else turn
        ids = ids[: request.sampling.max_tokens]
        return Trajectory(request.prompt_ids, ids, [True] * len(ids), [], "eos" if ids[-1] in eos_ids else "length")

    request = Request([], Sampling(max_tokens, eos_ids=eos_ids), 0)
    prompt = prompt or Prompt("row", CHAT, "", [5], columns, columns.get("answer"))
    return episodes.submit(episodes.play(prompt, request, sample))


def played(tokenizer, turns, *settings, max_tokens=9000, requests=None, **given):
    episodes = episodes_of(tokenizer, *settings, **given)
    try:
        return start(episodes, tokenizer, turns, max_tokens, requests).result(60)
    finally:
        episodes.close()


def json_call(name, arguments="{}"):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call></s>'
