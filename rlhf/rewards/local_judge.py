"""Judges that run in the trainer's process. A verdict is read from the probabilities of the next token.

That takes one forward pass and no sampling, and so can neither fail to parse nor vary from run to run.
"""

import weakref
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from rlhf.config.schema import RewardConfig
from rlhf.data.prompts import encode
from rlhf.distributed import groups
from rlhf.distributed.ranks import ALONE, Ranks
from rlhf.distributed.stop import raise_on_all_ranks
from rlhf.errors import UserError
from rlhf.inference.padding import batches_of_like_length
from rlhf.learner.outputs import LogprobModel
from rlhf.models.files import model_identity
from rlhf.models.load import context_length, load_causal_config, load_model, load_tokenizer, policy_class, to_device
from rlhf.rewards.conventions import RewardBatch
from rlhf.rewards.judge import Judge, shuffled_order
from rlhf.rewards.reward import PendingScores
from rlhf.rewards.scores import Score, failed_scores
from rlhf.types import Group, Model, Prompt, Sample, Tokenizer, Trajectory

_GRADE = "Give the response a score from 1 (worst) to 5 (best). Answer in the form Score: [N]"
_COMPARE = "Which response is better, 1 or 2? Answer in the form Better: [N]"


class _Question(NamedTuple):
    ids: list[int]  # up to the verdict's digit
    choices: list[int]  # the tokens of the digits from 1 on


class _ProbabilityJudge(Judge):
    """Grades by the expected score. To compare, it sets each sample against its two neighbours in a shuffled ring.

    So each is shown once first and once second, and a judge's liking for a place cancels.
    """

    def read_with(self, tokenizer: Tokenizer, context: int | None) -> None:
        self._tokenizer, self._context = tokenizer, context
        self._digits = [tokenizer.encode(f"[{digit}", add_special_tokens=False)[-1] for digit in "12345"]
        if [tokenizer.decode([token]).strip() for token in self._digits] != list("12345"):
            raise UserError("reward.judge: its tokenizer has no token for each digit, so no score can be read from it.")

    def try_on(self, batch: RewardBatch) -> list[Score]:
        """Tries only the template, since the model is not loaded yet."""
        self._questions(batch)
        return []

    def _questions(self, batch: RewardBatch) -> list[list[_Question]]:
        """Returns each group's questions: one on each sample, or on each sample and the next in the ring."""
        by_group = []
        for group in batch.groups():
            if self.compares(group):
                ring = [group.samples[index] for index in shuffled_order(group, batch.seed)]
                pairs = zip(ring, ring[1:] + ring[:1], strict=True)
                by_group.append([self._encoded(group.prompt, pair, _COMPARE, "Better: [", 2) for pair in pairs])
            else:
                by_group.append([self._encoded(group.prompt, [one], _GRADE, "Score: [", 5) for one in group.samples])
        return by_group

    def _encoded(self, prompt: Prompt, samples: Sequence[Sample], request: str, opening: str, count: int) -> _Question:
        question = self.question(prompt, samples, request)
        chat = [{"role": "user", "content": question}, {"role": "assistant", "content": opening}]
        content = chat if self._tokenizer.chat_template else f"{question}\n{opening}"
        return _Question(encode(self._tokenizer, content, prompt.row)[1], self._digits[:count])

    def _fits(self, question: _Question) -> bool:
        return self._context is None or len(question.ids) < self._context

    def _asked(self, questions: Sequence[Sequence[_Question]]) -> list[_Question]:
        return [question for of_group in questions for question in of_group if self._fits(question)]

    def _scores(self, batch: RewardBatch, questions: list[list[_Question]], logits: Sequence[Tensor]) -> list[Score]:
        """`logits` are those of the choices, for each question that was `_asked`."""
        if not all(of_question.isfinite().all() for of_question in logits):
            raise UserError(f"reward.judge: '{self.config.judge}' gave probabilities that are not finite.")
        remaining, scores = iter(logits), []
        for group, of_group in zip(batch.groups(), questions, strict=True):
            answers = [next(remaining).softmax(0).tolist() if self._fits(question) else None for question in of_group]
            if self.compares(group):
                scores += self._compared(group, answers, shuffled_order(group, batch.seed))
            else:
                scores += [_graded(answer) if answer else self._too_long(group) for answer in answers]
        return scores

    def _compared(self, group: Group, answers: Sequence[list[float] | None], ring: Sequence[int]) -> list[Score]:
        """A sample's reward is its mean probability of being the better one."""
        scores = {}
        for place, index in enumerate(ring):
            as_first, as_second = answers[place], answers[place - 1]
            if as_first and as_second:
                reason = f"It is better with probability {as_first[0]:.2f} shown first, and {as_second[1]:.2f} second."
                scores[index] = Score((as_first[0] + as_second[1]) / 2, {"reason": reason})
            else:
                scores[index] = self._too_long(group)
        return [scores[index] for index in sorted(scores)]

    def _too_long(self, group: Group) -> Score:
        failure = f"failed: the judge reads {self._context} tokens, and its prompt is longer."
        return failed_scores(self.name, failure, [group.prompt.row], self.config.on_error)[0]


