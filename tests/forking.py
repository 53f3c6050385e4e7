"""An agent whose episodes fork."""

import asyncio

import openai


async def agent(row, base_url, api_key):
    """It goes on once, then calls two sub-agents at once, and then starts again from a summary."""
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        tokens = 0

        async def ask(*texts):
            nonlocal tokens
            messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
            response = await client.chat.completions.create(model="any", messages=messages, max_tokens=4)
            tokens += response.usage.completion_tokens
            return response.choices[0].message.content

        question = row["prompt"][:10]
        first = await ask(question)
        second = await ask(question, first, "more")
        parts = await asyncio.gather(ask(question + "1"), ask(question + "2"))
        last = await ask(second[:2])
    return {"reward": sum(map(ord, first + "".join(parts) + last)) % 7, "tokens": tokens}
