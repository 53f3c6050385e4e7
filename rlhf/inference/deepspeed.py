"""The hf engine on a model that DeepSpeed's `init_inference` has sharded. For batch jobs."""

import torch
import torch.distributed as td
from peft import PeftModel

from rlhf.config.schema import EngineConfig, RolloutConfig
from rlhf.distributed import groups
from rlhf.distributed.deepspeed_compat import started_deepspeed
from rlhf.distributed.ranks import Ranks
from rlhf.errors import UserError, one_line
from rlhf.inference.hf import HfEngine
from rlhf.types import Model, Tokenizer
from rlhf.utils.console import log


class DeepSpeedEngine(HfEngine):
    name = "deepspeed"

    def __init__(self, model: Model, tokenizer: Tokenizer, config: EngineConfig, replica: Ranks) -> None:
        super().__init__(model, tokenizer, config)
        user_options = config.deepspeed if isinstance(config, RolloutConfig) else {}
        self._options: dict[str, object] = {"replace_with_kernel_inject": False} | user_options
        self._options["tensor_parallel"] = {"tp_size": replica.size, "tp_group": replica.tensor_group or td.group.WORLD}
        injects_kernels = self._options["replace_with_kernel_inject"]
        if injects_kernels and groups.device().type != "cuda":
            raise UserError(
                "rollout.deepspeed.replace_with_kernel_inject needs a CUDA device, and there is none. Set it to false."
            )
        self.keeps_cache = not injects_kernels  # the kernels' own cache cannot drop or repeat rows
        if injects_kernels:
            self._options.setdefault("return_tuple", False)  # transformers expects a layer to return one tensor

    def _on_device(self, model: Model) -> Model:
        """DeepSpeed moves only this rank's shard of each layer to the device."""
        if isinstance(model, PeftModel):
            log("DeepSpeed cannot shard an adapter, so it is merged into the weights.")
            model = model.merge_and_unload()
        if self._options["replace_with_kernel_inject"]:
            model.set_attn_implementation("eager")  # the kernels add the mask to the scores, as only this one does
        with started_deepspeed() as deepspeed, torch.no_grad():
            try:
                return deepspeed.init_inference(model, **({"dtype": model.dtype} | self._options)).module
            except (ValueError, AssertionError, NotImplementedError) as error:
                raise UserError(
                    f"DeepSpeed cannot run this model with these rollout.deepspeed options: {one_line(error)}"
                ) from None
