"""The audit finds the classes that a pipeline loses, and changes no training state."""

import pickle
import random

import numpy as np
import pytest
import torch
from mmengine.dataset import ConcatDataset, RepeatDataset

from mmdet_yolov10 import load_dataset, train
from mmdet_yolov10.datasets.audit.targets import audit_targets
from tests.support.common import build_quick_flags, read_log, run_command, write_child_config
from tests.support.tray_dataset import write_dataset, write_trays
from yolov10_runtime.errors import DataError


def build_pipeline(**load_options):
    return [
        dict(type="YOLOv10LoadImage", imgsz=64, **load_options),
        dict(type="YOLOv10Mosaic", imgsz=64),
        dict(type="YOLOv10PackInputs"),
    ]


@pytest.fixture(scope="module")
def trays(tmp_path_factory):
    return write_trays(tmp_path_factory.mktemp("trays"), 4, shape=(480, 640), part_side=10)


@pytest.mark.parametrize(
    ("load_options", "expected_lost"),
    [
        (dict(tile=64), ["tray"]),
        (dict(), ["part"]),
        (dict(tile=64, whole_image_pass=True), []),
    ],
)
def test_lost_classes_are_named(load_options, expected_lost, trays):
    dataset = load_dataset(trays, "train", build_pipeline(**load_options))
    for wrapped in (dataset, RepeatDataset(dataset, 2), ConcatDataset([dataset, dataset])):
        audit = audit_targets(wrapped)
        assert [audit.classes[label] for label in audit.lost_labels] == expected_lost
        assert len(audit.target_counts) == 2 - len(expected_lost)
        audit.validate_targets()


@pytest.mark.parametrize("load_options", [dict(), dict(tile=96)])
def test_rare_classes_are_not_reported_and_sampling_is_bounded(load_options, tmp_path):
    """Each of 300 classes has one box, in a corner, where crops are most likely to miss it."""
    corners = [(0, 0), (184, 0), (0, 184), (184, 184)]
    images = [
        [(0, 80, 80, 120, 120)] * 20
        + [(1 + 4 * index + n, x, y, x + 16, y + 16) for n, (x, y) in enumerate(corners)]
        for index in range(75)
    ]
    root = write_dataset(tmp_path, [f"class_{n}" for n in range(301)], (200, 200), images, images)
    dataset = load_dataset(root, "train", build_pipeline(**load_options))
    audit = audit_targets(dataset)
    assert audit.lost_labels == [] and audit.sample_count <= 96 + 32
    assert "were not sampled" in audit.format_summary()
    audit = audit_targets(dataset, effort=20)
    assert audit.lost_labels == [] and len(audit.target_counts) == 301


def test_audit_changes_no_state(trays):
    def get_state():
        transforms = [vars(transform) for transform in dataset.pipeline.transforms]
        generators = (random.getstate(), np.random.get_state(), torch.get_rng_state().tolist())
        return pickle.dumps((transforms, generators))

    dataset = load_dataset(trays, "train", build_pipeline(tile=64, cache_mb=1))
    expected = get_state()
    audit_targets(dataset)
    assert get_state() == expected


def test_training_and_check_data_report_a_lost_class(trays, tmp_path, capsys):
    finding = "The training pipeline leaves no targets of part"
    result = train("yolov10_n_coco", **build_quick_flags(trays, tmp_path / "run", epochs=1))
    assert finding in read_log(result.work_dir)
    config = write_child_config(tmp_path, "yolov10_n_coco", "imgsz = 64")
    capsys.readouterr()
    assert (
        run_command("check_data", trays, "--config", config, "--work-dir", tmp_path / "check") == 0
    )
    assert finding in capsys.readouterr().out
    assert finding in (tmp_path / "check/findings.txt").read_text()


def test_training_without_any_target_is_an_error(tmp_path):
    images = [[(0, 9 * n, 20, 9 * n + 5, 25)] for n in range(8)]
    root = write_dataset(tmp_path / "data", ["dot"], (480, 640), images[:4], images[4:])
    with pytest.raises(DataError, match="no targets of dot"):
        train("yolov10_n_coco", **build_quick_flags(root, tmp_path / "run"))


def test_a_custom_output_format_reports_no_lost_class(trays):
    pipeline = [*build_pipeline(), lambda sample: dict(branches=[sample])]
    assert audit_targets(load_dataset(trays, "train", pipeline)).lost_labels == []
