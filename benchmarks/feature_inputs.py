"""The tiny models, rows and agent that the jobs of features.py use.

python benchmarks/feature_inputs.py FOLDER
"""

import sys
import traceback
from functools import partial
from pathlib import Path

FAMILIES = ("qwen3", "qwen3_moe", "qwen3_5", "gpt_oss", "idefics3")


async def agent(row: dict, base_url: str, api_key: str) -> float:
    """Takes two turns. Its reward differs within a group, so that every episode is trained on."""
    import openai

    messages = [{"role": "user", "content": row["prompt"]}]
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(2):
            response = await client.chat.completions.create(model="policy", messages=messages, max_tokens=6)
            text = response.choices[0].message.content or ""
            messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "Go on."}]
    return sum(map(ord, str(messages))) % 97 / 97


def write_inputs(folder: Path) -> None:
    """A model that cannot be made fails only the jobs that need it."""
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
    import families
    import pictures
    import supervised
    import tiny

    def save(name: str, **changes: object) -> None:
        tiny.model(name, **changes).save_pretrained(folder / name)
        tiny.tokenizer().save_pretrained(folder / name)

    folder.mkdir(parents=True, exist_ok=True)
    pictures.write_rows(folder)
    tiny.write_lines(folder / "prompts.jsonl", [{"prompt": prompt} for prompt in tiny.PROMPTS])
    tiny.write_lines(folder / "responses.jsonl", [{"prompt": "Why?", "responses": supervised.REPLIES}])
    tiny.write_lines(folder / "completions.jsonl", supervised.COMPLETIONS)
    tiny.write_lines(folder / "pairs.jsonl", supervised.PAIRS)
    makers = [partial(families.save, name, folder / name) for name in FAMILIES]
    for make in (*makers, partial(save, "gpt2"), partial(save, "llama", vocab_size=families.VOCABULARY)):
        try:
            make()
        except Exception:
            traceback.print_exc()


if __name__ == "__main__":
    write_inputs(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
