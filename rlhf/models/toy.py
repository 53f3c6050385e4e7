"""A random model with a byte tokenizer, for tests of the machinery that must need no download."""

from pathlib import Path

_HEAD_SIZE = 32


def save_toy_model(folder: Path, width: int, layers: int) -> None:
    import torch  # here, so that a reward's worker starts without it
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    tokens = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=320,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // _HEAD_SIZE,
        max_position_embeddings=256,
        initializer_range=0.6 * width**-0.5,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=0,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)


def toy_reward(completion_ids: list[list[int]]) -> list[float]:
    """A reward that differs within every group, so that every sample is trained on."""
    return [sum(ids) % 97 / 97 for ids in completion_ids]
