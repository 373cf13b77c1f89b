import csv

import pytest
import torch
from mmengine.config import Config

from mmdet_yolov10.analysis import design
from mmdet_yolov10.analysis.alignment import compare_assignments
from mmdet_yolov10.analysis.rank import compute_intrinsic_rank, get_stages
from mmdet_yolov10.models import CIB
from mmdet_yolov10.models.build import build_model
from mmdet_yolov10.models.head.assigner import Positives
from mmdet_yolov10.models.head.candidates import Candidates
from tests.support.common import load_shipped_config, run_command


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.reader(file))[1:]


def test_intrinsic_rank_counts_singular_values_above_half_the_largest():
    weight = torch.diag(torch.tensor([4, 2.1, 1.9, 0]))[:, :, None, None]
    assert compute_intrinsic_rank(weight) == 0.5


def test_supervision_gap_and_rank_follow_the_targets():
    candidates = Candidates(torch.tensor([0, 0, 0, 1, 1]), torch.arange(5), *[None] * 5)

    def create_assignment(pairs, targets):
        targets = torch.tensor(targets)
        return candidates, Positives(torch.tensor(pairs), targets, targets > 0, targets)

    results = compare_assignments(
        create_assignment([0, 1, 2, 3], [0.2, 0.8, 0.5, 0.6]), create_assignment([2, 4], [0.7, 0.3])
    )
    assert results == [(pytest.approx(0.7 - 0.5 + 1.0), 2), (pytest.approx(0.9), float("inf"))]


def test_rank_alignment_and_complexity_write_tables_and_plots(n_weights, assets, tmp_path):
    assert run_command("analyze", "rank", n_weights, "--work-dir", tmp_path) == 0
    assert [row[2] for row in read_csv_rows(tmp_path / "rank.csv")] == ["Bottleneck"] * 7 + ["CIB"]
    data = ["--data", assets / "data/coco", "--imgsz", 128]
    flags = ["yolov10_n_coco", n_weights, *data, "--work-dir", tmp_path]
    assert run_command("analyze", "alignment", *flags) == 0
    top1, top5, top10 = (float(row[1]) for row in read_csv_rows(tmp_path / "alignment.csv")[2:])
    assert 0.2 < top1 < top5 <= top10 <= 1
    flags = ["yolov10_n_coco", "--imgsz", 64, "--work-dir", tmp_path]
    assert run_command("analyze", "complexity", *flags) == 0
    assert [row[2] for row in read_csv_rows(tmp_path / "complexity.csv")] == ["2775504", "2299248"]
    assert len(list(tmp_path.glob("*.png"))) == 3


def test_design_follows_rank_order_and_stops_when_ap_decreases(tmp_path, monkeypatch):
    ranks = list({1: 0.9, 4: 0.2, 7: 0.3, 8: 0.1}.items())
    scores = {(): 44.4, (8,): 44.5, (8, 4): 44.4, (8, 4, 7): 44.3}
    monkeypatch.setattr(
        design, "_train_candidate", lambda _, stages: dict(ap=scores[tuple(stages)], ranks=ranks)
    )
    design.search_design(load_shipped_config(work_dir=str(tmp_path)))
    stages = get_stages(build_model(Config.fromfile(tmp_path / "designed.py").model))
    assert [n for n, (_, stage) in stages.items() if isinstance(stage.blocks[0], CIB)] == [4, 8]


def test_design_trains_and_resumes(shapes, tmp_path):
    flags = ["--data", shapes, "--imgsz", 64, "--batch-size", 4, "--tolerance", -1]
    command = ["analyze", "design", "yolov10_n_coco", *flags, "--work-dir", tmp_path]
    assert run_command(*command, "--epochs", 1) == 0
    assert [row[3] for row in read_csv_rows(tmp_path / "design.csv")] == ["baseline", "lost AP"]
    mtimes = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.pth")}
    (tmp_path / "cib_none/result.json").unlink()
    assert run_command(*command, "--epochs", 1) == 0
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.pth")} == mtimes
    assert run_command(*command, "--epochs", 2) == 1


def test_check_data_writes_counts_and_plots(shapes, tmp_path):
    assert run_command("check_data", shapes, "--imgsz", 64, "--work-dir", tmp_path) == 0
    assert read_csv_rows(tmp_path / "class_counts.csv")[-1] == ["(images)", "8", "4"]
    assert {"labelled.jpg", "augmented.jpg", "statistics.png"} <= {
        p.name for p in tmp_path.iterdir()
    }
