"""The convert command."""

import argparse
import json
from pathlib import Path

import safetensors.torch

from yolov10_runtime.errors import WeightsError
from yolov10_runtime.io.files import atomic_write, compute_checksum
from yolov10_runtime.io.output_directory import get_output_directory

from ..deploy.official_weights import build_official_state
from ..models.build import load_detector
from ..weights import build_metadata, read_checkpoint, save_checkpoint


def run(args: argparse.Namespace) -> None:
    """Converts `args.source` to a checkpoint, or to a state dict with the official names."""
    args.out = Path(args.out)
    if args.out.suffix == ".safetensors" and args.to != "official":
        raise WeightsError("A checkpoint must be a .pth file; .safetensors needs --to official.")
    if args.pad_classes and args.to != "official":
        raise WeightsError("--pad-classes needs --to official.")
    checkpoint = read_checkpoint(args.source)
    if checkpoint.tile and args.to == "official":
        scale = f"tile={checkpoint.tile}, imgsz={checkpoint.imgsz}"
        print(f"The official format cannot store the scale of these weights ({scale}).")
    # By checksum, so that the conversion of an earlier version of the file is never replaced.
    source = compute_checksum(args.source) if Path(args.source).is_file() else args.source
    outputs = get_output_directory(args.out.parent)
    outputs.validate_writable([args.out.name], (source, args.to))
    model = load_detector(checkpoint)  # loading checks that no weight is missing
    state, classes = model.state_dict(), checkpoint.classes
    if args.to == "official":
        state = build_official_state(model, args.pad_classes)
        class_count = len(state["model.23.one2one_cv3.0.2.bias"])
        classes = classes and (*classes, *(f"unused_{i}" for i in range(len(classes), class_count)))
    with outputs.write_atomically(args.out.name, (source, args.to)) as path:
        if path.suffix == ".safetensors":
            names = dict(names=json.dumps(classes))
            with atomic_write(path) as file:
                file.write(safetensors.torch.save(state, names))
        elif args.to == "official":
            save_checkpoint(state, path)
        else:
            meta = build_metadata(
                checkpoint.model or {},
                checkpoint.classes,
                checkpoint.imgsz,
                checkpoint.tile,
                whole_image_pass=checkpoint.whole_image_pass,
                pixel_scaling=checkpoint.pixel_scaling,
                split=checkpoint.split,
            )
            meta["best_score_thr"] = checkpoint.best_score_thr
            meta["selected_with_nms"] = checkpoint.selected_with_nms
            save_checkpoint(dict(meta=meta, state_dict=state), path)
    print(f"Wrote {args.out}")
