"""Distil a teacher: torchrun [--nproc-per-node N] launch/distill.py [CONFIG.yaml ...] [key=value ...]"""

import sys

from rlhf.cli.main import main

if __name__ == "__main__":
    main(["distill", *sys.argv[1:]])
