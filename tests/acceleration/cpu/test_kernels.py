import copy
import platform
from pathlib import Path

import pytest
import torch
from torch.nn.utils import prune

from mmdet_yolov10.acceleration.cpu import accelerate, depthwise, norm_act, packed, winograd
from mmdet_yolov10.acceleration.cpu.unit import PackedConvUnit
from mmdet_yolov10.models.fuse import create_fused_copy
from mmdet_yolov10.models.layers import ConvUnit
from tests.support.common import run_python


def accelerate_unit(unit):
    accelerate(unit)
    return unit


@pytest.mark.parametrize(("channels", "height"), [(16, 160), (80, 75), (600, 31)])
def test_fused_norm_and_silu_equal_pytorch(channels, height):
    torch.manual_seed(0)
    unit = accelerate_unit(ConvUnit(4, channels))
    torch.nn.init.uniform_(unit.norm.weight, -2, 2)
    torch.nn.init.uniform_(unit.norm.bias, -2, 2)
    reference = copy.deepcopy(unit).double()
    x = (torch.randn(2, 4, height, 128) + 2).contiguous(memory_format=torch.channels_last)
    assert norm_act.is_applicable(unit.conv(x), unit.norm, unit.act)
    assert "NormSiLU" in copy.deepcopy(unit)(x).grad_fn.name()
    weights, results = torch.randn(2, channels, height, 128), []
    for layer, inputs in ((unit, x), (reference, x.double())):
        output = layer(inputs.requires_grad_())
        gradients = torch.autograd.grad((output * weights).sum(), [inputs, *layer.parameters()])
        results.append([t.double() for t in (output, *gradients, *layer.buffers())])
    for actual, expected in zip(*results):
        assert (actual - expected).norm() <= 1e-4 * expected.norm()


@pytest.fixture
def enabled_winograd(monkeypatch):
    monkeypatch.setattr(winograd, "_IS_AVX2", True)


def assert_winograd_matches_fp64(x, filter_count):
    conv = torch.nn.Conv2d(x.shape[1], filter_count, 3, 1, 1, bias=False)
    reference, weights, results = copy.deepcopy(conv).double(), torch.randn_like(conv(x)), []
    for layer, output in ((conv, winograd.convolve(x, conv)), (reference, reference(x.double()))):
        inputs = [tensor for tensor in (x, layer.weight) if tensor.requires_grad]
        results.append([output, *torch.autograd.grad((output * weights).sum(), inputs)])
    for actual, expected in zip(*results, strict=True):
        assert actual.shape == expected.shape
        assert (actual - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("seed", range(12))
def test_winograd_output_and_gradients_match_fp64(seed):
    torch.manual_seed(seed)
    count, channels, filter_count, height, width = torch.randint(1, 14, (5,)).tolist()
    x = torch.randn(count, 2 * channels, height, width)
    x = x.contiguous(memory_format=torch.channels_last) if seed % 2 else x
    assert_winograd_matches_fp64(x[:, channels:].requires_grad_(seed % 3 > 0), filter_count)


def test_winograd_matches_fp64_in_uneven_chunks():
    torch.manual_seed(0)
    count = torch.get_num_threads() + 3
    assert_winograd_matches_fp64(torch.randn(count, 32, 90, 87, requires_grad=True), 5)


@pytest.mark.usefixtures("enabled_winograd")
def test_pruned_convolution_bypasses_winograd():
    unit, x = accelerate_unit(ConvUnit(32, 32, 3)), torch.randn(2, 32, 40, 40)
    assert winograd.is_applicable(x, unit.conv) and unit(x)[:, 0].any()
    prune.identity(unit.conv, "weight")
    unit.conv.weight_mask[0] = 0
    assert not unit(x)[:, 0].any()


@pytest.mark.usefixtures("enabled_winograd")
def test_accelerated_unit_compiles_as_one_graph():
    unit, x = accelerate_unit(ConvUnit(32, 64, 3)), torch.randn(2, 32, 80, 80)
    compiled = torch.compile(unit, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), unit(x), rtol=1e-4, atol=1e-4)


