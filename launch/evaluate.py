"""Measure a model, or each checkpoint of a run.

Usage: python launch/evaluate.py [CONFIG.yaml ...] [key=value ...], or the same under torchrun
"""

import sys

from rlhf.cli.main import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
