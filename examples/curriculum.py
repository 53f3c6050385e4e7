"""Ask most for the prompts that are solved about half of the time, since they teach the most.

rlhf grpo configs/grpo_addition.yaml data.chooser=examples/curriculum.py:Curriculum
"""


class Curriculum:
    def __init__(self):
        self.solved = {}  # by a row's number as text, since the state is saved as JSON: the share of right answers

    def choose(self, count, size, rng):
        """Returns `count` numbers of rows, each below `size`. Draw from `rng`, so that a resumed run chooses alike."""
        shares = [self.solved.get(str(number), 0.5) for number in range(size)]
        return rng.choices(range(size), [share * (1 - share) + 0.01 for share in shares], k=count)

    def observe(self, number, rewards):
        self.solved[str(number)] = sum(reward > 0.5 for reward in rewards) / len(rewards)

    def state_dict(self):
        return self.solved

    def load_state_dict(self, state):
        self.solved = state
