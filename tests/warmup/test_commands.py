"""The `jitkern` command."""

import os
import re
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
import torch

import jitkern
from jitkern.cli.check import samples
from jitkern.runtime import cache
from jitkern.runtime.plan import PLANNERS
from jitkern.runtime.selection import spell
from jitkern.shapes.shape import KINDS
from jitkern.warmup import verify
from tests.warmup.support import ROOT, meta, missing

LINEAR = "gemm n=1024 k=512"


def start(*arguments, **variables):
    env = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=env, preexec_fn=interruptible, **pipes)


def test_every_operation_has_a_shape_and_a_check():
    assert {operation.__name__ for operation in PLANNERS} == set(KINDS) == {shape.operation for shape in samples()}


def test_importing_jitkern_leaves_out_what_only_the_commands_need():
    script = "import sys, torch; before = {*sys.modules}; import jitkern; print(*{*sys.modules} - before)"
    modules = start("-c", script).communicate()[0].split()
    assert "jitkern" in modules and not {"typer", "rich", "transformers", "jitkern.warmup"} & set(modules)


def test_ctrl_c_leaves_a_valid_cache_and_the_next_run_goes_on(folder, cli, quick_compiler):
    process = start("-m", "jitkern", "warmup", LINEAR, "--jobs", 1)
    while process.poll() is None and not list(folder.glob("*.cubin")):
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate()[1] and process.returncode == 130
    kept = cli("cache", "verify", "--json").json["kernels"]
    assert kept == len(list(folder.iterdir()))
    summary = cli("warmup", LINEAR, "--json").json
    assert summary["cached"] == kept and summary["compiled"] > 0


@pytest.mark.gpu
def test_a_cache_warmed_without_a_gpu_serves_when_moved_and_read_only(folder, tmp_path):
    sms = torch.cuda.get_device_properties().multi_processor_count
    shapes = "gemm n=384 k=256 dtype=fp8", "quantize", "attention heads=2 dim=128 causal=1"
    warming = start("-m", "jitkern", "warmup", *shapes, "--max-tokens", 600, "--sms", sms, CUDA_VISIBLE_DEVICES="")
    assert warming.wait() == 0, warming.stderr.read()
    moved = folder.rename(tmp_path / "moved")
    moved.chmod(0o555)
    script = """if True:
        import torch, jitkern
        w = jitkern.Fp8(torch.ones(384, 256).cuda().to(torch.float8_e4m3fn), torch.ones(3, 2).cuda(), (128, 128))
        for tokens in range(1, 601):
            q = torch.ones(1, tokens, 2, 128, dtype=torch.bfloat16, device="cuda")
            out = jitkern.gemm(jitkern.attention(q, q, q, causal=True).flatten(2), w.mT)
            assert ((out - 256).abs() <= 2).all()
    """
    serving = start("-c", script, JITKERN_CACHE_DIR=str(moved), JITKERN_ON_MISS="error")
    assert serving.wait() == 0, serving.stderr.read()