def _graded(probabilities: Sequence[float]) -> Score:
    expected = sum(steps * probability for steps, probability in enumerate(probabilities))
    listed = ", ".join(f"{probability:.2f}" for probability in probabilities)
    return Score(expected / (len(probabilities) - 1), {"reason": f"The scores 1 to 5 have the probabilities {listed}."})


class LocalJudge(_ProbabilityJudge):
    """A judge with a model of its own. The constructor checks the settings, and only `load` reads the weights."""

    _loaded: ClassVar[weakref.WeakValueDictionary[object, Model]] = weakref.WeakValueDictionary()

    def __init__(self, config: RewardConfig, trust_remote_code: bool) -> None:
        self._path, self._trust_remote_code = str(config.judge), trust_remote_code
        self._architecture = load_causal_config("reward.judge", self._path, trust_remote_code)
        super().__init__(config, model_identity(self._path))
        self.read_with(
            load_tokenizer("reward.judge", self._path, trust_remote_code), context_length(self._architecture)
        )

    def load(self, dtype: torch.dtype, *_: object) -> None:
        """Judges of one model, as with a rubric for each data set, share its weights."""
        key = model_identity(self._path), dtype
        model = self._loaded.get(key)
        if model is None:
            auto_class = policy_class(self._architecture)
            model = load_model(auto_class, "reward.judge", self._path, dtype, self._trust_remote_code)
        self.model = self._loaded[key] = to_device(model.requires_grad_(False))

    def start(self, batch: RewardBatch) -> PendingScores:
        """Leaves all the work to the result, since the model needs the device that the engine is generating on."""

        def scores() -> list[Score]:
            questions = self._questions(batch)
            return self._scores(batch, questions, self._logits(self._asked(questions)))

        return scores

    @torch.no_grad()
    def _logits(self, questions: Sequence[_Question]) -> list[Tensor]:
        found = {}
        for indices in batches_of_like_length([len(question.ids) for question in questions]):
            rows = [questions[index].ids for index in indices]
            # Padding follows every real token, so a causal model needs no mask.
            ids = torch.tensor([row + [0] * (len(rows[0]) - len(row)) for row in rows], device=groups.device())
            ends = sorted({len(row) - 1 for row in rows})
            logits = self.model(input_ids=ids, logits_to_keep=ids.new_tensor(ends), use_cache=False).logits
            if logits.shape[1] != len(ends):  # the model does not take logits_to_keep
                logits = logits[:, ends]
            for index, row, of_row in zip(indices, rows, logits, strict=True):
                found[index] = of_row[ends.index(len(row) - 1), questions[index].choices].float().cpu()
        return [found[index] for index in range(len(questions))]


class SelfJudge(_ProbabilityJudge):
    """The policy as it was before training. With LoRA, that is the policy with its adapter switched off."""

    is_sharded = True  # its passes are the learner's, which all ranks make together

    def __init__(self, config: RewardConfig) -> None:
        super().__init__(config, "the starting model")
        self._ranks = ALONE

    def use(self, starting_policy: LogprobModel, ranks: Ranks) -> None:
        self._model, self._ranks = starting_policy, ranks

    def scores_across_ranks(self, batch: RewardBatch) -> list[Score]:
        """Each choice is a response of one token. They share their question, which the packed pass runs once."""
        with raise_on_all_ranks(self._ranks):
            questions = self._questions(batch)
        asked = self._asked(questions)
        choices = [Trajectory(ids, [token], [True], [], "length") for ids, tokens in asked for token in tokens]
        outputs = iter(self._model.forward(choices, temperature=1.0))
        logprobs = [torch.cat([next(outputs).logprobs for _ in question.choices]) for question in asked]
        with raise_on_all_ranks(self._ranks):
            scores = self._scores(batch, questions, logprobs)
        return scores
