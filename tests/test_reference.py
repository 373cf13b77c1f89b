"""Numerical parity with the official implementation."""

import json

import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.optim import build_optim_wrapper

from mmdet_yolov10 import load_dataset
from mmdet_yolov10.acceleration import accelerate
from mmdet_yolov10.models import DualAssignHead
from mmdet_yolov10.models.fuse import create_fused_copy
from mmdet_yolov10.models.head.towers import BranchOutput
from mmdet_yolov10.weights import convert_to_official, load_strictly, read_checkpoint
from mmdet_yolov10.weights.official import convert_from_official
from tests.support.common import (
    NO_PLOTS,
    REFERENCE,
    SCALES,
    build_detector,
    build_instances,
    create_generator,
    generate_official_state,
    load_official_shapes,
    load_shipped_config,
    run_command,
)
from yolov10_runtime.media.images import read_image

SIZES = {  # parameters in training, parameters fused, convolution GFLOPs fused
    "n": (2_775_504, 2_299_248, 6.69),
    "s": (8_128_256, 7_248_944, 21.58),
    "m": (16_576_752, 15_359_472, 59.10),
    "b": (20_574_368, 19_065_776, 91.95),
    "l": (25_888_672, 24_370_992, 120.34),
    "x": (31_808_944, 29_473_552, 160.38),
}
LOSS_CASES = json.loads((REFERENCE / "loss_cases.json").read_text())


@pytest.fixture(scope="module", params=SCALES)
def seeded_model(request):
    content = convert_from_official(generate_official_state(request.param), "seeded")
    model = build_detector(f"yolov10_{request.param}_coco")
    load_strictly(model, content["state_dict"], "seeded")
    return request.param, model, content


def test_tensor_names_and_shapes_match_reference(seeded_model):
    scale, model, _ = seeded_model
    official = convert_to_official(model.state_dict())
    assert {name: list(t.shape) for name, t in official.items()} == load_official_shapes()[scale]


def test_architecture_is_inferred_from_tensors(seeded_model):
    from mmdet_yolov10.models.build import load_detector
    from mmdet_yolov10.weights import Checkpoint

    _, model, content = seeded_model
    rebuilt = load_detector(Checkpoint("seeded", content))
    assert str(rebuilt.backbone) + str(rebuilt.neck) == str(model.backbone) + str(model.neck)


def test_parameters_and_flops_match_reference(seeded_model):
    scale, model, _ = seeded_model
    fused, flops = create_fused_copy(model), []
    for layer in fused.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(
                lambda conv, _, output: flops.append(2 * output.numel() * conv.weight[0].numel())
            )
    fused(torch.zeros(1, 3, 64, 64))
    counts = [sum(p.numel() for p in variant.parameters()) for variant in (model, fused)]
    assert (*counts, round(sum(flops) * 100 / 1e9, 2)) == SIZES[scale]


def compute_relative_error(output, expected):
    levels = [torch.cat([box, cls], 1)[0].flatten(1) for cls, box in zip(*output)]
    actual = torch.cat(levels, 1).numpy()[:, ::3]
    actual = actual if actual.shape == expected.shape else actual.T
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@torch.no_grad()
def test_outputs_match_reference(seeded_model):
    scale, model, _ = seeded_model
    expected = np.load(REFERENCE / "seeded_outputs.npz")
    image = torch.tensor(
        create_generator("image").uniform(0, 1, (2, 3, 64, 96)), dtype=torch.float32
    )
    (fused,) = create_fused_copy(model)(image)
    assert compute_relative_error(fused, expected[f"{scale}_eval_one2one"]) <= 1e-4
    for mode, tolerance in (("eval", 1e-4), ("train", 5e-3)):
        for branch, output in zip(("one2many", "one2one"), model.train(mode == "train")(image)):
            assert compute_relative_error(output, expected[f"{scale}_{mode}_{branch}"]) <= tolerance


