"""Where the first release's launch scripts, of which users have copies, import `main` from."""

from rlhf.cli.main import main

__all__ = ["main"]
