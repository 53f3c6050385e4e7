"""What keeps the many tiny runs quick."""

from unittest import mock

from rlhf.track.report import write_report


def write_report_without_charts(*args):
    """Drawing them takes longer than a tiny run."""
    with mock.patch("matplotlib.figure.Figure"):
        write_report(*args)
