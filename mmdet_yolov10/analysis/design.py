"""Rank-guided design: switches stages to CIBs in order of rank, until AP decreases."""

import copy
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from yolov10_runtime.errors import ConfigError
from yolov10_runtime.io.files import atomic_write
from yolov10_runtime.io.output_directory import get_output_directory

from ..config import resolve
from ..engine.launch import open_runner
from ..evaluation.plots.charts import create_chart, save_table
from ..models.build import build_model, load_detector
from ..utils.config_tree import format_config, is_type
from ..weights import convert_to_plain_data, read_checkpoint
from .rank import compute_stage_ranks, get_stages


def configure_cib_stages(cfg: Config, stages: Sequence[int]) -> Config:
    """Returns a copy of `cfg` with CIBs in exactly these `stages`, numbered as in `get_stages`."""
    cfg = copy.deepcopy(cfg)
    names = {number: name for number, (name, _) in get_stages(build_model(cfg.model)).items()}

    def list_block_types(prefix: str) -> list[str]:
        numbers = [number for number, name in names.items() if name.startswith(prefix)]
        return ["cib" if number in stages else "bottleneck" for number in numbers]

    if is_type(cfg.model.backbone, "YOLOv10Backbone"):
        cfg.model.backbone.blocks = (list_block_types("backbone.") + ["bottleneck"] * 4)[:4]
    if is_type(cfg.model.get("neck"), "YOLOv10PAFPN"):
        cfg.model.neck.top_down_blocks = list_block_types("neck.top_down")
        cfg.model.neck.bottom_up_blocks = list_block_types("neck.bottom_up")
    return cfg


def _train_candidate(cfg: Config, stages: Sequence[int]) -> dict[str, Any]:
    """Trains or resumes one candidate, and returns its `ap` in points and its stage `ranks`."""
    directory = Path(cfg.work_dir, "cib_" + ("_".join(map(str, stages)) or "none"))
    if not (directory / "result.json").is_file():
        candidate = configure_cib_stages(cfg, stages)
        candidate.update(work_dir=str(directory), resume=True)
        with open_runner(resolve(candidate, "train")) as runner:
            runner.train()
        best = read_checkpoint(Path(runner.work_dir, "best.pth"))
        ranks = list(compute_stage_ranks(load_detector(best, runner.cfg.model)).items())
        with atomic_write(directory / "result.json") as file:
            file.write(json.dumps(dict(ap=100 * best.meta["best"]["score"], ranks=ranks)).encode())
    return json.loads((directory / "result.json").read_text())


def _validate_search_settings(cfg: Config) -> None:
    """Records the search's settings, and raises ConfigError if they differ from earlier ones."""
    settings_path = Path(cfg.work_dir, "search.json")
    loader = cfg.train_dataloader
    keys = ("model", "train_cfg", "optim_wrapper", "randomness")
    settings = json.dumps(
        convert_to_plain_data([loader.dataset, loader.batch_size, *map(cfg.get, keys)])
    )
    if settings_path.is_file() and settings_path.read_text() != settings:
        raise ConfigError(
            f"{cfg.work_dir} holds a search with other settings. Use another --work-dir."
        )
    with atomic_write(settings_path) as file:
        file.write(settings.encode())


def search_design(cfg: Config, tolerance: float = 0.0) -> str:
    """Runs or resumes the search, and writes designed.py, design.csv and design.png.

    Args:
        cfg: A training config without weights. All files go to its `work_dir`.
        tolerance: The AP loss against the baseline, in points, that a candidate may have.

    Returns:
        The table of candidates and the result, as text.

    Raises:
        ConfigError: If `cfg` loads weights, or `work_dir` holds a search with other settings.
    """
    if cfg.get("load_from"):
        raise ConfigError("design changes the architecture, so it needs a config without weights.")
    cfg.default_hooks.checkpoint = dict(type="YOLOv10CheckpointHook", max_keep_ckpts=1)
    cfg.default_hooks.report = dict(type="YOLOv10ReportHook", plots=False)
    _validate_search_settings(cfg)
    baseline = _train_candidate(cfg, [])
    rows: list[list] = [["none", "", baseline["ap"], "baseline"]]
    cib_stages: list[int] = []
    for stage, rank in sorted(baseline["ranks"], key=lambda entry: entry[1]):
        ap = _train_candidate(cfg, [*cib_stages, stage])["ap"]
        is_accepted = ap >= baseline["ap"] - tolerance
        rows.append([f"+{stage}", rank, ap, "kept" if is_accepted else "lost AP"])
        if not is_accepted:
            break
        cib_stages.append(stage)

    directory, designed = Path(cfg.work_dir), configure_cib_stages(cfg, cib_stages)
    designed.pop("work_dir")
    designed.default_hooks.report = dict(type="YOLOv10ReportHook")
    with get_output_directory(directory).stage_report("design") as staging_directory:
        (staging_directory / "designed.py").write_text(format_config(designed), encoding="utf-8")
        with create_chart(staging_directory / "design.png", 6, 4) as axes:
            axes.plot([row[0] for row in rows], [row[2] for row in rows], marker="o")
            axes.axhline(baseline["ap"] - tolerance, color="grey", linestyle=":")
            axes.set(xlabel="stage given CIBs", ylabel="validation AP")
        rows = [[row[0].lstrip("+"), *row[1:]] for row in rows]
        header = ["stage given CIBs", "rank", "AP", "outcome"]
        table = save_table(staging_directory / "design.csv", [header, *rows])
    result = f"Stages with CIBs: {cib_stages or 'none'}. The config is {directory / 'designed.py'}."
    return f"{table}\n{result}"
