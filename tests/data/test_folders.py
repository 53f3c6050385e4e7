"""Folders of data files, and their splits."""

import gzip
import json

import pytest
from datasets import Dataset, DatasetDict
from reading import contents

from rlhf import UserError
from rlhf.data.folders import TEST, TRAIN, VALIDATION, datasets_with_splits


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        text = (name if name.endswith(".txt") else json.dumps({"prompt": name})).encode()
        (folder / name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)


@pytest.mark.parametrize(
    ("train", "held_out", "unread"),
    [
        (["more.jsonl.gz", "train.jsonl"], ["test.jsonl"], ["README.txt", "about.txt", "dataset_info.json"]),
        (["Train_2.jsonl", "latest.jsonl"], ["gsm-DEV.jsonl"], ["test.jsonl", "~$train.csv"]),
        (["data/train-00000-of-00001.jsonl"], ["data/test-00000-of-00001.jsonl"], ["LICENSE.txt"]),
        (["train/a.jsonl", "train/b.jsonl"], ["validation/a.jsonl"], ["images/a.jsonl"]),
        (["train.txt"], ["eval.txt"], ["notes.txt"]),
    ],
)
def test_a_folder_is_read_by_split_and_its_files_are_listed(tmp_path, capsys, train, held_out, unread):
    fill(tmp_path, train + held_out + unread)
    assert contents(tmp_path) == contents(*datasets_with_splits("data.train", [str(tmp_path)], [TRAIN])) == train
    assert f"reading {', '.join(train)} in" in capsys.readouterr().out
    assert contents(*datasets_with_splits("data.eval", [str(tmp_path)], [VALIDATION, TEST])) == held_out
    assert set(contents(f"{tmp_path}@all")) >= {*train, *held_out}


def test_a_saved_dictionary_of_splits(tmp_path):
    DatasetDict({name: Dataset.from_list([{"prompt": name}]) for name in ("train", "test")}).save_to_disk(tmp_path)
    assert contents(tmp_path, f"{tmp_path}@test", tmp_path / "test") == ["train", "test", "test"]


@pytest.mark.parametrize(
    ("names", "split", "message"),
    [
        (["test.jsonl", "val.jsonl"], "", "and no train"),
        (["train.jsonl"], "@test", "has no test split"),
        (["train_test.jsonl"], "", "fits the splits test and train"),
        (["README.txt"], "", "has no data files"),
    ],
)
def test_a_folder_with_no_clear_split_is_refused(tmp_path, names, split, message):
    fill(tmp_path, names)
    with pytest.raises(UserError, match=message):
        contents(f"{tmp_path}{split}")


def test_one_folder_serves_for_training_and_evaluation(make_trainer, tmp_path, capsys):
    (tmp_path / "d").mkdir()
    fill(tmp_path / "d", ["train.jsonl", "test.jsonl"])
    inputs = make_trainer(f"data.train={tmp_path}/d", f"data.eval={tmp_path}/d").run.task
    assert ([p.text for p in inputs.train], [p.text for p in inputs.eval[""]]) == (["train.jsonl"], ["test.jsonl"])
    assert "leaving out test.jsonl" in capsys.readouterr().out
