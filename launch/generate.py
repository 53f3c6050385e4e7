"""Add responses to each row of data.input.

Usage: python launch/generate.py [CONFIG.yaml ...] [key=value ...], or the same under torchrun
"""

import sys

from rlhf.cli.main import main

if __name__ == "__main__":
    main(["generate", *sys.argv[1:]])
