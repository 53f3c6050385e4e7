import pytest
import tiny
from reading import texts_of


@pytest.fixture
def read(tmp_path):
    """`texts_of` a file, or of rows."""

    def texts(rows, *words, **options):
        source = tiny.write_lines(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        return texts_of(source, *words, **options)

    return texts
