"""Checkpoints and exports carry their split, and scoring reports images that were trained on."""

import shutil
from pathlib import Path

import pytest

from mmdet_yolov10 import evaluate, export, load_dataset, resolve, train
from mmdet_yolov10.config.scoring import build_test_config
from mmdet_yolov10.datasets import YOLOv10Dataset
from mmdet_yolov10.datasets.splitting.split_record import encode_held_out, get_checksums
from mmdet_yolov10.weights import read_checkpoint, save_checkpoint
from tests.datasets.test_reading import build_coco, write_files
from tests.datasets.test_splits import generate_image, write_yolo_dataset
from tests.support.common import build_quick_flags, run_command
from yolov10_runtime.errors import ConfigError

NARROW_MODEL_OPTIONS = {"model.backbone.widen_factor": 0.125, "model.bbox_head.box_channels": 32}


def write_seeded_images(root, seeds, prefix=""):
    return write_yolo_dataset(root, {f"{prefix}{seed}.png": generate_image(seed) for seed in seeds})


def get_seeds(dataset_config):
    labels = YOLOv10Dataset(
        dataset_config.data_root, "val", held_out=dataset_config.held_out
    ).labels
    return {int(Path(labels.get_path(i)).stem.rpartition("_")[2]) for i in range(len(labels))}


def resolve_test(weights, data, **flags):
    return resolve(
        build_test_config(str(weights)), "test", weights=str(weights), data=data, **flags
    )


def get_training_val_seeds(weights, data, **flags):
    cfg = resolve(
        "yolov10_n_coco",
        "train",
        **build_quick_flags(data, data.parent / "x", weights=weights, **flags),
    )
    return get_seeds(cfg.val_dataloader.dataset)


@pytest.fixture(scope="module")
def first_round(tmp_path_factory):
    """Return the best checkpoint of a run on the image seeds 0 to 14, and its validation seeds."""
    root = tmp_path_factory.mktemp("first_round")
    data = write_seeded_images(root / "data", range(15))
    best = train(
        "yolov10_n_coco", **build_quick_flags(data, root / "run", NARROW_MODEL_OPTIONS, epochs=1)
    ).best
    labels = load_dataset(data, "val").labels
    return best, {int(Path(labels.get_path(i)).stem) for i in range(len(labels))}


def test_later_rounds_and_exports_never_validate_on_trained_images(first_round, tmp_path):
    weights, first_val = first_round
    # The second round has only some of the first round's images; the third has all again.
    data = write_seeded_images(tmp_path / "second", range(8, 30), "b_")
    second_val = get_training_val_seeds(weights, data)
    flags = build_quick_flags(
        data, tmp_path / "run", NARROW_MODEL_OPTIONS, epochs=1, weights=weights
    )
    weights = train("yolov10_n_coco", **flags).best
    trained = set(range(30)) - first_val - second_val
    assert len(second_val) == 4 and second_val & set(range(15)) == first_val - set(range(8))

    data = write_seeded_images(tmp_path / "third", range(45), "c_")
    third_val = get_training_val_seeds(weights, data)
    assert len(third_val) == 9 and trained.isdisjoint(third_val)
    assert run_command("convert", weights, tmp_path / "converted.pth") == 0
    exported = export(weights, format="openvino", out=tmp_path / "exported")
    for model in (weights, tmp_path / "converted.pth", exported):
        assert (
            get_seeds(resolve_test(model, data).test_dataloader.dataset) == first_val | second_val
        )
    assert "trained" not in read_checkpoint(weights).meta["cfg"]


def test_the_split_of_a_version_0_2_checkpoint_is_reused(first_round, tmp_path):
    checkpoint = read_checkpoint(first_round[0])
    description = dict(format_version=1, model=checkpoint.model, imgsz=64)
    content = dict(checkpoint.content, meta=dict(checkpoint.meta, yolov10=description))
    save_checkpoint(content, tmp_path / "old.pth")
    data = write_seeded_images(tmp_path / "data", range(30), "b_")
    assert run_command("convert", tmp_path / "old.pth", tmp_path / "converted.pth") == 0
    for weights in (tmp_path / "old.pth", tmp_path / "converted.pth"):
        assert get_training_val_seeds(weights, data) == first_round[1]
    unrelated = write_seeded_images(tmp_path / "unrelated", range(50, 70))
    assert len(get_training_val_seeds(tmp_path / "old.pth", unrelated)) == 4


def test_a_dumped_config_keeps_its_split(first_round, tmp_path):
    data = write_seeded_images(tmp_path / "data", range(30))
    key = encode_held_out(get_checksums(load_dataset(data, "all").labels)[:2])
    options = {f"{stage}_dataloader.dataset.held_out": key for stage in ("train", "val")}
    assert get_training_val_seeds(None, data, options=options) == {0, 1}


def test_scoring_warns_of_trained_images(first_round, seeded_n, tmp_path):
    weights, val = first_round
    trained = sorted(set(range(15)) - val)[:3]
    data = write_seeded_images(tmp_path / "data", trained, "train/a_")
    write_seeded_images(data, range(20, 24), "val/")
    write_seeded_images(data, trained, "test/b_")
    for model in (weights, seeded_n):
        (data / "classes.txt").write_text("thing" if model == weights else "person")
        for split, expected in (("test", True), ("val", False)):
            lines = vars(resolve_test(model, data, split=split))["resolved_by"]
            assert any("3 of 3 test images are a copy" in line for line in lines) == expected
            assert any("too high" in line for line in lines) == expected


def test_split_all_scores_every_split(first_round, tmp_path):
    data = tmp_path / "data"
    for split, seeds in dict(train=range(20, 24), val=range(24, 26), test=[26]).items():
        write_seeded_images(data, seeds, f"{split}/")
    evaluate(
        first_round[0], data=data, split="all", work_dir=tmp_path / "a", show_dir=tmp_path / "b"
    )
    assert len([*(tmp_path / "b").rglob("2?.*")]) == 7
    shutil.rmtree(data / "labels/test")
    labels = load_dataset(data, "all").labels
    assert len(labels) == 6 and "images/test" in labels.skipped_items[0][1]


def test_split_all_matches_classes_by_name_and_counts_an_image_once(tmp_path):
    swapped = [dict(id=5, name="cat"), dict(id=2, name="dog")]
    files = {
        "train.json": build_coco(),
        "val.json": build_coco("b.jpg", categories=swapped),
        "test.json": build_coco(),
    }
    labels = load_dataset(
        write_files(tmp_path, {**files, "a.jpg": None, "b.jpg": None}), "all"
    ).labels
    assert [labels.classes[label] for label in labels.labels] == ["dog", "cat"]
    assert (labels.image_ids.tolist(), labels.image_indices.tolist()) == ([0, 1], [0, 1])


def test_several_datasets_are_rejected_where_one_is_needed(capsys):
    with pytest.raises(SystemExit):
        run_command("export", "best.pth", "--out", "a.onnx", "--data", "a", "--data", "b")
    assert "takes one dataset here, got a and b" in capsys.readouterr().err
    with pytest.raises(ConfigError, match="one dataset"):
        load_dataset(["a", "b"])
