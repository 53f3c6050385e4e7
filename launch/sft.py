"""Fine-tune on examples: torchrun [--nproc-per-node N] launch/sft.py [CONFIG.yaml ...] [key=value ...]"""

import sys

from rlhf.cli.main import main

if __name__ == "__main__":
    main(["sft", *sys.argv[1:]])
