"""Writes the manual's page of keys: python scripts/configuration.py > docs/configuration.md"""

from rlhf.config.keys import default_of, help_of, keys_by_section

INTRODUCTION = """# Configuration

A command takes its settings from YAML files and from `key=value` arguments:

```sh
rlhf grpo base.yaml experiment.yaml train.lr=2e-6
```

A later file overrides an earlier one, and `key=value` overrides them all. In a file, the dotted keys below are written
as nested keys. The tables give PPO's defaults, and `algo.name` [changes some of them](algorithms.md#presets).

Batch sizes are totals over all ranks, so they stay the same when you add devices. Each step samples
`rollout.prompts` x `rollout.samples` responses in all.

| To write | Type |
|---|---|
| A list | `'data.train=[a.jsonl,b.jsonl]'` |
| One of several rewards | `reward.1.weight=0.5` |
| An option of `vllm.LLM` | `rollout.vllm.max_model_len=4096` |
| A newline | `'rollout.stop="\\n"'` |
| No value, to unset a key | `data.eval=null` |

Paths are relative to the working directory. A value can refer to another key as `${other.key}`, which is OmegaConf's
interpolation. A config file must be in UTF-8, and at most 1 MiB in size.

`rlhf --help` lists the same keys. This page is generated from `rlhf/config/schema.py` by `scripts/configuration.py`."""


def main() -> None:
    print(INTRODUCTION)
    for section, keys in keys_by_section().items():
        print(f"\n## {section or 'Top level'}\n")
        print("| Key | Default | Meaning |")
        print("|---|---|---|")
        for key, info in keys.items():
            meaning = help_of(info).replace("|", "\\|").replace("<", "&lt;")
            print(f"| `{key}` | `{default_of(info)}` | {meaning} |")


if __name__ == "__main__":
    main()
