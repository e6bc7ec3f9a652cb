"""Two ranks on this machine, and two devices in one process."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import jitkern
from jitkern.runtime import device, driver
from tests.emulator import forget_warm_calls
from tests.runtime.stand_in import FIRST_CONTEXT, StandInDriver

ROOT = Path(__file__).parents[2]


def start(*arguments, **variables):
    env = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **variables}
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(*processes):
    try:
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            process.terminate()
    assert not any(process.returncode for process in processes), "\n".join(outputs)
    return "".join(outputs)


def test_sharding_rules_on_two_ranks(tmp_path):
    finish(*[start("tests.operators.ranks", rank, tmp_path / "store") for rank in range(2)])


@pytest.mark.gpu
def test_the_example_under_torchrun_with_one_cold_cache(tmp_path):
    torchrun = ("torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    example = ("examples/tensor_parallel.py", "--backend=gloo")
    printed = finish(start(*torchrun, *example, JITKERN_CACHE_DIR=str(tmp_path)))
    lines = re.findall(r"rank (\d) +(.+?) +(\S+) +error (\S+)", printed)
    assert len(lines) == 14 and all(float(error) < 0.02 for *_, error in lines), printed
    assert {placement for _, name, placement, _ in lines if name != "output"} == {"S(0)", "S(1)"}
    assert {path.suffix for path in tmp_path.iterdir()} == {".cubin"}


@pytest.fixture
def two_devices(monkeypatch):
    """CPU and meta tensors stand for those of two GPUs."""
    stand_in = StandInDriver(monkeypatch)
    gpus = {"cpu": driver.CudaDevice(0), "meta": driver.CudaDevice(1)}
    monkeypatch.setattr(device, "device_for", lambda where: gpus[where.type])
    forget_warm_calls()
    yield stand_in
    forget_warm_calls()


def test_one_process_alternates_between_two_devices(two_devices):
    two_devices.streams.update({0: 70, 1: 71})
    two_devices.contexts.append(FIRST_CONTEXT)
    operands = [
        [torch.zeros(shape, dtype=torch.bfloat16, device=where) for shape in ((16, 64), (64, 64), *[(1, 9, 1, 64)] * 3)]
        for where in ("cpu", "meta")
    ]
    order = [0, 1, 0, 0, 0, 1, 1, 1, 0, 1]  # each takes the cold path, the general one and then its shortcut
    for index in order:
        x, w, q, k, v = operands[index]
        assert jitkern.gemm(x, w).device == jitkern.attention(q, k, v).device == x.device
    expected = [(index, 70 + index) for index in order for _ in range(2)]
    assert [(launch.device, launch.stream) for launch in two_devices.launches] == expected
    assert two_devices.calls.count("cuModuleLoadData") == 4
    assert two_devices.contexts == [FIRST_CONTEXT]
    with pytest.raises(jitkern.JitkernError, match="b must be on cpu like the other arguments, got meta"):
        jitkern.gemm(operands[0][0], operands[1][1])
