import dataclasses
import errno
import multiprocessing
import os
import resource
import shutil
import signal
import stat
from pathlib import Path

import pytest

from jitkern import CacheMissError
from jitkern.runtime import cache, compiler
from jitkern.runtime.kernel import Kernel
from jitkern.runtime.parameters import Parameters
from jitkern.runtime.plan import compile_missing
from jitkern.runtime.settings import shipped_folder
from jitkern.runtime.wgmma import CUDA_TYPES
from tests.runtime.mirror import mirror_kernel

KERNEL = mirror_kernel()


@pytest.fixture(scope="module")
def cubin():
    return compiler.compile_source(KERNEL.name, KERNEL.source, KERNEL.headers).cubin


@pytest.fixture
def entry(cache_dir):
    cache.build(KERNEL)
    return cache_dir / cache.entry_name(KERNEL)


@pytest.fixture
def processes():
    """New processes that skip the seconds of importing torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "pytest", "cuda.bindings.driver"])
    return context


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


def failing_with(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


# ---- Storage


def test_a_compiled_kernel_is_found_again(cache_dir, cubin):
    assert cache.lookup(KERNEL) is None and not cache_dir.exists()
    assert cache.cubin_for_launch(KERNEL) == cache.lookup(mirror_kernel()) == cubin
    assert os.listdir(cache_dir) == [cache.entry_name(KERNEL)]


def race(folder, start, cubin):
    os.environ["JITKERN_CACHE_DIR"] = folder
    start.wait(120)
    assert cache.cubin_for_launch(KERNEL) == cubin
    compiler.compile_source = lambda *_: compiler.Compiled(cubin, "")
    for _ in range(25):  # while the others replace the entry, it is always whole
        cache.build(KERNEL)
        assert cache.lookup(KERNEL) == cubin


def test_sixteen_cold_processes_share_one_folder(cache_dir, cubin, processes):
    start = processes.Barrier(16)
    racers = [processes.Process(target=race, args=(str(cache_dir), start, cubin)) for _ in range(16)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join(180)
    assert [racer.exitcode for racer in racers] == [0] * 16
    assert os.listdir(cache_dir) == [cache.entry_name(KERNEL)]


def write_1000_bytes(folder, past_the_limit):
    os.environ["JITKERN_CACHE_DIR"] = folder
    signal.signal(signal.SIGXFSZ, past_the_limit)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    cache.logger.disabled = True  # the captured log is a file too
    cache.build(KERNEL)


@pytest.mark.parametrize(
    ("past_the_limit", "exit_code", "left"),
    [(signal.SIG_DFL, -signal.SIGXFSZ, [1000]), (signal.SIG_IGN, 0, [])],
    ids=["killed", "refused"],
)
def test_a_writer_stopped_halfway_leaves_no_entry(cache_dir, cubin, processes, past_the_limit, exit_code, left):
    writer = processes.Process(target=write_1000_bytes, args=(str(cache_dir), past_the_limit))
    writer.start()
    writer.join(120)
    assert writer.exitcode == exit_code
    assert [path.stat().st_size for path in cache_dir.iterdir()] == left
    assert not list(cache_dir.glob("*.cubin"))
    assert cache.cubin_for_launch(KERNEL) == cache.lookup(KERNEL) == cubin


def test_a_damaged_entry_is_a_miss_and_is_replaced(entry, cubin):
    whole = entry.read_bytes()
    cuts = [whole[:size] for size in (0, 1, 31, 32, 33, len(whole) // 2, len(cubin), len(whole) - 1)]
    flips = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (0, len(whole) // 2, len(whole) - 1)]
    for damaged in (*cuts, *flips, whole + b"\0", bytes(len(whole))):
        entry.write_bytes(damaged)
        assert cache.lookup(KERNEL) is None
    assert cache.cubin_for_launch(KERNEL) == cubin
    assert entry.read_bytes() == whole


def test_an_entry_under_another_name_is_a_miss(entry):
    other = mirror_kernel(2)
    entry.rename(entry.with_name(cache.entry_name(other)))
    assert cache.lookup(other) is None


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO, errno.EACCES], ids=errno.errorcode.get)
def test_a_failed_read_is_a_miss(entry, cubin, monkeypatch, code):
    monkeypatch.setattr(Path, "read_bytes", failing_with(code))
    assert cache.lookup(KERNEL) is None
    assert cache.cubin_for_launch(KERNEL) == cubin


@pytest.mark.parametrize(
    ("step", "code"), [("mkdir", errno.EROFS), ("write_bytes", errno.ENOSPC), ("replace", errno.ESTALE)]
)
def test_failed_writes_are_one_warning_and_leave_nothing(cache_dir, monkeypatch, caplog, step, code):
    monkeypatch.setattr(Path, step, failing_with(code))
    for _ in range(2):
        assert cache.build(mirror_kernel(100 + code)).startswith(b"\x7fELF")
    (warning,) = warnings(caplog)
    assert str(cache_dir) in warning and os.strerror(code) in warning
    assert not list(cache_dir.glob("*"))


def test_a_folder_that_cannot_exist_is_one_warning(cache_dir, caplog):
    cache_dir.write_text("a file is in the way")
    cubins = {cache.cubin_for_launch(mirror_kernel(addend)) for addend in (10, 11)}
    assert len(cubins) == 2 and len(warnings(caplog)) == 1


def test_compiling_ahead_serves_this_process_though_nothing_can_be_written(cache_dir, monkeypatch, cubin):
    cache_dir.write_text("a file is in the way")
    monkeypatch.setenv("JITKERN_ON_MISS", "error")
    assert compile_missing([KERNEL]) == 1
    assert cache.cubin_for_launch(KERNEL) == cubin


@pytest.mark.parametrize("umask", [0o022, 0o002, 0o077], ids=oct)
def test_permissions_follow_the_umask(cache_dir, umask):
    before = os.umask(umask)
    try:
        cache.build(KERNEL)
    finally:
        os.umask(before)
    assert stat.S_IMODE((cache_dir / cache.entry_name(KERNEL)).stat().st_mode) == 0o666 & ~umask
    assert cache_dir.stat().st_mode & 0o777 == 0o777 & ~umask


def test_every_folder_is_read_and_the_first_is_written(entry, tmp_path, monkeypatch, cubin):
    first, damaged = tmp_path / "first", tmp_path / "damaged"
    damaged.mkdir()
    (damaged / entry.name).write_bytes(cubin)
    monkeypatch.setenv("JITKERN_CACHE_DIR", f"{first}:{damaged}:{entry.parent}")
    assert compile_missing([KERNEL, mirror_kernel(2), mirror_kernel(2)]) == 1
    assert os.listdir(first) == [cache.entry_name(mirror_kernel(2))]
    assert cache.folders()[-1] == shipped_folder("cache")


def test_a_relocated_cache_compiles_nothing(entry, tmp_path, monkeypatch, cubin):
    monkeypatch.setenv("JITKERN_CACHE_DIR", str(shutil.move(entry.parent, tmp_path / "elsewhere")))
    monkeypatch.setenv("JITKERN_ON_MISS", "error")
    assert cache.cubin_for_launch(mirror_kernel()) == cubin


# ---- JITKERN_ON_MISS


def test_on_miss_error_names_the_entry_and_still_allows_compiling_ahead(cache_dir, monkeypatch, cubin):
    monkeypatch.setenv("JITKERN_ON_MISS", "error")
    with pytest.raises(CacheMissError, match=f"{cache.entry_name(KERNEL)} is not in {cache_dir}"):
        cache.cubin_for_launch(KERNEL)
    assert not cache_dir.exists()
    assert (compile_missing([KERNEL]), compile_missing([KERNEL])) == (1, 0)
    assert cache.cubin_for_launch(KERNEL) == cubin


@pytest.mark.parametrize(("on_miss", "count"), [("warn", 1), ("compile", 0)])
def test_on_miss_warn_warns_only_of_a_miss(cache_dir, monkeypatch, caplog, cubin, on_miss, count):
    monkeypatch.setenv("JITKERN_ON_MISS", on_miss)
    assert cache.cubin_for_launch(KERNEL) == cache.cubin_for_launch(KERNEL) == cubin
    assert len(warnings(caplog)) == count


# ---- Keys


def test_everything_compiled_in_changes_the_key():
    changes = [
        {},
        {"name": "other"},
        {"template": "tile.cuh"},
        *({"constants": {"ADDEND": value}} for value in (2, True, *CUDA_TYPES)),
        {"constants": {"OTHER": 1}},
        {"parameters": Parameters(2, 1, ())},
        {"threads": 64},
        {"shared_bytes": 512},
        {"cluster": 2},
        {"resident_blocks": 2},
    ]
    digests = {cache.entry_name(dataclasses.replace(KERNEL, **change)).split("-")[-1] for change in changes}
    assert len(digests) == len(changes)


@pytest.mark.parametrize("header", ["types.cuh", "ptx.cuh", KERNEL.template])
def test_every_header_changes_the_key(monkeypatch, header):
    before, headers = cache.entry_name(KERNEL), KERNEL.headers
    monkeypatch.setattr(Kernel, "headers", {**headers, header: headers[header] + "\n"})
    assert cache.entry_name(mirror_kernel()) != before


def test_the_key_holds_the_options_and_nvrtcs_major_but_not_its_minor(monkeypatch):
    def key(version, options=compiler.OPTIONS):
        monkeypatch.setattr(compiler, "version", lambda: version)
        monkeypatch.setattr(compiler, "OPTIONS", options)
        return cache.entry_name(mirror_kernel())

    assert key((13, 0)) == key((13, 2)) != key((12, 9))
    assert key((13, 0)) != key((13, 0), tuple(option.replace("sm_90a", "sm_100a") for option in compiler.OPTIONS))
