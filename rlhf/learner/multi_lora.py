"""MultiLoraLearner: trains several LoRA adapters on one frozen model, in the same forward and backward passes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rlhf.errors import UserError
from rlhf.learner import recurrent
from rlhf.learner.packing import Pack
from rlhf.learner.policy_model import PolicyModel
from rlhf.learner.runner import LearnerSettings, ModelRunner
from rlhf.models.multi_lora import AdapterBatch, head_name, merged_runs
from rlhf.types import Model, Trajectory

TrajectoryLoss = Callable[[int, Tensor], Tensor]  # of a trajectory's number and its log-probabilities


class MultiLoraLearner(ModelRunner):
    """Runs each trajectory under its own `adapter`. The caller holds the adapters, and their optimizers."""

    may_offload_activations = False  # that runs a layer on chunks of the tokens, whose adapters would be unknown

    def __init__(self, model: Model, settings: LearnerSettings) -> None:
        if recurrent.is_recurrent(model):
            raise UserError(f"Several adapters cannot share the recurrent layers of a {model.config.model_type} model.")
        super().__init__(PolicyModel(model.requires_grad_(False)), "policy", settings)
        if not self.policy_model.fast_paths.chunked_head:
            raise UserError(
                f"Several adapters cannot share a {model.config.model_type} model's head: it is not linear."
            )
        self.model, self._head_name = model, head_name(model)

    def logprobs(self, trajectories: Sequence[Trajectory], loss: TrajectoryLoss | None = None) -> list[Tensor]:
        """Returns each trajectory's log-probabilities at temperature 1, in host memory.

        With `loss`, each adapter's `weights.grad` becomes the gradient of its trajectories on this rank.
        """

        def run(pack: Pack, rows: slice | None) -> Sequence[Tensor]:
            if rows is None:  # nothing communicates in a pass, so a rank with fewer of them needs no filler
                return ()
            ends = [*(run.place for run in pack.runs[1:]), pack.input_ids.numel()]
            lengths = [(run.trajectory.adapter, end - run.place) for run, end in zip(pack.runs, ends, strict=True)]
            adapters = AdapterBatch(self.model, lengths)
            with adapters.applied():  # through the backward pass, which may compute the layers again
                hidden = self.engine(pack, 1.0, without_head=True)
                logprobs = self._head(hidden, pack, trajectories[rows], adapters).split(pack.action_counts)
                if loss:
                    losses = [loss(number, own) for number, own in enumerate(logprobs, rows.start)]
                    torch.stack(losses).sum().backward()
            return [own.detach() for own in logprobs]

        with torch.set_grad_enabled(loss is not None):
            return [own.cpu() for of_pass in self._passes_across_ranks(trajectories, run) for own in of_pass]

    def _head(self, hidden: Tensor, pack: Pack, trajectories: Sequence[Trajectory], adapters: AdapterBatch) -> Tensor:
        """The targets' log-probabilities. A shared prompt that has the same targets is scored only once."""
        head = self.policy_model.head
        assert head is not None
        runs = merged_runs((trajectory.adapter, trajectory.action_count) for trajectory in trajectories)
        rows = torch.arange(len(hidden), device=hidden.device).split([length for _, length in runs])
        parts = []
        for (adapter, _), own in zip(runs, rows, strict=True):
            distinct, inverse = (pack.sources[own] * len(head.weight) + pack.targets[own]).unique(return_inverse=True)
            firsts = own.new_empty(len(distinct)).scatter_reduce_(0, inverse, own, "amin", include_self=False)
            states = hidden[firsts]
            factors = adapters.factors(adapter, self._head_name, states)
            parts.append(head.adapted_logprobs(states, pack.targets[firsts], *factors)[inverse])
        return torch.cat(parts)

    def _recover_across_ranks(self, trajectories: Sequence[Trajectory]) -> None:
        for adapter in filter(None, {trajectory.adapter for trajectory in trajectories}):
            adapter.weights.grad = None
        super()._recover_across_ranks(trajectories)
