"""infer_guard in a loop of your own: sample eight continuations, train on the one with the most commas, repeat.

python examples/own_loop.py [MODEL]
"""

import sys
from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf import infer_guard

path = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
model = AutoModelForCausalLM.from_pretrained(path).to("cuda" if torch.cuda.is_available() else "cpu")
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
loop = SimpleNamespace(model=model, tokenizer=AutoTokenizer.from_pretrained(path), optimizer=optimizer)

prompt = "At the market I bought"
for number in range(1, 4):
    with infer_guard(loop) as predictor:  # sends the current weights to the engine, and checks that they arrived
        best = max(predictor.predict([prompt] * 8, max_tokens=24), key=lambda text: text.count(","))
    print(f"round {number}: {prompt + best!r}")
    ids = loop.tokenizer(prompt + best, return_tensors="pt").input_ids.to(model.device)
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
predictor.close()
