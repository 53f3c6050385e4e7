"""`python -m rlhf`, which is also how torchrun starts an installed copy: `torchrun -m rlhf ppo ...`."""

from rlhf.cli.main import main

if __name__ == "__main__":
    main()
