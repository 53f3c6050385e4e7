"""Writing a step's samples to one file from all ranks, so that no rank receives more than its share."""

import fcntl
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from rlhf.distributed.ranks import Ranks
from rlhf.distributed.stop import raise_on_all_ranks
from rlhf.tracking.folder import json_line, writing
from rlhf.utils.redact import without_known_secrets


def write_samples_across_ranks(path: Path, records: Mapping[int, Mapping[str, object]], ranks: Ranks) -> None:
    """Writes a line for each record, in the order of the keys. The file appears whole or not at all.

    The lines move so that each rank has a run of neighbours, which it then writes at its own place in the file.
    """
    lines_each = math.ceil((ranks.all_reduce_max(max(records, default=0)) + 1) / ranks.size)
    outgoing: list[dict[int, str]] = [{} for _ in range(ranks.size)]
    for index, record in records.items():
        outgoing[index // lines_each][index] = json_line(without_known_secrets(record))
    lines = {index: line for of_rank in ranks.all_to_all(outgoing) for index, line in of_rank.items()}
    data = "".join(lines[index] for index in sorted(lines)).encode(errors="backslashreplace")

    partial = path.with_name(f".{path.name}.partial")
    with raise_on_all_ranks(ranks), writing(path):
        if ranks.rank == 0:
            path.parent.mkdir(exist_ok=True)
            partial.write_bytes(b"")
    start = ranks.sum_of_lower_ranks(len(data))
    with raise_on_all_ranks(ranks), writing(path), partial.open("r+b") as file:
        # NFS keeps two hosts' writes to one page apart only under a lock. Other file systems may have no locks.
        with suppress(OSError):
            fcntl.lockf(file, fcntl.LOCK_EX, len(data) or 1, start)
        file.seek(start)
        file.write(data)
    with raise_on_all_ranks(ranks), writing(path):
        if ranks.rank == 0:
            os.replace(partial, path)
