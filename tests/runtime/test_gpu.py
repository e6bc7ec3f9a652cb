"""What only a real driver can show: descriptors, contexts, streams, graphs and overlapped launches."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import jitkern
from jitkern.runtime.driver import cuda_device
from jitkern.runtime.launch import bind
from jitkern.runtime.tensor_map import MAP_BYTES, ragged, tensor_map
from tests.runtime.mirror import WIDTH, mirror_kernel, mirror_launch

pytestmark = pytest.mark.gpu


def integers(device, *shape):
    """Small enough that float32 sums are exact in any order."""
    return torch.randint(-2, 3, shape, device=device).bfloat16()


def exact(x, w):
    return (x.double() @ w.double().T).float()


def product(x, w):
    return jitkern.gemm(x, w.T, out_dtype=torch.float32)


def in_new_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


class Recorder:
    """Encodes with the real driver, and keeps a launch's parameter instead of launching."""

    def __init__(self, gpu):
        self.encode, self.parameter = gpu.encode, bytearray(1024)

    def load(self, kernel):
        return lambda blocks, pack_into, values: pack_into(self.parameter, 0, *values)


MAPS = {
    "small": tensor_map(torch.float32, (32, 5), (32,), (32, 1), 0),
    "weights": tensor_map(torch.bfloat16, (7168, 4096), (7168,), (64, 256), 128),
    "batched": tensor_map(torch.float8_e4m3fn, (200, 77, 3), (208, 2**33), (64, 8), 64),
    "five dimensions": tensor_map(torch.float16, (16, 9, 4, 3, 2), (64, 16, 0, 4096), (16, 8, 2), 32),
    "ragged": ragged(tensor_map(torch.bfloat16, (128, 1000, 8), (1024, 128), (64, 128), 128)),
}


@pytest.mark.parametrize("name", MAPS)
def test_a_descriptor_with_its_address_written_in_equals_the_drivers(device, name):
    gpu = cuda_device(device.index)
    recorder = Recorder(gpu)
    call = bind(mirror_launch(mirror_kernel(), 1)._replace(maps=(MAPS[name],)), recorder)
    allocations = [torch.empty(size, dtype=torch.uint8, device=device) for size in (2**12, 2**21, 2**26)]
    real = [memory.data_ptr() + step for memory in allocations for step in (0, 16, 48, 128, len(memory) - 16)]
    for address in (*real, *(2**bit for bit in range(4, 47)), *(random.randrange(16, 2**47, 16) for _ in range(200))):
        call((address, 0))
        assert recorder.parameter[:MAP_BYTES] == gpu.encode(MAPS[name], address), hex(address)


def test_a_warm_call_can_be_a_new_threads_first_action(device):
    x, w = integers(device, 33, 256), integers(device, 128, 256)
    out = torch.empty(33, 128, device=device)
    jitkern.gemm(x, w.T, out=out)
    out.fill_(torch.nan)
    in_new_thread(lambda: jitkern.gemm(x, w.T, out=out))
    assert torch.equal(out, exact(x, w))


def test_a_new_thread_can_encode_compile_and_load(device, cache_dir):
    x, out = torch.randn(37, WIDTH, device=device), torch.empty(37, WIDTH, device=device)
    launch = mirror_launch(mirror_kernel(addend=5), 37)
    in_new_thread(lambda: bind(launch, cuda_device(device.index))((x.data_ptr(), out.data_ptr())))
    assert torch.equal(out, x.flip(0) + 5) and cache_dir.exists()


def test_eight_threads_on_their_own_streams(device):
    w, together = integers(device, 384, 4096), threading.Barrier(8, timeout=60)
    inputs = [[integers(device, 16 + turn % 3, 4096) for turn in range(40)] for _ in range(8)]
    torch.cuda.synchronize()

    def work(xs):
        with torch.cuda.stream(torch.cuda.Stream()):
            together.wait()
            results = []
            for x in xs:
                late = torch.full_like(x, torch.nan)
                torch.cuda._sleep(100_000)  # a launch on any other stream would run before the copy
                results.append(product(late.copy_(x), w))
            return results

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, inputs))
    torch.cuda.synchronize()
    for xs, outs in zip(inputs, results, strict=True):
        assert torch.equal(torch.cat(outs), exact(torch.cat(xs), w))


def test_a_first_call_compiles_inside_a_capture_and_replays(device, cache_dir):
    x, w = integers(device, 24, 1096), integers(device, 328, 1096)  # a shape that no other test has loaded
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = product(x, w)
    assert list(cache_dir.glob("*.cubin"))
    for _ in range(3):
        product(integers(device, 24, 1096), integers(device, 328, 1096))  # the same kernel at other addresses
        torch.cuda.empty_cache()
        x.copy_(integers(device, *x.shape))
        out.fill_(torch.nan)
        graph.replay()
        assert torch.equal(out, exact(x, w))


def run(chain, captured):
    if captured:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            chain()
        graph.replay()
    else:
        torch.cuda._sleep(20_000_000)  # launches overlap only when they are already queued
        chain()
    torch.cuda.synchronize()


@pytest.mark.parametrize("captured", [False, True], ids=["eager", "graph"])
def test_a_launch_waits_for_one_that_lets_it_start_early(device, captured):
    rows, steps, links = 50, 2000, 400
    start = torch.randint(100, (rows, WIDTH), device=device).float()
    buffers = start.clone(), torch.empty_like(start)
    call = bind(mirror_launch(mirror_kernel(), rows, steps), cuda_device(device.index))
    run(lambda: [call((buffers[i % 2].data_ptr(), buffers[1 - i % 2].data_ptr())) for i in range(links)], captured)
    assert torch.equal(buffers[0], start + steps * links)


@pytest.mark.parametrize("captured", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("rows", [16, 1024])
def test_a_chain_of_overlapped_products_equals_the_serial_result(device, rows, captured):
    """Multiplying by a permutation is exact, so every link must move every element."""
    width, links = 2048, 200
    start, order = torch.randn(rows, width, device=device).bfloat16(), torch.randperm(width, device=device)
    w = torch.eye(width, dtype=torch.bfloat16, device=device)[order]
    buffers, serial = (start.clone(), torch.empty_like(start)), start
    for _ in range(links):
        serial = serial[:, order]
    jitkern.gemm(start, w.T, out=torch.empty_like(start))
    run(lambda: [jitkern.gemm(buffers[i % 2], w.T, out=buffers[1 - i % 2]) for i in range(links)], captured)
    assert torch.equal(buffers[0], serial)
