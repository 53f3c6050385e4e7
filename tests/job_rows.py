"""Input rows for the batch jobs."""

import tiny

ROWS = [
    {
        "prompt": prompt,
        "id": n,
        "choices": ["yes", "no way", "x"],
        "answer": n % 3,
        "category": "ab"[n % 2],
        "text": prompt * 3,
    }
    for n, prompt in enumerate([*tiny.PROMPTS, "Last"])
]
ANSWERED = [{"prompt": row["prompt"], "responses": ["a", "a longer one", "mid"][: n % 4]} for n, row in enumerate(ROWS)]
