"""Models that are made on the spot, so that a benchmark needs no network.

python benchmarks/random_models.py {135M,0.5B,1.5B,7B,tiny,sums} FOLDER
"""

import json
import random
import sys
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rlhf.distributed.groups import device
from rlhf.models.load import resolve_dtype
from rlhf.models.toy import save_toy_model

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {  # SmolLM2's and Qwen2.5's, each with its vocabulary
    "tiny": (64, 128, 2, 2, 1, 512),
    "135M": (576, 1536, 30, 9, 3, 49152),
    "0.5B": (896, 4864, 24, 14, 2, 151936),
    "1.5B": (1536, 8960, 28, 12, 2, 151936),
    "7B": (3584, 18944, 28, 28, 4, 152064),
}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def random_model(shape: str) -> transformers.PreTrainedModel:
    *sizes, vocabulary = SHAPES[shape]
    config = transformers.Qwen2Config(
        **dict(zip(SIZES, sizes, strict=True)), vocab_size=vocabulary, tie_word_embeddings=shape != "7B", eos_token_id=0
    )
    torch.manual_seed(0)
    with device():
        return transformers.AutoModelForCausalLM.from_config(config, dtype=resolve_dtype("auto")).eval()


def save_random_model(shape: str, folder: Path) -> None:
    """Its tokenizer reads bytes, and has a made-up word for every other id, so that decoding costs what it should."""
    model, tokens = random_model(shape), ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"w{number}" for number in range(model.config.vocab_size - len(tokens))]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"eos_token": tokens[0], "pad_token": tokens[0]}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **special).save_pretrained(
        folder
    )
    model.save_pretrained(folder)


def save_sums_model(folder: Path) -> None:
    """A toy that is taught one-digit sums with most of the answers wrong. RL has to make the right one certain."""
    torch.set_num_threads(1)  # it is too small to share out
    save_toy_model(folder, width=128, layers=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device())
    tokenizer, generator = transformers.AutoTokenizer.from_pretrained(folder), random.Random(0)
    rows = [{"prompt": f"{a}+{b}=", "answer": str(a + b)} for a in range(5) for b in range(5)]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(300):
        answers = (row["answer"] if generator.random() < 0.35 else generator.randrange(9) for row in rows * 4)
        texts = [f"{row['prompt']}{answer}</s>" for row, answer in zip(rows * 4, answers, strict=True)]
        ids = torch.tensor(tokenizer(texts).input_ids, device=model.device)
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    (folder / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in (*SHAPES, "sums"):
        sys.exit(__doc__)
    shape, folder = sys.argv[1], Path(sys.argv[2])
    save_sums_model(folder) if shape == "sums" else save_random_model(shape, folder)
