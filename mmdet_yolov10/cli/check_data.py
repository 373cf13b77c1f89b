"""The check_data command."""

import argparse

from yolov10_runtime.io.output_directory import get_output_directory, get_source_identity

from ..analysis.data_report import write_data_report
from ..config.resolve import apply_settings
from ..config.tiling import decide_tiles
from ..utils.read_cache import cache_reads


@cache_reads()
def run(args: argparse.Namespace) -> None:
    """Audits the dataset that the parsed arguments `args` name, and writes a report."""
    cfg = apply_settings(args.config, data=args.path, imgsz=args.imgsz)
    for reason in decide_tiles(cfg):
        print(reason)
    source = get_source_identity(args.path or args.config)
    with get_output_directory(args.work_dir).stage_report(source) as directory:
        summary, finding_count = write_data_report(cfg, directory)
    print(summary)
    if finding_count:
        print(f"{finding_count} finding(s) above may bias scores; findings.txt lists each case.")
    else:
        print("The data can be trained on.")
    print(f"Images and tables are in {args.work_dir}.")
