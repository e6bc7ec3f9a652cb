"""jitkern as a user meets it: the wheel, the import and the quickstart, each in a new process."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import jitkern

ROOT = Path(__file__).parents[1]


def python(*arguments, cwd, path=ROOT, **variables):
    env = {**os.environ, "PYTHONPATH": str(path), **{name: str(value) for name, value in variables.items()}}
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_wheel_works_outside_the_checkout_and_ships_a_warmed_cache(tmp_path, monkeypatch):
    pytest.importorskip("hatchling")
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT, project, ignore=shutil.ignore_patterns(".?*", "__pycache__", "*.cubin"))
    shutil.copy(ROOT / ".gitignore", project)
    monkeypatch.setenv("JITKERN_CACHE_DIR", str(project / "cache"))
    x = torch.empty(16, 64, dtype=torch.bfloat16, device="meta")
    assert jitkern.plan(jitkern.gemm, x, x.T).compile() == 1

    python("-m", "build", "--no-isolation", cwd=project)  # an sdist, and the wheel from that
    with zipfile.ZipFile(*project.glob("dist/*.whl")) as wheel:
        wheel.extractall(site)
        names = set(wheel.namelist())
    shutil.rmtree(project)
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"jitkern"}
    assert names >= {f"jitkern/{path.relative_to(ROOT)}" for path in ROOT.glob("templates/**/*.cu*")}
    assert "jitkern/py.typed" in names

    script = """if True:
        import torch, jitkern
        x = torch.empty(16, 64, dtype=torch.bfloat16, device="meta")
        print(jitkern.__path__[0], *(jitkern.plan(jitkern.gemm, x, w.T).compile() for w in (x, x[:8])))
    """
    printed = python("-c", script, cwd=tmp_path, path=site, JITKERN_CACHE_DIR=tmp_path / "kernels")
    assert printed.split() == [str(site / "jitkern"), "0", "1"]


def test_importing_touches_neither_cuda_nor_the_disk_and_a_fork_can_then_work(tmp_path, device):
    script = """if True:
        import multiprocessing, os, re, sys, torch

        def libraries():
            with open("/proc/self/maps") as maps:
                return set(re.findall(r"lib(?:cuda|nvrtc)\\S*", maps.read()))

        before, touched = libraries(), []
        sys.addaudithook(lambda event, args: touched.append(str(args[0])) if event in ("open", "os.mkdir") else None)
        import jitkern
        ours = [path for path in touched if path.startswith((os.environ["PYTHONPATH"], os.getcwd()))]
        assert ours and all(path.endswith((".py", ".pyc")) for path in ours), ours
        assert libraries() == before and not torch.cuda.is_initialized() and not os.listdir()

        def work():
            x = torch.ones(16, 64, dtype=torch.bfloat16, device=sys.argv[1])
            print(jitkern.plan(jitkern.gemm, x, x.T).compile(), jitkern.gemm(x, x.T).unique().item())

        multiprocessing.get_context("fork").Process(target=work).start()
    """
    printed = python("-B", "-c", script, device.type, cwd=tmp_path, JITKERN_CACHE_DIR=tmp_path / "kernels")
    assert printed.split() == ["1", "64.0"]


def test_the_quickstart_compiles_runs_and_says_where(tmp_path):
    printed = python(ROOT / "examples/quickstart.py", cwd=tmp_path, JITKERN_CACHE_DIR=tmp_path)
    reports = re.findall(r"kernel +(.+)\n +compile +[\d.]+ s\n +ran on +(.+)\n +error +(\S+)", printed)
    assert len(reports) == printed.count("\n\n") >= 4
    for kernels, ran_on, error in reports:
        assert all(list(tmp_path.glob(f"{kernel}-*.cubin")) for kernel in kernels.split(", "))
        assert ran_on == ("the torch reference" if printed.startswith("No Hopper GPU") else "the GPU")
        assert 0 < float(error) < 0.01
