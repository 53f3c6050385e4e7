"""Add rewards to each row's responses.

Usage: python launch/score.py [CONFIG.yaml ...] [key=value ...], or the same under torchrun
"""

import sys

from rlhf.cli.main import main

if __name__ == "__main__":
    main(["score", *sys.argv[1:]])
