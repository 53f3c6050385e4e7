"""A taskset as the verifiers library's users write one."""

import verifiers.v1 as vf

__all__ = ["ToyTaskset"]


class ToyConfig(vf.TasksetConfig):
    first: int = 0


class ToyTask(vf.Task[vf.TaskData]):
    @vf.reward
    async def length(self, trace) -> float:
        return float(len(trace.last_reply) % 5)

    @vf.metric
    async def number(self, trace) -> float:
        return float(self.data.prompt.split()[-1])


class ToyTaskset(vf.Taskset[ToyTask, ToyConfig]):
    def load(self):
        for number in range(self.config.first, self.config.first + 2):
            yield ToyTask(vf.TaskData(prompt=f"Say {number}"), self.config.task)
