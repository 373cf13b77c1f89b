"""Datasets that are built for one job share one index."""

from collections import Counter

import pytest

from mmdet_yolov10 import load_dataset
from mmdet_yolov10.datasets import index, source_files
from mmdet_yolov10.datasets.audit import label_validation
from mmdet_yolov10.datasets.dataset import DatasetSelection
from mmdet_yolov10.utils.read_cache import cache_reads
from tests.datasets.test_splits import generate_image, write_yolo_dataset


@pytest.fixture
def data_root(tmp_path):
    return write_yolo_dataset(tmp_path, {f"{seed}.png": generate_image(seed) for seed in range(10)})


def test_datasets_of_one_job_walk_validate_and_log_once(data_root, monkeypatch):
    call_counts = Counter()

    def count_calls(module, name):
        function = getattr(module, name)

        def call_counted(*args):
            call_counts[name] += 1
            return function(*args)

        monkeypatch.setattr(module, name, call_counted)

    count_calls(source_files, "iter_files")
    count_calls(label_validation, "measure_images")
    count_calls(index, "select_held_out")
    count_calls(index, "print_log")
    with cache_reads():
        labels = DatasetSelection.from_config(dict(data_root=data_root)).load_labels()
        assert (len(labels), call_counts["print_log"]) == (8, 0)
        assert [len(load_dataset(data_root, split)) for split in ("train", "val")] == [8, 2]
    assert call_counts == dict(iter_files=1, measure_images=1, select_held_out=1, print_log=1)


def test_a_later_job_sees_changed_files(data_root):
    for expected_count in (10, 11):
        with cache_reads():
            assert len(load_dataset(data_root, "all")) == expected_count
        write_yolo_dataset(data_root, {"10.png": generate_image(10)})
