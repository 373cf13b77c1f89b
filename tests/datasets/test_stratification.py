"""The automatic split by class, and the near-duplicate search behind it."""

import cv2
import numpy as np
import pytest

from mmdet_yolov10 import load_dataset
from mmdet_yolov10.datasets.annotations import AnnotationTableBuilder
from mmdet_yolov10.datasets.audit import near_duplicates
from mmdet_yolov10.datasets.splitting.hold_out import select_held_out
from mmdet_yolov10.datasets.splitting.split_record import (
    SplitRecord,
    encode_held_out,
    get_checksums,
)
from yolov10_runtime.errors import ConfigError
from yolov10_runtime.media.thumbnails import NEAR_DUPLICATE_DISTANCE, compute_descriptors


def generate_thumbnail(seed):
    blobs = np.random.default_rng(seed).uniform(40, 210, (4, 4))
    return cv2.resize(blobs, (16, 16), interpolation=cv2.INTER_LINEAR).ravel()


def build_labels(images, noise=1):
    """Builds labels from (file name, scene seed, class indices) rows."""
    generator, builder = np.random.default_rng(0), AnnotationTableBuilder()
    for image_index, (_, _, classes) in enumerate(images):
        for label in classes:
            builder.add_box(image_index, label, (0, 0, 9, 9), 1)
    names = [name for name, _, _ in images]
    labels = builder.build(list("abcdefgh"), names, range(len(names)), [(9, 9)] * len(names))
    labels.digests = np.array(
        [np.random.default_rng(list(n.encode())).integers(2**62) for n in names]
    )
    thumbnails = np.array([generate_thumbnail(seed) for _, seed, _ in images])
    labels.thumbnails = (thumbnails + generator.normal(0, noise, thumbnails.shape)).astype(np.uint8)
    return labels


def count_by_class(labels, mask):
    return np.bincount(labels.labels[mask[labels.image_indices]], minlength=labels.labels.max() + 1)


def record_round(labels, is_val, record=None):
    held_out = encode_held_out(get_checksums(labels)[is_val])
    return (record or SplitRecord()).add_round([labels.take_images(~is_val)], [held_out])


