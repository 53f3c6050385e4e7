"""Rows with images, and what a model's own processor and forward pass make of them."""

import numpy
import tiny
import torch
from PIL import Image

QUESTION = "What is this?"


def picture(seed, size=(64, 48)):
    blocks = numpy.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=numpy.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def write_rows(folder):
    """Two rows that differ only in their image, one with two images of other sizes, and one with none."""
    for seed, size in enumerate([(64, 48), (64, 48), (40, 100), (120, 70)]):
        picture(seed, size).save(folder / f"{seed}.png")
    rows = [
        {"prompt": QUESTION, "image": "0.png", "answer": "4"},
        {"prompt": QUESTION, "image": "1.png", "answer": "4"},
        {
            "prompt": [{"role": "user", "content": "Is <image> like <image>?"}],
            "images": ["2.png", "3.png"],
            "answer": "4",
        },
        {"prompt": [{"role": "user", "content": QUESTION}], "answer": "4"},
    ]
    return tiny.write_lines(folder / "pictures.jsonl", rows)


def plain_inputs(processor, prompt):
    """By the processor's own chat template, from the row's text and files."""
    text = prompt.content if isinstance(prompt.content, str) else prompt.content[0]["content"]
    first, *others = (text if "<image>" in text else f"<image>{text}").split("<image>")
    parts = [{"type": "text", "text": first}]
    for file, words in zip(prompt.images.files, others, strict=True):
        parts += [{"type": "image", "image": Image.open(file.source)}, {"type": "text", "text": words}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template([{"role": "user", "content": parts}], **options).to(tiny.DEVICE)


def plain_logprobs(model, prompt, trajectory, processor):
    if prompt.images is None:
        return tiny.plain_logprobs(model, trajectory)
    inputs, response = dict(plain_inputs(processor, prompt)), tiny.ids([trajectory.response_ids])
    assert inputs["input_ids"].tolist() == [trajectory.prompt_ids]
    fed = response[:, :-1]
    more = {"input_ids": fed, "attention_mask": torch.ones_like(fed)}
    more |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), torch.zeros_like(fed))
    inputs |= {name: torch.cat([inputs[name], tail], 1) for name, tail in more.items() if name in inputs}
    logits = model(**inputs).logits[0, len(trajectory.prompt_ids) - 1 :].float()
    return logits.log_softmax(-1).gather(1, response.T)[:, 0].cpu()
