"""Tiny random models, a tokenizer and configs for the tests."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from varied_reward import varied as varied

from rlhf.distributed.groups import device
from rlhf.types import Trajectory

DEVICE = device()
ON_GPU = DEVICE.type == "cuda"
RUNTIME_ADAPTER = ("model.dtype=bfloat16",) if ON_GPU else ()  # there vLLM merges a float32 one instead
ARCHITECTURES = ["llama", "llama-tied", "qwen2", "qwen3", "gpt2"]
BOS, EOS, VOCABULARY = 0, 1, 272  # more rows than the tokenizer has tokens, as in real checkpoints
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
PROMPTS = ["Once upon a time", "2 + 2 =", "The river was", "A long prompt that fills more than one block of the cache"]


def tokenizer(template=TEMPLATE, merges=(("a", "b"),)):
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in merges)]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, list(merges)))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def model(name="llama", seed=0, auto_class=transformers.AutoModelForCausalLM, **changes):
    """Biases and norms are random too: at their defaults, losing one would not show."""
    kind, _, tied = name.partition("-")
    settings = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": EOS, "initializer_range": 0.08}
    if kind == "gpt2":
        settings |= {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 128}
    else:
        settings |= {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32}
        settings |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
        settings |= {"tie_word_embeddings": bool(tied), "attention_dropout": 0.1, "pad_token_id": None}
        if kind == "qwen2":  # vLLM takes its head size from the hidden size
            settings |= {"num_attention_heads": 2, "num_key_value_heads": 1}
        if kind == "llama":
            settings |= {"attention_bias": True, "mlp_bias": True}
    torch.manual_seed(seed)
    made = auto_class.from_config(transformers.AutoConfig.for_model(kind, **(settings | changes)))
    with torch.no_grad():
        for parameter in made.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    if made.can_generate():
        made.generation_config.eos_token_id = [EOS, *range(100, 112)]  # so that responses differ in length
    return made.to(DEVICE).eval()


def ids(rows):
    return torch.tensor(rows, device=DEVICE)


def perturb(model, size=0.02):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += size * torch.randn_like(parameter)


def plain_logprobs(model, trajectory, temperature=1.0):
    """One sequence, by the model's own forward pass."""
    row = torch.tensor([trajectory.prompt_ids + trajectory.response_ids], device=model.device)
    logits = model(row).logits[0, len(trajectory.prompt_ids) - 1 : -1].float() / temperature
    chosen = logits.log_softmax(-1)[range(len(logits)), trajectory.response_ids]
    return chosen.cpu()[torch.tensor(trajectory.action_mask)]


def random_trajectories(seed, group_sizes=(3, 1, 4), gaps=False):
    generator, trajectories = random.Random(seed), []

    def tokens(most):
        return [generator.randrange(VOCABULARY) for _ in range(generator.randint(1, most))]

    for size in group_sizes:
        prompt = tokens(14)
        for _ in range(size):
            response = tokens(9)
            mask = [True] + [not gaps or generator.random() < 0.7 for _ in response[1:]]
            trajectories.append(Trajectory(prompt, response, mask, [], "length"))
    return trajectories


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def greedy(model, tokenizer, prompts=PROMPTS, tokens=8, **options):
    texts = []
    for prompt in prompts:
        ids = torch.tensor([tokenizer.encode(prompt)], device=model.device)
        new = model.generate(ids, max_new_tokens=tokens, do_sample=False, **options)[0, ids.shape[1] :].tolist()
        ended = new[-1] in model.generation_config.eos_token_id
        texts.append(tokenizer.decode(new[:-1] if ended else new, skip_special_tokens=True))
    return texts
