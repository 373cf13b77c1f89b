"""A job reads its dataset and its checkpoint once, and the next job reads them again."""

import pkgutil
import shutil
from unittest import mock

import pytest

from mmdet_yolov10 import evaluate, resolve, train
from mmdet_yolov10.utils.read_cache import cache_reads, read_once, stop_caching_reads
from tests.support.common import build_quick_flags

FIND_SPLITS = "mmdet_yolov10.datasets.formats.discovery.find_yolo_splits"
MEASURE_IMAGES = "mmdet_yolov10.datasets.audit.label_validation.measure_images"
LOAD_PICKLE = "mmdet_yolov10.weights.reader.load_pickle"


@pytest.fixture
def spy_on(monkeypatch):
    def install_spy(target):
        spy = mock.Mock(wraps=pkgutil.resolve_name(target))
        monkeypatch.setattr(target, spy)
        return spy

    return install_spy


def count_loads(spy, path):
    return sum(str(call.args[0]) == str(path) for call in spy.call_args_list)


def test_train_reads_its_dataset_and_initial_weights_once(shapes, seeded_n, tmp_path, spy_on):
    find_splits, measure_images, load = map(spy_on, (FIND_SPLITS, MEASURE_IMAGES, LOAD_PICKLE))
    train("yolov10_n_finetune", **build_quick_flags(shapes, tmp_path, epochs=1, weights=seeded_n))
    assert find_splits.call_count == 1
    assert measure_images.call_count == 2  # train and val
    assert count_loads(load, seeded_n) == 1


def test_evaluate_unpickles_its_checkpoint_once_per_call(learned, shapes, tmp_path, spy_on):
    find_splits, load = spy_on(FIND_SPLITS), spy_on(LOAD_PICKLE)
    for call_count in (1, 2):
        evaluate(learned.best, data=shapes, work_dir=tmp_path)
        assert (load.call_count, find_splits.call_count) == (call_count, call_count)


def test_a_later_call_sees_changed_labels(shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    assert "disc" in resolve("yolov10_n_coco", data=data).val_dataloader.dataset.model_classes
    for file in data.glob("annotations/*.json"):
        file.write_text(file.read_text().replace('"disc"', '"circle"'))
    assert "circle" in resolve("yolov10_n_coco", data=data).val_dataloader.dataset.model_classes


def test_caching_is_shared_by_nested_blocks_and_can_stop_early():
    read = mock.Mock(side_effect=range(9))
    with cache_reads():
        with cache_reads():
            assert read_once("key", read) == 0
        assert read_once("key", read) == 0
        stop_caching_reads()
        assert [read_once("key", read), read_once("key", read)] == [1, 2]
    assert read_once("key", read) == 3
