"""The parts of a step, each beside its plain counterpart. Models have random weights, so no network is needed.

    python benchmarks/parts.py [training] [compiled] [offload] [generation] [--shapes 0.5B,1.5B]

On a GPU the default shapes are Qwen2.5's 0.5B and 1.5B, in bfloat16. On CPU it is SmolLM2's 135M. vLLM is not used.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable

from rlhf.utils.launcher import tune_process

tune_process()

import torch  # noqa: E402
import transformers  # noqa: E402
from random_models import SHAPES, random_model  # noqa: E402

from rlhf.config.schema import EngineConfig  # noqa: E402
from rlhf.distributed import groups  # noqa: E402
from rlhf.distributed.offload import Offloader, weight_tensors  # noqa: E402
from rlhf.distributed.ranks import ALONE  # noqa: E402
from rlhf.inference.hf import HfEngine  # noqa: E402
from rlhf.inference.requests import run_requests  # noqa: E402
from rlhf.learner import attention  # noqa: E402
from rlhf.learner.compiling import compile_pass_across_ranks  # noqa: E402
from rlhf.learner.layers import any_length_compiles_once  # noqa: E402
from rlhf.learner.packing import Segments, padded_pack, shared_pack, split_into_micro_batches  # noqa: E402
from rlhf.learner.policy_model import PolicyModel  # noqa: E402
from rlhf.learner.trial import choose_pass_across_ranks  # noqa: E402
from rlhf.models.load import resolve_dtype  # noqa: E402
from rlhf.types import Request, Sampling, Trajectory  # noqa: E402

ON_GPU, DEVICE, DTYPE = torch.cuda.is_available(), groups.device(), resolve_dtype("auto")
# TFLOP/s of dense bfloat16 products, from NVIDIA's data sheets. The first that is in the card's name counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "A100": 312}
GROUPS, SAMPLES, PROMPT, RESPONSE, BUDGET = (8, 8, 512, 256, 16384) if ON_GPU else (1, 8, 128, 64, 1024)


def seconds(work: Callable[[], object], rounds: int = 3 if ON_GPU else 1, warm_up: bool = ON_GPU) -> float:
    times = []
    for _ in range(warm_up + rounds):
        start = time.perf_counter()
        work()
        if ON_GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[-rounds:])


def tokens(count: int) -> list[int]:
    return random.choices(range(500), k=count)


def matrix_rate() -> float:
    size = 8192 if ON_GPU else 2048
    left, right = torch.randn(2, size, size, dtype=DTYPE, device=DEVICE)
    return 2 * size**3 / seconds(lambda: left @ right, 5, warm_up=True)


def dense_attention(
    module: object,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: object,
    segments: Segments,
    **options: object,
) -> tuple:
    """One mask over the whole packed row."""
    lengths = torch.tensor([segment.length for segment in segments])
    own = torch.arange(len(lengths)).repeat_interleave(lengths).to(DEVICE)
    prefix = (
        torch.tensor([-1 if s.prefix is None else s.prefix for s in segments]).repeat_interleave(lengths).to(DEVICE)
    )
    mask = ((own[:, None] == own) | (prefix[:, None] == own)).tril()
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, scale=options["scaling"], enable_gqa=True
    )
    return output.transpose(1, 2), None


def random_trajectories() -> list[Trajectory]:
    prompts = [tokens(PROMPT) for _ in range(GROUPS)]
    return [Trajectory(p, tokens(RESPONSE), [True] * RESPONSE, [], "length") for p in prompts for _ in range(SAMPLES)]


def matrix_flops(model: transformers.PreTrainedModel) -> int:
    """Of a forward and backward pass over `random_trajectories`. Attention and recomputed logits are not counted."""
    head = model.get_output_embeddings().weight.numel()
    layers = sum(p.numel() for name, p in model.named_parameters() if ".layers." in name)
    return 6 * GROUPS * ((PROMPT + SAMPLES * (RESPONSE - 1)) * layers + SAMPLES * RESPONSE * head)


def compiled(model: transformers.PreTrainedModel) -> None:
    samples, policy_model, rate = random_trajectories(), PolicyModel(model), matrix_rate()
    choose_pass_across_ranks(policy_model, "policy", 64, ALONE)
    peak = next((p for name, p in PEAKS.items() if ON_GPU and name in torch.cuda.get_device_name()), None)

    def one_pass() -> None:
        with any_length_compiles_once():
            for batch in split_into_micro_batches(samples, BUDGET, shares_prompts=True):
                policy_model(shared_pack(batch, DEVICE), 1.0).logprobs.sum().backward()

    def show(name: str) -> None:
        taken = seconds(one_pass, rounds=3, warm_up=True)
        flops = matrix_flops(model) / taken
        shares = f"{flops / rate:.0%} of a plain product's rate"
        if peak:
            shares += f", {flops / peak / 1e12:.0%} of the card's peak"
        print(f"  {name} pass: {taken:.2f} s, {flops / 1e12:.3f} TFLOP/s, {shares}")

    show("uncompiled")
    start = time.perf_counter()
    compile_pass_across_ranks(policy_model, "policy", 64, temperature=1.0, ranks=ALONE)
    if not policy_model.fast_paths.compiled_layers:
        raise SystemExit(1)
    print(f"  compiling: {time.perf_counter() - start:.0f} s")
    show("compiled")
    model.zero_grad()


def training(model: transformers.PreTrainedModel) -> None:
    samples, policy_model = random_trajectories(), PolicyModel(model)
    choose_pass_across_ranks(policy_model, "policy", 64, ALONE)
    assert policy_model.fast_paths.packed
    transformers.AttentionInterface.register("dense", dense_attention)

    def one_pass(shared: bool = True, kind: str = attention.NAME, chunked: bool = True, backward: bool = True) -> float:
        def work() -> None:
            for batch in split_into_micro_batches(samples, BUDGET if shared else BUDGET // (1 + 3 * ON_GPU), shared):
                with torch.set_grad_enabled(backward):
                    loss = policy_model((shared_pack if shared else padded_pack)(batch, DEVICE), 1.0).logprobs.sum()
                if backward:
                    loss.backward()

        head, policy_model.head = policy_model.head, policy_model.head if chunked else None
        model.config._attn_implementation = kind
        taken, policy_model.head = seconds(work), head
        return taken

    one_pass()
    tuned, flops = one_pass(), matrix_flops(model)
    print(f"  training pass, {GROUPS} x {SAMPLES} samples of {PROMPT} + {RESPONSE} tokens: {tuned:.2f} s")
    print(
        f"    {flops / tuned / 1e12:.3f} TFLOP/s, {flops / tuned / matrix_rate():.0%} of a plain matrix product's rate"
    )
    print(f"    with a dense mask: {one_pass(kind='dense') / tuned:.2f}x the time")
    if not ON_GPU:  # there the logits of a whole pass would not fit
        print(f"    with the model's own head: {one_pass(chunked=False) / tuned:.2f}x")
    print(f"    with a second pass for the old log-probabilities: {1 + one_pass(backward=False) / tuned:.2f}x")
    print(f"    padded, as transformers does it: {one_pass(shared=False, kind='sdpa') / tuned:.2f}x")
    for fused in (True, False):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=fused)
        print(f"    AdamW, {'fused' if fused else 'not fused'}: {seconds(optimizer.step, warm_up=True):.3f} s")
    model.zero_grad()


def offload(model: transformers.PreTrainedModel) -> None:
    offloader, size = Offloader(), sum(p.nbytes for p in model.parameters())

    def there_and_back() -> None:
        with offloader.offloaded(weight_tensors(model)):
            pass

    own = torch.empty(size, dtype=torch.uint8, device=DEVICE)
    host = torch.empty(size, dtype=torch.uint8, pin_memory=ON_GPU)
    ours, plain = seconds(there_and_back, 3, True), seconds(lambda: own.copy_(host.copy_(own)), 3, True)
    print(f"  offload and back: {2 * size / ours / 1e9:.1f} GB/s, {plain / ours:.0%} of one plain copy's rate")


def generation(model: transformers.PreTrainedModel) -> None:
    """Groups whose answers end at random, as real ones do: about 1 token in 50 is an end."""
    model.config._attn_implementation = "sdpa"
    prompts, ends = [tokens(PROMPT) for _ in range(4)], tuple(range(0, model.config.vocab_size, 50))
    requests = [
        Request(p, Sampling(64, eos_ids=ends), n, True) for n, p in enumerate(p for p in prompts for _ in range(8))
    ]
    ids = torch.tensor(prompts, device=DEVICE)
    options = {"max_new_tokens": 64, "eos_token_id": list(ends), "pad_token_id": 0}
    ours = seconds(lambda: run_requests(HfEngine(model, None, EngineConfig()), requests))
    plain = seconds(
        lambda: model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, num_return_sequences=8, **options
        )
    )
    print(
        f"  hf engine, 4 x 8 samples of {PROMPT} + up to 64 tokens: {ours:.1f} s; "
        f"model.generate: {plain:.1f} s; {plain / ours:.2f}x"
    )


def main() -> None:
    parts = {"training": training, "compiled": compiled, "offload": offload, "generation": generation}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--shapes", default="0.5B,1.5B" if ON_GPU else "135M", help=f"of {', '.join(SHAPES)}")
    arguments = parser.parse_args()
    random.seed(0)
    for shape in arguments.shapes.split(","):
        model = random_model(shape)
        print(
            f"{shape}, {DTYPE}, on {torch.cuda.get_device_name() if ON_GPU else f'{torch.get_num_threads()} threads'}"
        )
        for name in arguments.parts:
            parts[name](model)


if __name__ == "__main__":
    main()
