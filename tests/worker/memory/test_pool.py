import pytest
import torch

from kvroute_worker.memory.capacity import free_bytes, usable_cores
from kvroute_worker.memory.int8 import dequantize, quantize
from kvroute_worker.memory.pool import BlockLayout, Pool


def test_int8_is_within_half_a_step_and_zeros_stay_zero(device):
    values = torch.randn(50, 3, 16, device=device) * torch.logspace(-4, 4, 50, device=device)[:, None, None]
    values[7, 1] = 0
    data, scales = quantize(values)
    assert (data.dtype, scales.dtype) == (torch.int8, torch.float32)
    assert torch.allclose(scales * 127, values.abs().amax(-1), atol=0)
    assert ((dequantize(data, scales, torch.float32) - values).abs() <= 0.5001 * scales[..., None]).all()
    assert not data[7, 1].any()


def test_bytes_carry_data_and_scales_and_wrong_ones_are_refused(device):
    layout = BlockLayout((1, 3), torch.int8, scaled=True)
    source, target = Pool(layout, 3, torch.device(device)), Pool.on_host(layout, 3)
    source.data[1], source.scales[1] = -5, 0.25
    data = source.read([1, 0])
    for blocks, given in (([2, 0], data[:-1]), ([2, 3], data), ([2, 2], data)):
        with pytest.raises(ValueError):
            target.write(blocks, given)
    assert not target.rows.any()
    target.write([2, 0], data)
    target.write([], source.read([]))
    assert (target.data[:, 0, 2].tolist(), target.scales[:, 0].tolist()) == ([0, 0, -5], [0, 0, 0.25])


@pytest.mark.parametrize(
    "files",
    [
        {
            "memory.max": "9000\n",
            "memory.current": "5000\n",
            "memory.stat": "anon 4000\ninactive_file 700\nactive_file 300\n",
            "cpu.max": "250000 100000\n",
        },
        {
            "memory/memory.limit_in_bytes": "9000\n",
            "memory/memory.usage_in_bytes": "4000\n",
            "cpu/cpu.cfs_quota_us": "250000\n",
            "cpu/cpu.cfs_period_us": "100000\n",
        },
    ],
    ids=["v2", "v1"],
)
def test_the_limits_of_a_container_are_respected(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_bytes(torch.device("cpu"), tmp_path) == 5000
    assert (usable_cores(64, tmp_path), usable_cores(2, tmp_path)) == (3, 2)


def test_without_limits_the_machine_decides(tmp_path):
    for name, text in {"memory.max": "max\n", "memory.current": "5\n", "cpu.max": "max 100000\n"}.items():
        (tmp_path / name).write_text(text)
    assert free_bytes(torch.device("cpu"), tmp_path) > 1 << 20
    assert usable_cores(64, tmp_path) == 64