def test_shapes_may_be_quoted_or_not_and_records_may_be_untidy(cli, tmp_path):
    record = tmp_path / "typed"
    record.write_text("\n GEMM\tN = 1024  k=512 dtype=bfloat16 # up\r\n\r\nversion 1\rquantize transposed", "utf-8-sig")
    for sources in [record], [LINEAR, "quantize transposed=1"], [*LINEAR.split(), "quantize", "transposed"]:
        rows = cli("warmup", *sources, "--dry-run", "--max-tokens", 8, "--json").json
        assert [row["shape"] for row in rows] == [LINEAR, "quantize transposed=1"]
        assert all(row["kernels"] == row["missing"] > 0 for row in rows)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no shapes"),
        (b"version 2\ngemm n=8 k=8", ":1: this jitkern reads version 1, got 'version 2'"),
        (b"\n\nmatmul n=8", ":3: a shape must start with one of"),
        (b"gemm k=8", "gemm needs n="),
        (b"gemm n=8", "gemm needs k="),
        (b"gemm n=8 k=8 layout=tn", "needs m="),
        (b"gemm n=8 n=16 k=8", "n is given twice"),
        (b"gemm n=4,096 k=8", "n must be a whole number, got '4,096'"),
        (b"gemm n=0 k=8", "n must be from 1"),
        (b"gemm n=" + b"9" * 5000 + b" k=8", "n must be a whole number"),
        (b"gemm m=99999999 n=8 k=8", "warm-up covers up to"),
        (b"gemm n=8 k=8 dtype=[/red]\x1b", r"dtype must be one of bf16, fp16, fp8, e5m2, got '[/red]\x1b'"),
        (b"gemm n=8 k=8 width=8", "gemm takes NAME=VALUE for"),
        (b"grouped_gemm n=8 k=8 groups=999999999", "groups must be from 1 to 65536"),
        (b"quantize groups=999999999", "groups must be from 1 to 65536"),
        (b"merge_attention dim=8 parts=999999999", "parts must be from 1 to 65536"),
        (b"attention heads=7 kv_heads=2 dim=64", "q's heads must be a multiple of k's"),
        (b"attention heads=8 dim=64 softcap=nan", "softcap must be a number"),
        ("gemm n=8 k=8".encode("utf-16"), "is not UTF-8 text"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_record_gets_one_line(content, message, cli, tmp_path, folder):
    (tmp_path / "record").write_bytes(content)
    printed = cli("warmup", tmp_path / "record", status=1)
    assert message in printed.err and printed.err.count("\n") == 1 and not printed.out and not folder.exists()


def test_a_missing_or_malformed_source_gets_one_line(cli, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "cut.json").write_text('{"model_type": ')
    (tmp_path / "list.json").write_text("[]")
    messages = {"absent": "no file or folder", "": "has no config.json", "cut.json": "not valid JSON"}
    for name, message in (messages | {"list.json": "must be a JSON object"}).items():
        printed = cli("warmup", tmp_path / name, status=1).err
        assert message in printed and printed.count("\n") == 1


def test_a_warm_up_that_cannot_be_stored_fails(folder, cli, quick_compiler):
    folder.touch()
    assert "cannot write to the kernel cache" in cli("warmup", "quantize", status=1).err
    assert any("cannot be written" in problem for problem in cli("info", "--json").json["problems"])


def test_without_a_home_nothing_is_written(tmp_path, monkeypatch, cli, quick_compiler, caplog):
    for name in "JITKERN_CACHE_DIR", "XDG_CACHE_HOME", "HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.setattr(cache, "_unsaved", {})
    monkeypatch.chdir(tmp_path)
    assert "set JITKERN_CACHE_DIR" in cli("warmup", "quantize", status=1).err
    assert [jitkern.plan(jitkern.quantize, meta(8, 128)).compile() for _ in range(2)] == [1, 0]
    assert "no home directory" in caplog.text and not os.listdir()


def test_sms_names_the_target(cli, quick_compiler, monkeypatch):
    assert "for 20 SMs" in cli("warmup", LINEAR, "--sms", 20, "--max-tokens", 1000).out
    monkeypatch.setenv("JITKERN_SMS", "20")
    assert not any(missing(partial(jitkern.gemm, meta(m, 512), meta(1024, 512).T)) for m in range(1, 1001, 7))


def test_deep_gemms_own_kernels_are_warmed(cli, quick_compiler):
    cli("warmup", "grouped_gemm n=256 k=256 groups=4 form=spans", "--max-tokens", 1)
    assert quick_compiler.count("deep_gemm_spans") == 2


def test_info_says_what_is_wrong(cli, folder, monkeypatch):
    assert cli("info", "--json").json["folders"][0] == {
        "folder": str(folder),
        "kernels": 0,
        "tuned_choices": 0,
        "writable": True,
    }
    monkeypatch.setenv("JITKERN_CACHEDIR", "[red]x")
    monkeypatch.setenv("JITKERN_SMS", "many")
    printed = cli("info").out
    assert all(part in printed for part in ("[red]x", "JITKERN_CACHEDIR is not one of", "JITKERN_SMS must be", "nvrtc"))


@pytest.mark.parametrize("shape", ["gemm m=16 n=1024 k=512", "attention heads=8 kv_heads=2 dim=64 length=100"])
def test_each_choice_that_kernels_lists_can_be_selected(shape, cli, monkeypatch):
    monkeypatch.setenv("JITKERN_KERNEL", "a mistake")
    for row in cli("kernels", shape, "--json").json:
        for value in set(row["values"]) - {"reference"}:
            monkeypatch.setenv("JITKERN_KERNEL", f"{row['name']}={value}")
            facts = cli("explain", shape, "--json").json
            assert spell(facts["config"][row["name"].partition(".")[2] or "family"]) == value
            assert "JITKERN_KERNEL" in facts["why"]
    assert re.search(r"^gemm +reference, wide, skinny$", cli("kernels").out, re.MULTILINE)


def test_explain_shows_the_plan_the_cache_and_the_code(cli):
    shape, plan = "gemm m=16 n=64 k=64", jitkern.plan(jitkern.gemm, meta(16, 64), meta(64, 64).T)
    (kernel,), facts = plan.kernels, cli("explain", *shape.split(), "--json").json
    assert type(plan.config)(**facts["config"]) == plan.config and not facts["launches"][0]["cached"]
    assert sum(row["chosen"] for row in facts["ranking"]) == 1
    source = cli("explain", shape, "--show", "source").out
    assert kernel.prelude in source and "wgmma.mma_async" in source and '#include "' not in source
    assert f".entry {kernel.name}" in cli("explain", shape, "--show", "ptx").out
    assert cli("explain", shape, "--show", "cubin").raw == cache.lookup(kernel)
    assert cli("explain", shape, "--json").json["launches"][0]["cached"]
    assert "gemm m=128 n=1024 k=512" in cli("explain", LINEAR, status=1).err
    for sample in samples():
        assert cli("explain", sample).out.split("\n")[0].endswith(str(sample))


@pytest.mark.parametrize("flaw", [0, 5, torch.nan])
def test_check_notices_one_wrong_element(flaw, gpu, cli, monkeypatch):
    flaws, tensors = iter([flaw, 0]), verify.matrices_in

    def spoiled(result):
        result[0, 0, 0] += next(flaws)
        return tensors(result)

    monkeypatch.setattr(verify, "matrices_in", spoiled)
    (row,) = cli("check", "grouped_gemm m=10 n=64 k=64 groups=3 form=counts", "--json", status=int(flaw != 0)).json
    assert row["ok"] == (flaw == 0) and row["kernels"]


@pytest.mark.gpu
def test_check_passes_on_the_gpu(cli):
    assert [row["ok"] for row in cli("check", "--json").json] == [True] * len(samples())


def test_check_refuses_to_compare_the_reference_with_itself(gpu, cli, monkeypatch):
    monkeypatch.setenv("JITKERN_KERNEL", "reference")
    assert "nothing to check" in cli("check", status=1).err


@pytest.mark.parametrize("command", [["check"], ["tune", LINEAR]])
def test_commands_that_need_a_gpu_say_so(command, cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "needs a Hopper GPU" in cli(*command, status=1).err


def test_the_cache_commands_remove_only_what_jitkern_wrote(folder, tmp_path, cli, quick_compiler, monkeypatch):
    def names(*sources):
        before = set(folder.glob("*"))
        cli("warmup", *sources)
        return sorted(set(folder.glob("*")) - before)

    (wanted,), (old,), (other,), (damaged,) = (
        names(f"quantize {fields}") for fields in ("", "dtype=fp16", "dtype=fp32", "to=e5m2")
    )
    damaged.write_bytes(damaged.read_bytes()[:-1])
    abandoned, in_progress = (folder / f"{wanted.name}.{digit * 32}.partial" for digit in "ab")
    foreign = [folder / name for name in ("notes.txt", "gemm.cubin", f"theirs-{'0' * 32}.cubin")]
    for path in abandoned, in_progress, *foreign:
        path.write_text("x")
    for path in abandoned, old, *foreign:
        os.utime(path, (0, 0))
    choices = folder / "tuned.txt"
    choices.write_text("gemm m=16 n=8 k=8 sms=1 -> split=1")

    def removed(*arguments):
        before = set(folder.iterdir())
        count = cli("cache", *arguments, "--json").json["removed"]
        gone = before - set(folder.iterdir())
        assert count == len(gone)
        return gone

    assert {row["file"] for row in cli("cache", "list", "--json").json} == set(map(str, (wanted, old, other, damaged)))
    assert cli("cache", "verify", "--json", status=1).json == {"kernels": 4, "damaged": [str(damaged)]}
    with monkeypatch.context() as patch:
        patch.setenv("JITKERN_CACHE_DIR", f"{tmp_path / 'first'}:{folder}")
        assert removed("clear", "--tuned") == set()
    assert removed("prune") == {damaged, abandoned}
    assert removed("prune", "--older-than", 30) == {old}
    assert removed("prune", "quantize") == {other}
    assert removed("clear") == {wanted, in_progress}
    assert removed("clear", "--tuned") == {choices}


@pytest.mark.parametrize("fields", ["m=3", "m=700 weights=fp8", "m=90 layout=nn gate=interleaved down_bias=fp32"])
def test_explain_names_the_products_of_moe(fields, cli):
    facts = cli("explain", f"moe hidden=512 width=384 experts=48 top=4 {fields}", "--json").json
    products = facts["why"].split("`")[1::2]
    files = [cli("explain", product, "--json").json["launches"][0]["file"] for product in products]
    assert len(files) == 2 and files == [each["file"] for each in facts["launches"] if "gemm" in each["kernel"]]
