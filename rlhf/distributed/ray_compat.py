"""The only file that touches Ray's internals. tests/test_compat.py names any that an upgrade has removed."""

import os


def rule_out_clusters() -> None:
    """Otherwise Ray listens on the machine's network address, even when it is told 127.0.0.1."""
    from ray._private import ray_constants

    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
