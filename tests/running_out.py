"""Passes that really run out of memory, at chosen places. Under torchrun, only the last rank does."""

import copy
import itertools

import peft
import tiny
import torch

from rlhf import Learner, OptimizerSettings
from rlhf.distributed import groups
from rlhf.distributed.deepspeed_compat import gathered_model
from rlhf.models.layers import decoder_layers

# With a large eps the update follows the gradient's size, and not only its sign.
SETTINGS = OptimizerSettings(lr=0.05, eps=0.1, max_grad_norm=0)
PLACES = ("forward", "backward", "loss")
LAYOUTS = [*({"zero_stage": n} for n in range(4)), *({"zero_stage": n, "offload_optimizer": True} for n in (2, 3))]


def run_out(*_):
    torch.empty(1 << 60, dtype=torch.uint8, device=tiny.DEVICE)


def fail_in(model, place, fails):
    """Makes the first layer's feed-forward run out of memory whenever `fails(tokens)`. Backward reaches it last."""

    def hook(module, inputs, output):
        if place == "forward" and fails(output.shape[-2]):
            run_out()
        if place == "backward" and output.requires_grad:
            output.register_hook(lambda gradient: run_out() if fails(gradient.shape[-2]) else None)

    return decoder_layers(model)[0].mlp.register_forward_hook(hook)


def new_model(lora):
    model = tiny.model()
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    return model.eval()


def check(place, options, lora=False):
    """In three updates, the second runs out in its second micro-batch. The weights must end as plain torch's do."""
    ranks, plain = groups.initialize(), new_model(lora)
    learner = Learner.from_model(new_model(lora), tiny.tokenizer(), micro_batch_tokens=60, **options)
    passes, is_last_rank = itertools.count(), ranks.rank == ranks.size - 1

    def fails(_):
        return is_last_rank and step == 1 and next(passes) == 1

    def loss(rows, outputs):
        if place == "loss" and fails(None):
            run_out()
        return -outputs.logprobs.sum() / 10

    fail_in(learner.model, place, fails)
    adam = torch.optim.AdamW(plain.parameters(), lr=0.05, eps=0.1, weight_decay=0)
    for step in range(3):
        batches = [tiny.random_trajectories(step * ranks.size + rank, (4, 4, 4, 4)) for rank in range(ranks.size)]
        outputs = learner.forward_backward(batches[ranks.rank], loss)
        assert len(outputs.logprobs) == sum(trajectory.action_count for trajectory in batches[ranks.rank])
        learner.optim_step(SETTINGS)
        for trajectory in itertools.chain(*batches):
            (-tiny.plain_logprobs(plain, trajectory).sum() / 10).backward()
        adam.step(), adam.zero_grad()
        assert (learner.settings.memory.micro_batch_tokens <= 30) == (step > 0)
    with gathered_model(learner.model):
        weights = copy.deepcopy({name: tensor.detach().clone() for name, tensor in learner.model.named_parameters()})
    torch.testing.assert_close(weights, dict(plain.named_parameters()), rtol=0, atol=2e-5)


if __name__ == "__main__":
    from rlhf.learner import zero

    zero.MAX_BUCKET_ELEMENTS = 10_000  # so that ZeRO communicates many times within one backward pass
    for place, options, lora in itertools.product(PLACES, LAYOUTS, (False, True)):
        print(place, options, lora, flush=True)
        check(place, options, lora)
    print("All agree.")
    torch.distributed.destroy_process_group()
