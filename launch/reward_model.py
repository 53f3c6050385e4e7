"""Train a reward model: torchrun [--nproc-per-node N] launch/reward_model.py [CONFIG.yaml ...] [key=value ...]"""

import sys

from rlhf.cli.main import main

if __name__ == "__main__":
    main(["reward-model", *sys.argv[1:]])
