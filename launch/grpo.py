"""Train with GRPO: torchrun [--nproc-per-node N] launch/grpo.py [CONFIG.yaml ...] [key=value ...]"""

import sys

from rlhf.cli.main import main

if __name__ == "__main__":
    main(["grpo", *sys.argv[1:]])
