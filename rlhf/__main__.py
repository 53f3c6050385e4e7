"""`python -m rlhf`, which is also how torchrun starts an installed copy: `torchrun -m rlhf ppo ...`."""

from rlhf.jobs.cli import main

if __name__ == "__main__":
    main()