@pytest.mark.parametrize(("branch", "key"), [("one2many", "top10"), ("one2one", "top1")])
@pytest.mark.parametrize("name", LOSS_CASES)
def test_assignment_and_loss_match_reference(name, branch, key):
    case, expected = LOSS_CASES[name], LOSS_CASES[name][key]
    sizes = [(case["height"] // stride, case["width"] // stride) for stride in (8, 16, 32)]
    anchor_counts, image_count = [h * w for h, w in sizes], len(case["ground_truth"])
    raw = create_generator(name).standard_normal(
        (image_count, sum(anchor_counts), 64 + case["num_classes"])
    )
    raw[..., :64] -= 0.35 * np.tile(np.arange(16), 4)
    raw[..., 64:] -= 2
    raw = torch.tensor(raw, dtype=torch.float32, requires_grad=True)
    maps = [
        m.unflatten(1, size).permute(0, 3, 1, 2)
        for m, size in zip(raw.split(anchor_counts, 1), sizes)
    ]
    outputs = [BranchOutput([m[:, 64:] for m in maps], [m[:, :64] for m in maps])]
    targets = [build_instances(rows) for rows in case["ground_truth"]]
    head = DualAssignHead(case["num_classes"], 8, branches=[branch])

    losses = head.loss_by_feat(outputs, targets)
    total = sum(losses.values()) * image_count
    total.backward()
    actual = {term: losses[f"loss_{branch}_{term}"].item() for term in ("box", "cls", "dfl")}
    actual["total"] = total.item()
    actual["box_grad_norm"] = raw.grad[..., :64].norm().item()
    actual["cls_grad_norm"] = raw.grad[..., 64:].norm().item()
    assert actual == pytest.approx({term: expected[term] for term in actual}, rel=1e-4)

    ((candidates, positives),) = head.assign(outputs, targets)
    starts = np.cumsum([0, *anchor_counts])
    locations = [
        (i, s + c)
        for s, n in zip(starts, anchor_counts)
        for i in range(image_count)
        for c in range(n)
    ]
    objects = [index for rows in case["ground_truth"] for index in range(len(rows))]
    actual_positives = {
        (*locations[candidates.locations[pair]], objects[candidates.objects[pair]]): target
        for pair, target in zip(positives.pairs, positives.targets.tolist())
        if target > 0
    }
    expected_positives = {tuple(row[:3]): row[3] for row in expected["positives"]}
    assert actual_positives == pytest.approx(expected_positives, rel=1e-4, abs=1e-7)


def test_three_optimizer_steps_match_reference(assets, n_weights):
    expected = json.loads((assets / "reference/n_training_steps.json").read_text())
    dataset = load_dataset(assets / "data/coco", "val")
    infos = {
        info["img_path"][-16:]: info for info in map(dataset.get_data_info, range(len(dataset)))
    }
    images, samples = [], []
    for info in (infos[name] for name in expected["images"]):
        images.append(torch.from_numpy(read_image(info["img_path"])[0]).permute(2, 0, 1))
        rows = [[*i["bbox"], i["bbox_label"]] for i in info["instances"] if not i["ignore_flag"]]
        samples.append(DetDataSample(gt_instances=build_instances(rows)))
    model = build_detector(**{"model.data_preprocessor.batch_augments": None}).train()
    load_strictly(model, read_checkpoint(n_weights).state_dict, n_weights)
    accelerate(model)
    options = {"optim_wrapper.optimizer.lr": 0.001, "optim_wrapper.amp": False}
    wrapper = build_optim_wrapper(model, load_shipped_config(**options).optim_wrapper)
    norms = {}
    for name, parameter in model.named_parameters():
        parameter.register_hook(
            lambda grad, name=name: norms.setdefault(name, grad.norm()) * 0 + grad
        )

    for step in expected["steps"]:
        losses = model.train_step(dict(inputs=images, data_samples=samples), wrapper)
        actual = {name.removeprefix("loss_"): value.item() for name, value in losses.items()}
        actual.update(total=actual.pop("loss") * 4, grad_norm_before_clip=wrapper.grad_norm.item())
        assert actual == pytest.approx(step, rel=1e-3)
    official, expected_norms = convert_to_official(norms), expected["first_step_grad_norms"]
    assert {name: official[name].item() for name in expected_norms} == pytest.approx(
        expected_norms, rel=1e-3
    )


def test_official_weights_match_reference_ap_and_detections(assets, n_weights, tmp_path):
    prefix = f"test_evaluator.outfile_prefix={tmp_path / 'detections'}"
    flags = ["--data", assets / "data/coco", "--work-dir", tmp_path]
    assert (
        run_command("test", "yolov10_n_coco", n_weights, *flags, "--cfg-options", prefix, NO_PLOTS)
        == 0
    )
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["coco/bbox_mAP"] == pytest.approx(0.3958, abs=0.0005)

    detections = {}
    for row in json.loads((tmp_path / "detections.bbox.json").read_text()):
        detections.setdefault((row["image_id"], row["category_id"]), []).append(row)
    expected = json.loads((assets / "reference/n_detections.json").read_text())
    for row in expected:
        assert any(
            actual["bbox"] == pytest.approx(row["bbox"], abs=0.5)
            and actual["score"] == pytest.approx(row["score"], abs=0.002)
            for actual in detections[row["image_id"], row["category_id"]]
        ), row
    assert sum(row["score"] >= 0.202 for rows in detections.values() for row in rows) <= len(
        expected
    )
