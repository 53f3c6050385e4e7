"""Makes up the pipeline's data: python reviews.py FOLDER COUNT

reviews.jsonl has short film reviews, as often good as bad. prompts.jsonl has their openings, and held-out.jsonl others.
"""

import itertools
import json
import random
import sys
from pathlib import Path

OPENINGS = ["", "Overall, ", "I thought ", "Honestly, ", "In the end, ", "For me, ", "To be fair, ", "At first "]
SUBJECTS = ["film", "plot", "acting", "script", "ending", "sequel", "cast", "dialogue", "story", "music", "remake"]
SUBJECTS += ["direction", "first hour", "lead actor"]
VERBS = ["is", "was", "feels", "seemed"]
GOOD = ["moving", "clever", "a delight", "full of life", "gripping", "warm and funny", "beautifully made", "fresh"]
BAD = ["dull", "a mess", "far too long", "lifeless", "clumsy", "hard to sit through", "predictable", "a waste of time"]


def review(prompt, rng):
    first, second = rng.sample(GOOD + BAD, 2)
    link = "and" if (first in GOOD) == (second in GOOD) else "but"
    return {"prompt": prompt, "completion": f" {first}, {link} the {rng.choice(SUBJECTS)} is {second}."}


folder, count, rng = Path(sys.argv[1]), int(sys.argv[2]), random.Random(0)
prompts = [f"{opening}the {subject} {verb}" for opening, subject, verb in itertools.product(OPENINGS, SUBJECTS, VERBS)]
prompts = [prompt[0].upper() + prompt[1:] for prompt in rng.sample(prompts, len(prompts))]
held_out, prompts = prompts[: min(64, count)], prompts[64:][:count]
files = {
    "reviews": [review(prompt, rng) for prompt in prompts],
    "prompts": [{"prompt": prompt} for prompt in prompts],
    "held-out": [{"prompt": prompt} for prompt in held_out],
}
folder.mkdir(parents=True, exist_ok=True)
for name, rows in files.items():
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
