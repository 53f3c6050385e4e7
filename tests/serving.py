"""Starting `rlhf serve`, and plain peft's answers to compare its own with."""

import os
import re
import signal
from contextlib import contextmanager

import peft
import tinker
import tiny
import torch
from processes import start, wait_for
from transformers import AutoModelForCausalLM

os.environ["TINKER_TELEMETRY"] = "0"


class Server:
    def __init__(self, model, output, *keys, launcher=(), cwd=None):
        self.model, self.output, self.log = model, output, output.with_suffix(".log")
        words = f"model.path={model}", f"output={output}", "model.dtype=float32", "serve.port=0", *keys
        to_log = ["bash", "-c", f'exec "$@" > "{self.log}" 2>&1', "-"]
        self.log.write_text("")
        self.process = start(*launcher, "-m", "rlhf", "serve", *words, inside=to_log, cwd=cwd or output.parent)
        try:
            wait_for(lambda: "TINKER_API_KEY=" in self.printed, self.process)
        except AssertionError:
            raise AssertionError(self.printed) from None
        self.url, self.key = re.search(r"TINKER_BASE_URL=(\S+) TINKER_API_KEY=(\S+)", self.printed).groups()

    @property
    def printed(self):
        return self.log.read_text()

    def service(self):
        return tinker.ServiceClient(base_url=self.url, api_key=self.key)

    def rest(self):
        return tinker.RestClient(base_url=self.url, api_key=self.key)

    def folder(self, path):
        return self.output / path.removeprefix("tinker://").replace(":", "-")

    def as_peft(self, path):
        base = AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32)
        return peft.PeftModel.from_pretrained(base, self.folder(path), is_trainable=True).eval()

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(60)


@contextmanager
def running(*args, **options):
    server = Server(*args, **options)
    try:
        yield server
    finally:
        server.process.kill()
        server.process.wait()


def rl_data(seed, groups=(3, 1, 2)):
    """Data with every loss's inputs. A group shares its prompt, whose targets are the next tokens, or else 0."""
    generator, data = torch.Generator().manual_seed(seed), []
    for number, trajectory in enumerate(tiny.random_trajectories(seed, groups)):
        ids = trajectory.prompt_ids + trajectory.response_ids
        mask = (torch.arange(len(ids) - 1) >= len(trajectory.prompt_ids) - 1).float()
        targets = torch.tensor(ids[1:]) * (mask.long() if number == 1 else 1)
        advantage = 0 if number == 2 else torch.randn((), generator=generator)
        inputs = {
            "target_tokens": targets,
            "weights": mask * torch.rand(len(mask), generator=generator),
            "logprobs": mask * (0.5 * torch.randn(len(mask), generator=generator) - 5.6),
            "advantages": mask * advantage,
            "sequence_ratio_mask": mask,
        }
        data.append((ids[:-1], inputs))
    return data


def as_datums(data, loss="cross_entropy"):
    names = ["weights"] if loss == "cross_entropy" else ["logprobs", "advantages"]
    names += ["target_tokens"] + ["sequence_ratio_mask"] * (loss == "gspo")
    return [
        tinker.Datum(tinker.ModelInput.from_ints(ids), {name: inputs[name] for name in names}) for ids, inputs in data
    ]


def plain_logprobs(model, ids, targets, temperature=1.0):
    logits = model(torch.tensor([ids])).logits[0] / temperature
    return logits.log_softmax(-1)[range(len(ids)), targets]


def trained_client(server, service, seed, **options):
    """A client whose adapter is no longer zero."""
    client = service.create_lora_training_client(server.model, seed=seed, **options).result()
    client.forward_backward(as_datums(rl_data(seed)), "cross_entropy")
    client.optim_step(tinker.AdamParams(learning_rate=0.004, eps=1e-4)).result()
    return client


def sample(sampler, prompt=(5, 6, 7), count=2, **params):
    params = tinker.SamplingParams(**{"max_tokens": 12, "seed": 0, "stop": []} | params)
    return sampler.sample(tinker.ModelInput.from_ints(list(prompt)), count, params)


def assert_sampled_by(model, response, prompt=(5, 6, 7), temperature=1.0):
    for sequence in response.sequences:
        ids = [*prompt, *sequence.tokens]
        expected = plain_logprobs(model, ids[:-1], ids[1:], temperature)[len(prompt) - 1 :]
        torch.testing.assert_close(torch.tensor(sequence.logprobs), expected, atol=2e-4, rtol=0)


def assert_gradient_is(model, server, client, name):
    """Reads the client's gradient from Adam's first moment, after a step with beta1=0. `model` has the expected one."""
    from safetensors.torch import load_file

    metrics = client.optim_step(tinker.AdamParams(learning_rate=0, beta1=0)).result().metrics
    moments = load_file(server.folder(client.save_state(name).result().path) / "optimizer.safetensors")
    expected = {name.replace(".default", ""): p.grad for name, p in model.named_parameters() if p.requires_grad}
    assert {f"{name}.exp_avg" for name in expected} == {name for name in moments if name.endswith("avg")}
    actual, wanted = (
        torch.cat([tensor.flatten() for tensor in tensors])
        for tensors in ([moments[f"{name}.exp_avg"] for name in expected], expected.values())
    )
    assert (actual - wanted).norm() < 1e-4 * wanted.norm()
    assert abs(metrics["unclipped_grad_l2:mean"] / wanted.norm() - 1) < 1e-4
