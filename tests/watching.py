"""Looking at a run through the four interfaces, and at what it asks of torch."""

from contextlib import contextmanager

import tiny
import torch
from torch.overrides import TorchFunctionMode


def record_results(owner, method):
    """A list that gets what each later call of the method returns."""
    results, usual = [], getattr(owner, method)

    def recorded(*args, **kwargs):
        results.append(usual(*args, **kwargs))
        return results[-1]

    setattr(owner, method, recorded)
    return results


def record_batches(trainer):
    return record_results(trainer.run.rollout, "next_batch")


def record_gradients(trainer):
    """Each update's gradient before clipping, by parameter name. It needs ZeRO stage 0."""
    gradients = []
    for learner in trainer.run.models.learners.values():

        def step(update, learner=learner, usual=learner.optim_step):
            gradients.append({name: parameter.grad.clone() for name, parameter in learner.trained_parameters()})
            return usual(update)

        learner.optim_step = step
    return gradients


@contextmanager
def no_waiting():
    """A GPU reports its own waits. On a CPU, a read of a computed value stands for one."""

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            is_read = function.__name__ in ("item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__")
            assert not (is_read and args[0].device == tiny.DEVICE), f"{function.__name__} would wait for the device"
            return function(*args, **(kwargs or {}))

    if tiny.ON_GPU:
        torch.cuda.set_sync_debug_mode("error")
    try:
        with Watch():
            yield
    finally:
        if tiny.ON_GPU:
            torch.cuda.set_sync_debug_mode("default")


@contextmanager
def record_host_buffers():
    """A list that gets each buffer of bytes in host memory that is copied into. It keeps them from being freed."""

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ == "copy_" and args[0].is_cpu and args[0].dtype == torch.uint8:
                buffers.append(args[0])
            return function(*args, **(kwargs or {}))

    buffers = []
    with Watch():
        yield buffers
