"""Flags, API keywords and shorthand all follow the fields of `Options`."""

import re
from dataclasses import fields

import pytest

from mmdet_yolov10 import resolve
from mmdet_yolov10.api import evaluate, export, train
from mmdet_yolov10.config.shorthand import SETTERS
from mmdet_yolov10.deploy.exporter import ExportOptions
from yolov10_runtime.cli.arguments import build_parser
from yolov10_runtime.options import SHORTHAND, list_option_names


def test_each_shorthand_has_a_setter():
    assert set(SETTERS) == set(SHORTHAND)


def test_export_takes_the_declared_options():
    assert {field.name for field in fields(ExportOptions)} == set(list_option_names("export"))


@pytest.mark.parametrize(
    ("task", "function"), [("train", train), ("test", evaluate), ("export", export)]
)
def test_the_api_documents_each_option(task, function):
    documented = set(re.findall(r"\w+", function.__doc__))
    assert set(list_option_names(task)) - documented <= {"local_rank"}


def test_an_option_of_another_task_is_rejected():
    with pytest.raises(TypeError, match="no such flag for train: tta"):
        resolve("yolov10_n_coco", "train", tta=True)
    with pytest.raises(SystemExit):
        build_parser().parse_args(["train", "yolov10_n_coco", "--tta"])


def test_a_numeric_flag_takes_its_keywords():
    parser = build_parser()
    args = parser.parse_args(["train", "a.py", "--batch-size=auto", "--tile=320", "--no-amp"])
    assert (args.batch_size, args.tile, args.amp, args.flip) == ("auto", 320, False, None)
    with pytest.raises(SystemExit):
        parser.parse_args(["predict", "a.pth", "a.jpg", "--batch-size=auto"])
