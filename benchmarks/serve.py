"""`rlhf serve` under the real Tinker SDK. Each part starts a server of its own.

    python benchmarks/serve.py cookbook    tinker-cookbook's arithmetic RL and chat SFT recipes learn
    python benchmarks/serve.py step        one client's GRPO step beside that of `rlhf grpo`
    python benchmarks/serve.py clients     four small runs at once beside four in turn
    python benchmarks/serve.py check       two clients' samples agree with their forward passes

Any key=value words go to the server, and to `rlhf grpo`.
"""

import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import tinker
from learning import read_lines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 32  # the SDK's default
os.environ |= {"TINKER_TELEMETRY": "0", "WANDB_MODE": "disabled"}


@contextmanager
def server(folder: Path, keys: list[str]) -> Iterator[subprocess.Popen]:
    """Starts a server, and sets the variables by which the SDK finds it."""
    words = [f"model.path={MODEL}", "rollout.engine=vllm", "serve.port=0", f"output={folder / 'serve'}", *keys]
    with subprocess.Popen(
        [sys.executable, "-m", "rlhf", "serve", *words], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stdout
            line = next((line for line in process.stdout if line.startswith("export ")), None)
            os.environ.update(
                word.split("=", 1) for word in (line or sys.exit("The server did not start.")).split()[1:]
            )
            yield process
        finally:
            process.terminate()
            process.communicate()


def varied_reward(completion_ids: list[list[int]], **_: object) -> list[float]:
    """It differs within nearly every group, so that both sides train on every sample."""
    return [sum(ids) % 97 / 97 for ids in completion_ids]


def questions(seed: int, count: int) -> list[list[dict[str, str]]]:
    generator = random.Random(seed)
    texts = [f"What is {generator.randint(10, 99)} + {generator.randint(10, 99)}? Explain." for _ in range(count)]
    return [[{"role": "user", "content": text}] for text in texts]


def grpo(seed: int, steps: int, prompts: int, samples: int, max_tokens: int, rank: int = RANK) -> list[dict]:
    """A GRPO loop as the SDK's users write it. Returns each step's seconds and sampled tokens."""
    log = []
    with tinker.ServiceClient() as service:
        client = service.create_lora_training_client(MODEL, rank=rank, seed=seed).result()
        tokenizer, chats = client.get_tokenizer(), questions(seed, steps * prompts)
        for step in range(steps):
            start, sampler = time.perf_counter(), client.save_weights_and_get_sampling_client().result()
            own = chats[step * prompts : (step + 1) * prompts]
            prompt_ids = tokenizer.apply_chat_template(own, add_generation_prompt=True, return_dict=False)
            params = [tinker.SamplingParams(max_tokens=max_tokens, seed=hash((seed, step, n))) for n in range(prompts)]
            futures = [
                sampler.sample(tinker.ModelInput.from_ints(ids), samples, own_params)
                for ids, own_params in zip(prompt_ids, params, strict=True)
            ]
            data, tokens = [], []
            for ids, future in zip(prompt_ids, futures, strict=True):
                sequences = future.result().sequences
                rewards = varied_reward([sequence.tokens for sequence in sequences])
                for sequence, reward in zip(sequences, rewards, strict=True):
                    data.append(rl_datum(ids, sequence, reward - statistics.mean(rewards)))
                    tokens.append(sequence.tokens)
            training = client.forward_backward(data, "ppo")
            client.optim_step(tinker.AdamParams(learning_rate=1e-5, eps=1e-8)).result()
            log.append({"seconds": time.perf_counter() - start, "tokens": tokens, **training.result().metrics})
    return log


def rl_datum(prompt: list[int], sequence: tinker.types.SampledSequence, advantage: float) -> tinker.Datum:
    ids, zeros = prompt + sequence.tokens, [0.0] * (len(prompt) - 1)
    inputs = {"logprobs": zeros + sequence.logprobs, "advantages": zeros + [advantage] * len(sequence.tokens)}
    return tinker.Datum(tinker.ModelInput.from_ints(ids[:-1]), inputs | {"target_tokens": ids[1:]})


def step(folder: Path, keys: list[str]) -> None:
    """Both sides run twice, in turn. The first step of each run is left out."""
    steps, prompts, samples, max_tokens = 4, 8, 4, 32
    rows = folder / "prompts.jsonl"
    rows.write_text("".join(json.dumps({"prompt": chat}) + "\n" for chat in questions(0, steps * prompts)))
    served, trained = [], []
    for turn in range(2):
        with server(folder, keys):
            log = grpo(0, steps, prompts, samples, max_tokens)[1:]
            served += [(row["seconds"], sum(map(len, row["tokens"])) / (prompts * samples)) for row in log]
        words = f"""model.path={MODEL} model.lora.rank={RANK} data.train={rows} reward.fn={__file__}:varied_reward
            rollout.engine=vllm rollout.prompts={prompts} rollout.samples={samples} rollout.max_tokens={max_tokens}
            train.steps={steps} output={folder / str(turn)}"""
        subprocess.run([sys.executable, "-m", "rlhf", "grpo", *words.split(), *keys], check=True, stdout=sys.stderr)
        log = read_lines(folder / str(turn) / "metrics.jsonl")[1:]
        trained += [(row["time/step"], row["response/tokens_mean"]) for row in log]
    for name, measured in ("rlhf serve", served), ("rlhf grpo", trained):
        seconds, lengths = zip(*measured, strict=True)
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"{name}: {statistics.median(seconds):.2f} s a step ({spread}), {statistics.mean(lengths):.1f} tokens")


