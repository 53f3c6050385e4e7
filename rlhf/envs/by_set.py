"""EpisodesBySet: which environment, tools or agent each of a run's data sets has."""

from collections.abc import Iterator
from contextlib import contextmanager

from rlhf.config.datasets import all_sets, naming_the_set
from rlhf.config.keys import mark_of
from rlhf.config.marks import UNCHANGED
from rlhf.config.schema import Config
from rlhf.envs.episodes import Episodes, Surroundings
from rlhf.envs.spec import EnvSpec
from rlhf.errors import UserError


def specs_of_sets(config: Config, top_level: EnvSpec | None) -> dict[str, EnvSpec]:
    """Returns the spec of each set that has episodes, by its key. `top_level` may be what `Trainer` was given."""
    specs = {}
    for dataset in all_sets(config):
        if spec := EnvSpec.of(dataset.env) if dataset.has_own_env else top_level:
            specs[dataset.key] = spec
    if top_level and top_level not in specs.values() and not config.env.has_episodes:
        raise UserError("Trainer was given an environment or an agent, but every set of data.train has its own env.")
    return specs


class EpisodesBySet(dict[str, Episodes]):
    """The `Episodes` of each set that has any, by `Prompt.dataset`. Sets with equal settings share one."""

    def __init__(self, config: Config, top_level: EnvSpec | None, surroundings: Surroundings) -> None:
        self.top_level: Episodes | None = None
        self._with_own_env: list[str] = []
        specs = specs_of_sets(config, top_level)
        with closed_on_error(self):
            for dataset in all_sets(config):
                if not (spec := specs.get(dataset.key)):
                    continue
                equal = [other for other in self.values() if (other.config, other.code) == (dataset.env, spec)]
                of_set = config.model_copy(update={"env": dataset.env})
                with naming_the_set(dataset.key):
                    self[dataset.key] = equal[0] if equal else Episodes(of_set, spec, surroundings)
                if dataset.has_own_env:
                    self._with_own_env.append(dataset.key)
                else:
                    self.top_level = self[dataset.key]

    def identity_of_sets(self) -> dict[str, object]:
        """What a resumed run must find unchanged of the sets that have an env of their own. It may hold secrets."""
        facts: dict[str, object] = {}
        for key in self._with_own_env:
            keys = self[key].config.model_dump(mode="json", exclude_defaults=True, exclude={"path"})
            fixed = {name: value for name, value in keys.items() if mark_of(f"env.{name}", UNCHANGED) == UNCHANGED}
            facts[key] = fixed | {"code": [self[key].identity, self[key].uses]}
        return facts

    def close(self) -> None:
        for episodes in set(self.values()):
            episodes.close()


@contextmanager
def closed_on_error(episodes: EpisodesBySet) -> Iterator[None]:
    try:
        yield
    except BaseException:
        episodes.close()
        raise
