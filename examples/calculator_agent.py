"""The calculator task as a plain `openai` agent. configs/grpo_calculator_agent.yaml trains with it."""

import re

import openai

CALL = re.compile(r"calc\((\d{1,12}) ?\+ ?(\d{1,12})\)")
WORKED_EXAMPLE = [
    {"role": "system", "content": "To add numbers, write calc(A + B)."},
    {"role": "user", "content": "What is 12 + 30?"},
    {"role": "assistant", "content": "calc(12 + 30)"},
    {"role": "user", "content": "It gives 42."},
    {"role": "assistant", "content": "42"},
]


async def agent(row: dict, base_url: str, api_key: str) -> float:
    messages = WORKED_EXAMPLE + row["prompt"]
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(2):
            response = await client.chat.completions.create(model="policy", messages=messages, max_tokens=22)
            text = response.choices[0].message.content
            call = CALL.search(text)
            if not call:
                break
            messages.append({"role": "assistant", "content": text})
            messages.append({"role": "user", "content": f"It gives {int(call[1]) + int(call[2])}."})
    numbers = re.findall(r"\d+", text.replace(",", ""))
    return float(numbers[-1:] == [str(row["answer"])])
