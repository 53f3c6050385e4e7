"""The manual's page of keys: python scripts/configuration.py > docs/configuration.md"""

import itertools

from rlhf.config.keys import default_of, leaf_keys

print("""# Configuration

Later files override earlier ones, and `key=value` overrides them all. No key is per device: a step samples
`rollout.prompts` x `rollout.samples` responses over all ranks.
`algo.name` [changes some defaults](algorithms.md#presets).

| To write | Type |
|---|---|
| A list | `'data.train=[a.jsonl,b.jsonl]'` |
| One of several rewards | `reward.1.weight=0.5` |
| An option of `vllm.LLM` | `rollout.vllm.max_model_len=4096` |
| A newline | `'rollout.stop="\\n"'` |
| To unset a key | `data.eval=null` |

Paths are relative to the working directory. `${other.key}` is OmegaConf interpolation. A config file is UTF-8, of
1 MiB at most. `scripts/configuration.py` writes this page from the schema, as `rlhf --help` is written.""")

keys = sorted(leaf_keys().items(), key=lambda item: "." in item[0])
for section, members in itertools.groupby(keys, key=lambda item: item[0].rpartition(".")[0].partition(".")[0]):
    print(f"\n## {section or 'Top level'}\n\n| Key | Default | Meaning |\n|---|---|---|")
    for key, info in members:
        meaning = (info.description or "").replace("|", "\\|").replace("<", "&lt;")
        print(f"| `{key}` | `{default_of(info)}` | {meaning} |")
