"""What keeps `make test` quick."""

from unittest import mock

import pytest

from rlhf.tracking.report import write_report


def write_report_without_charts(*args):
    """Drawing them takes longer than a tiny run."""
    with mock.patch("matplotlib.figure.Figure"):
        write_report(*args)


def wide(*values):
    """A cell of a matrix that is left to `make test-all`, since other cells show the same behaviour."""
    return pytest.param(*values, marks=pytest.mark.wide)


ZERO_STAGES = [0, wide(1), 2, 3]  # stages 1 and 2 share one optimizer class in DeepSpeed
