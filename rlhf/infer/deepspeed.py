"""The hf engine on a model that DeepSpeed's `init_inference` has sharded. For batch jobs."""

from typing import Any, Self

import torch
from peft import PeftModel

from rlhf.config.schema import RolloutConfig
from rlhf.console import say
from rlhf.dist import groups
from rlhf.dist.deepspeed import started_deepspeed
from rlhf.errors import UserError, one_line
from rlhf.infer.hf import HfEngine


class DeepSpeedEngine(HfEngine):
    name = "deepspeed"

    @classmethod
    def serving(cls, model: Any, tokenizer: Any, config: RolloutConfig) -> Self:
        """`model` is on the host. DeepSpeed moves only this rank's shard of each layer to the device."""
        if isinstance(model, PeftModel):
            say("DeepSpeed cannot shard an adapter, so it is merged into the weights.")
            model = model.merge_and_unload()
        options = {"dtype": model.dtype, "replace_with_kernel_inject": False} | config.deepspeed
        options["tensor_parallel"] = {"tp_size": config.tensor_parallel, "tp_group": groups.bound_group()}
        if options["replace_with_kernel_inject"] and groups.device().type != "cuda":
            raise UserError("rollout.deepspeed.replace_with_kernel_inject needs a CUDA device.")
        with started_deepspeed() as deepspeed, torch.no_grad():
            try:
                sharded = deepspeed.init_inference(model, **options).module
            except (ValueError, AssertionError, NotImplementedError) as error:
                raise UserError(
                    f"DeepSpeed cannot run this model with these rollout.deepspeed options: {one_line(error)}"
                ) from None
        engine = cls(sharded, tokenizer)
        engine.keeps_cache = not options["replace_with_kernel_inject"]  # the kernels' own cannot drop or repeat rows
        return engine
