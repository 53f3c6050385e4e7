"""What offloading and stopping must get right on a GPU. Each test follows the device, so a CPU rehearses it."""

import gc

import pytest
import tiny
import torch
import transformers
from shortcuts import ZERO_STAGES, wide
from watching import no_waiting, record_host_buffers

from rlhf import infer_guard
from rlhf.distributed.offload import weight_tensors
from rlhf.distributed.ranks import ALONE

pytestmark = pytest.mark.gpu


def test_looking_for_a_stop_between_tokens_reads_no_tensor(make_trainer):
    stop = make_trainer().run.stop
    with stop.listening(), no_waiting():
        assert stop.check_across_ranks(ALONE) is None
        with pytest.raises(AssertionError if not tiny.ON_GPU else (AssertionError, RuntimeError)):
            bool(torch.ones((), device=tiny.DEVICE))


def all_bytes(trainer):
    state = trainer.training_state()
    tensors = [t for model in (state.model, *state.other_models) for t in weight_tensors(model)]
    tensors += state.optimizer_state_and_gradients()
    return [t.detach().to("cpu", copy=True).numpy().tobytes() for t in tensors if not t.is_meta]


def live_bytes():
    """Of every tensor in the process, found without the offloader's help."""
    gc.collect()
    storages = (
        t.untyped_storage()
        for t in gc.get_objects()
        if type(t) in (torch.Tensor, torch.nn.Parameter)
        and t.dtype != torch.uint8
        and t.is_cpu
        and t.layout == torch.strided
    )
    return sum({s.data_ptr(): s.nbytes() for s in storages}.values())


@pytest.mark.parametrize("lora", [0, wide(4)])
@pytest.mark.parametrize("stage", ZERO_STAGES)
def test_offload_leaves_nothing_behind(make_trainer, model_folder, stage, lora):
    """Policy, critic, reference, reward model, gradients and optimizers. The engine is another model's, so all go."""
    sizes = (
        {"hidden_size": 1024, "intermediate_size": 8192, "num_hidden_layers": 6}
        if tiny.ON_GPU
        else {"intermediate_size": 512}
    )
    used = torch.cuda.memory_allocated if tiny.ON_GPU else live_bytes
    other, big = tiny.model(), model_folder(**sizes)
    scorer = model_folder(auto_class=transformers.AutoModelForSequenceClassification, num_labels=1, **sizes)
    gc.collect()
    empty = used()
    settings = (
        f"model.path={big}",
        f"critic.path={big}",
        f"reference.path={big}",
        f"reward.model={scorer}",
        "algo.kl_coef=0.1",
    )
    trainer = make_trainer(*settings, f"train.zero_stage={stage}", f"model.lora.rank={lora}", reward=None)
    trainer.fit()
    full = used()
    before = all_bytes(trainer)
    with record_host_buffers() as hosts, infer_guard(trainer, offload_model=True, eval_model=other):
        assert used() - empty < 0.05 * (full - empty)
    assert hosts and all(piece.is_pinned() == tiny.ON_GPU for piece in hosts)
    assert all_bytes(trainer) == before