def clients(folder: Path, keys: list[str]) -> None:
    """The peak memory of one is read after the first of the runs in turn."""

    def run(seed: int) -> list[dict]:
        return grpo(seed, steps=3, prompts=1, samples=4, max_tokens=32)

    def peak_gb(process: subprocess.Popen) -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) * 1024 / 1e9

    grpo_seeds = range(4)
    with server(folder, keys) as process:
        grpo(9, 1, 1, 2, 2)  # the SDK's imports, and the tokenizer
        start, alone = time.perf_counter(), [run(0)]
        of_one = peak_gb(process)
        alone += map(run, grpo_seeds[1:])
        in_turn = time.perf_counter() - start
    with server(folder, keys) as process, ThreadPoolExecutor(4) as threads:
        grpo(9, 1, 1, 2, 2)
        start, together = time.perf_counter(), list(threads.map(run, grpo_seeds))
        at_once, of_four = time.perf_counter() - start, peak_gb(process)
    pairs = [pair for logs in zip(alone, together, strict=True) for pair in zip(*logs, strict=True)]
    print(f"In turn {in_turn:.1f} s, and at once {at_once:.1f} s: {in_turn / at_once:.2f}x")
    print(f"Peak memory of one {of_one:.2f} GB, and of four {of_four:.2f} GB: {of_four / of_one:.2f}x")
    same, gap = (
        sum(a["tokens"] == b["tokens"] for a, b in pairs),
        max(abs(a["loss:sum"] - b["loss:sum"]) for a, b in pairs),
    )
    print(f"{same} of {len(pairs)} steps sampled the same tokens, and the losses differ by at most {gap:.1e}")


def cookbook(folder: Path, keys: list[str]) -> None:
    chats = folder / "chats.jsonl"
    with chats.open("w") as file:
        for chat in questions(0, 160):
            total = sum(map(int, re.findall(r"\d+", chat[0]["content"])))
            print(json.dumps({"messages": [*chat, {"role": "assistant", "content": f"They make {total}."}]}), file=file)
    recipes = {
        "math_rl": ("env/all/correct", "loss_fn=importance_sampling groups_per_batch=16 max_steps=12"),
        "chat_sl": ("train_mean_nll", f"dataset={chats} batch_size=16"),
    }
    with server(folder, keys):
        for name, (metric, words) in recipes.items():
            words += f" model_name={MODEL} renderer_name=role_colon learning_rate=3e-4 log_path={folder / name}"
            command = [sys.executable, "-m", f"tinker_cookbook.recipes.{name}.train", *words.split()]
            subprocess.run(command, check=True, stdout=sys.stderr)
            values = [row[metric] for row in read_lines(folder / name / "metrics.jsonl") if metric in row]
            print(f"{name}, {metric}: {' '.join(f'{value:.2f}' for value in values)}", flush=True)


def check(folder: Path, keys: list[str]) -> None:
    """Each client learns to repeat a token of its own. That takes a moment on a tiny model, on any device."""
    prompt, gaps = [5, 6, 7], []
    with server(folder, keys), tinker.ServiceClient() as service:
        model = tinker.RestClient().get_server_capabilities().result().supported_models[0].model_name
        by_token = {token: service.create_lora_training_client(model, rank=token).result() for token in (8, 16)}

        def sampled_after(updates: int, temperature: float) -> dict[int, tinker.types.SampledSequence]:
            for token, client in [*by_token.items()] * updates:
                ids = prompt + [token] * 8
                inputs = {"target_tokens": [token] * len(ids), "weights": [1.0] * len(ids)}
                client.forward_backward([tinker.Datum(tinker.ModelInput.from_ints(ids), inputs)], "cross_entropy")
                client.optim_step(tinker.AdamParams(learning_rate=3e-3))
            samplers = [client.save_weights_and_get_sampling_client().result() for client in by_token.values()]
            params = tinker.SamplingParams(max_tokens=8, temperature=temperature, seed=0)
            futures = [sampler.sample(tinker.ModelInput.from_ints(prompt), 1, params) for sampler in samplers]
            return {token: future.result().sequences[0] for token, future in zip(by_token, futures, strict=True)}

        for token, sequence in sampled_after(1, 1.0).items():  # early, since later every log-probability is 0
            (scored,) = by_token[token].forward([rl_datum(prompt, sequence, 0)], "ppo").result().loss_fn_outputs
            gaps += [abs(a - b) for a, b in zip(scored["logprobs"].tolist()[2:], sequence.logprobs, strict=True)]
        for token, sequence in sampled_after(20, 0.0).items():
            if sequence.tokens != [token] * 8:
                sys.exit(f"The client that learnt the token {token} sampled {sequence.tokens}.")
    if statistics.mean(gaps) > 0.1:
        sys.exit(f"The engine's and the learner's log-probabilities differ by {statistics.mean(gaps):.2g} a token.")
    print(f"two clients learnt, with log-probabilities within {max(gaps):.0e} of the engine's")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cookbook, step, clients, check)}
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as temporary:
        parts[sys.argv[1]](Path(temporary), sys.argv[2:])
