"""Train with DPO: torchrun [--nproc-per-node N] launch/dpo.py [CONFIG.yaml ...] [key=value ...]"""

import sys

from rlhf.cli.main import main

if __name__ == "__main__":
    main(["dpo", *sys.argv[1:]])