def test_pruned_convolution_trains_on_masked_weights():
    unit = accelerate_unit(ConvUnit(8, 8, 3, 2, depthwise=True, act_cfg=None))
    x = torch.randn(2, 8, 8, 8).bfloat16().requires_grad_()
    prune.identity(unit.conv, "weight")
    unit.conv.weight_mask[0] = 0
    with torch.autocast("cpu", torch.bfloat16):
        assert depthwise.is_applicable(x, unit.conv)
        output = unit(x)
    assert not output[:, 0].any() and output[:, 1].any()


@pytest.mark.parametrize("shape", [(1, 64, 5, 7), (2, 64, 23, 30), (1, 16, 40, 40)])
@pytest.mark.usefixtures("enabled_winograd")
@torch.no_grad()
def test_packed_unit_matches_unfused_output(shape):
    torch.manual_seed(0)
    unit, x = ConvUnit(shape[1], 24, 3).eval(), torch.randn(shape)
    unit.norm.bias.normal_()
    expected = unit(x)
    unit = accelerate_unit(create_fused_copy(unit))
    if platform.machine().lower() not in ("x86_64", "amd64"):
        pytest.skip("packed kernels need x86")
    assert type(unit) is PackedConvUnit
    torch.testing.assert_close(unit(x), expected, rtol=1e-5, atol=1e-5)
    assert ("_winograd_kernel" in vars(unit)) == (shape == (2, 64, 23, 30))


@pytest.mark.parametrize("name", ["conv", "norm", "act"])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.usefixtures("enabled_winograd")
def test_kernels_never_skip_a_hook(name, fused):
    unit, calls = ConvUnit(32, 64, 3), []
    unit = create_fused_copy(unit) if fused else unit
    getattr(unit, name).register_forward_hook(lambda *args: calls.append(name))
    accelerate_unit(unit)(torch.randn(2, 32, 80, 80))
    assert calls == [name]


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="Linux only")
def test_huge_pages_are_reserved_without_resident_memory():
    if Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2":
        pytest.skip("addresses are not reserved under strict accounting")
    result = run_python("""
import re, resource, torch
from mmdet_yolov10.acceleration.cpu.allocator import use_huge_pages
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
before = peak()
use_huge_pages()
tensor = torch.empty(2**26)
smaps = open("/proc/self/smaps").read()
regions = re.findall(r"^(\\w+)-(\\w+) .*?^VmFlags:(.*?)$", smaps, re.M | re.S)
middle = tensor[2**25:].data_ptr()
print(peak() - before, *(flags for a, b, flags in regions if int(a, 16) <= middle < int(b, 16)))
""")
    megabytes, *flags = result.stdout.split()
    assert int(megabytes) < 64 and "hg" in flags


@pytest.mark.parametrize("size", [(8, 12), (7, 9)])
def test_strided_depthwise_gradients_match_pytorch_in_bf16(size):
    torch.manual_seed(0)
    unit = ConvUnit(8, 8, 3, 2, depthwise=True, act_cfg=None).to(memory_format=torch.channels_last)
    x = torch.randn(2, 8, *size).bfloat16().requires_grad_()
    gradient, results = torch.randn(2, 8, (size[0] + 1) // 2, (size[1] + 1) // 2).bfloat16(), []
    with torch.autocast("cpu", torch.bfloat16):
        assert depthwise.is_applicable(x, unit.conv)
        outputs = depthwise.convolve(x, unit.conv), unit.conv(x)
    for output in outputs:
        results.append([output, *torch.autograd.grad(output, (x, unit.conv.weight), gradient)])
    torch.testing.assert_close(*results, rtol=0.02, atol=0.02)


@pytest.mark.skipif(not packed._HAS_BF16, reason="needs a CPU with bf16")
def test_packed_unit_in_bf16_matches_fp32(monkeypatch):
    torch.manual_seed(0)
    unit, x = ConvUnit(8, 16, 3, 2).eval().requires_grad_(False), torch.randn(2, 8, 12, 12)
    unit.norm.running_mean.normal_(), unit.norm.running_var.uniform_(0.5, 2)
    expected = unit(x)
    accelerate(unit := create_fused_copy(unit))
    monkeypatch.setattr(
        torch.nn.SiLU, "forward", None
    )  # only the packed kernel can then apply SiLU
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        torch.testing.assert_close(unit(x).float(), expected, rtol=0.02, atol=0.02)