@pytest.mark.parametrize("pattern", ["frame_{}.jpg", "IMG_{:04}.jpg"])
@pytest.mark.parametrize("one_scene", [False, True])
def test_the_last_fifth_of_each_class_sequence_is_held_out(pattern, one_scene):
    images = [(pattern.format(n), 0 if one_scene else n // 30, [n // 30]) for n in range(150)]
    is_val = select_held_out(build_labels(images), "data")
    assert np.flatnonzero(is_val).tolist() == [n for n in range(150) if n % 30 >= 24]


def test_clips_are_not_divided_if_a_class_has_several():
    images = [(f"clip{clip}_{n}.jpg", clip, [clip // 3]) for clip in range(12) for n in range(12)]
    is_val = select_held_out(build_labels(images), "data").reshape(4, 3, 12)
    assert (is_val.all(2) == is_val.any(2)).all() and is_val.all(2).sum(1).tolist() == [1] * 4


def test_a_video_with_mixed_classes_gives_one_segment_with_its_background():
    images = [(f"frame_{n}.jpg", 0, [[0], [0, 1], [1], []][n % 4]) for n in range(200)]
    assert np.flatnonzero(select_held_out(build_labels(images), "data")).tolist() == [
        *range(160, 200)
    ]


def test_a_class_with_one_source_image_is_only_trained_on():
    images = [(f"{n}.jpg", n, [0]) for n in range(20)]
    images += [(f"{name}.jpg", 99, [1]) for name in "uvwxyz"]
    labels = build_labels(images)
    assert count_by_class(labels, select_held_out(labels, "data")).tolist() == [5, 0]


@pytest.mark.parametrize("seed", range(12))
def test_random_datasets_keep_classes_on_both_sides_and_rounds_disjoint(seed):
    generator, images = np.random.default_rng(seed), []
    record, trained, previous = SplitRecord(), set(), set()
    for round_index in range(3):
        for image_seed in range(100 * round_index, 100 * round_index + 60):
            weights = 0.55 ** np.arange(6 + round_index)
            classes = set(generator.choice(len(weights), 2, p=weights / weights.sum()))
            for _ in range(generator.choice([1, 1, 1, 3])):
                images.append((f"{generator.bytes(6).hex()}x.jpg", image_seed, classes))
        for index in generator.integers(len(images), size=5):  # copies of earlier photos
            images.append((f"{generator.bytes(6).hex()}x.jpg", *images[index][1:]))
        labels = build_labels(images)
        image_seeds = np.array([image_seed for _, image_seed, _ in images])
        is_val = select_held_out(labels, "data", record=record, task="train")
        trained |= set(image_seeds[~is_val])
        assert trained.isdisjoint(image_seeds[is_val]) and previous <= set(image_seeds[is_val])
        assert 0.15 < is_val.mean() < 0.3
        for label in np.unique(labels.labels):
            class_images = labels.image_indices[labels.labels == label]
            assert not is_val[class_images].all()
            assert (
                round_index or len(set(image_seeds[class_images])) < 3 or is_val[class_images].any()
            )
        record, previous = record_round(labels, is_val, record), set(image_seeds[is_val])
        assert (select_held_out(labels, "data", record=record) == is_val).all()


def test_a_later_round_validates_a_new_class_and_the_new_end_of_a_video():
    images = [(f"frame_{n}.jpg", 0, [n // 100]) for n in range(200)]
    first, second = build_labels(images[:100]), build_labels(images)
    record = record_round(first, select_held_out(first, "data"))
    is_val = select_held_out(second, "data", record=record, task="train")
    assert np.flatnonzero(is_val).tolist() == [*range(80, 100), *range(180, 200)]


def test_resuming_holds_out_a_new_copy_of_a_validation_image():
    images = [(f"{n}x.jpg", n, [0]) for n in range(20)]
    is_val = select_held_out(labels := build_labels(images), "data")
    images += [("copy.jpg", is_val.argmax(), [0]), ("new.jpg", 50, [0])]
    record = record_round(labels, is_val)
    resumed = select_held_out(build_labels(images), "data", record.held_out, record, "resume")
    assert resumed.tolist() == [*is_val, True, False]


def test_a_class_that_version_0_2_held_out_is_scored_but_then_trained_on():
    labels = build_labels([(f"IMG_{n}.jpg", n // 30, [n // 30]) for n in range(150)])
    record = SplitRecord(encode_held_out(get_checksums(labels)[:30]))
    for task, expected in (("test", 30), ("resume", 30), ("train", 6)):
        is_val = select_held_out(labels, "data", record=record, task=task)
        assert count_by_class(labels, is_val).tolist() == [expected, 0, 0, 0, 0]


def test_a_dataset_that_was_trained_on_entirely_is_rejected():
    labels = build_labels([(f"{n}.jpg", n, [0]) for n in range(10)])
    with pytest.raises(ConfigError, match="trained on 10 of its 10 images"):
        select_held_out(labels, "data", record=SplitRecord().add_round([labels], []), task="train")


def test_near_copies_are_found_among_many_images():
    generator = np.random.default_rng(0)
    originals = np.array([generate_thumbnail(seed) for seed in range(5000)])
    copies = (
        originals[:500] + 0.1 * (originals[500:1000] - 125) + generator.normal(0, 1, (500, 256))
    )
    descriptors = compute_descriptors(np.concatenate([originals, copies]))
    expected = np.stack([np.arange(5000, 5500), np.arange(500)], 1)
    expected = expected[
        near_duplicates.compute_distances(descriptors, expected) < NEAR_DUPLICATE_DISTANCE
    ]
    actual = near_duplicates.find_near_duplicates(
        descriptors, np.arange(5000, 5500), np.arange(5000)
    )
    assert len(expected) > 450
    assert len({*map(tuple, expected)} - {*map(tuple, actual)}) <= 0.02 * len(expected)


def test_a_fifth_of_each_pockets_class_is_held_out(assets, tmp_path):
    (tmp_path / "data.yaml").write_text(f"train: {assets}/data/pockets/train\nnames: [a, b, c]")
    train, val = (np.bincount(load_dataset(tmp_path, s).labels.labels) for s in ("train", "val"))
    assert val / (train + val) == pytest.approx([0.2] * 3, abs=0.06)
