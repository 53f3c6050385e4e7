"""Train with PPO: torchrun [--nproc-per-node N] launch/ppo.py [CONFIG.yaml ...] [key=value ...]"""

import sys

from rlhf.cli.main import main

if __name__ == "__main__":
    main(["ppo", *sys.argv[1:]])
