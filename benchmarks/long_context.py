"""The training pass alone on one long sample: LoRA of rank 16 on random weights in the shape of Qwen3-4B.

    python benchmarks/long_context.py TOKENS [--offload-activations] [--layers 36] [--tiny]

Each timed pass is a forward, a backward and an update, with gradient checkpointing. On a GPU it is compiled, and the
peak is the most that torch reserved. On a CPU the peak is the largest resident size, which includes what is offloaded.
"""

import argparse
import random
import resource
import statistics
import time

import peft
import torch
import transformers

from rlhf import Learner, OptimizerSettings, Trajectory
from rlhf.distributed.groups import device
from rlhf.models.load import resolve_dtype

QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_attention_heads": 32, "vocab_size": 151936}
TINY = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 8, "vocab_size": 512}
TIMED_PASSES = 2


def learner_of(sizes: dict[str, int], layers: int, tokens: int, offloads: bool) -> Learner:
    config = transformers.Qwen3Config(
        **sizes, num_hidden_layers=layers, num_key_value_heads=8, head_dim=128, tie_word_embeddings=True
    )
    config.max_position_embeddings = tokens
    torch.manual_seed(0)
    with device():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=resolve_dtype("auto"))
    lora = peft.LoraConfig(r=16, target_modules="all-linear")
    return Learner.from_model(
        peft.get_peft_model(model, lora, autocast_adapter_dtype=False),
        tokenizer=None,
        micro_batch_tokens=tokens,
        gradient_checkpointing=True,
        offload_activations=offloads,
        compile=torch.cuda.is_available(),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokens", type=int)
    parser.add_argument("--offload-activations", action="store_true")
    parser.add_argument("--layers", type=int, default=36)
    parser.add_argument("--tiny", action="store_true", help="a narrow model, to rehearse")
    options = parser.parse_args()
    sizes, tokens = TINY if options.tiny else QWEN3_4B, options.tokens
    learner = learner_of(sizes, options.layers, tokens, options.offload_activations)
    planned = learner.settings.memory
    ids = random.Random(0).choices(range(sizes["vocab_size"]), k=tokens)
    sample = Trajectory(ids[:1], ids[1:], [True] * (tokens - 1), [], "length")

    seconds = []
    for _ in range(1 + TIMED_PASSES):  # the first warms up
        started = time.perf_counter()
        learner.forward_backward([sample], lambda rows, outputs: -outputs.logprobs.mean())
        learner.optim_step(OptimizerSettings(lr=1e-5))  # which waits for the device, to return the gradient's norm
        seconds.append(time.perf_counter() - started)
    if learner.settings.memory != planned:
        raise SystemExit("It ran out of memory, and went on with other settings.")
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_reserved() if torch.cuda.is_available() else on_host
    print(f"RESULT {tokens / statistics.median(seconds[1:]):.0f} tokens a second, in {peak / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
