"""`jitkern tune`, and how the planner and the warm-up read what it stores."""

import logging
from functools import partial

import pytest

import jitkern
from jitkern.runtime import tuned
from jitkern.runtime.lines import read_lines
from jitkern.runtime.settings import overridden, shipped_folder
from jitkern.shapes.shape import parse
from jitkern.warmup import tuning
from tests.warmup.support import meta, missing

SHAPE = parse("gemm m=16 n=64 k=128")


def chosen(m=16):
    return jitkern.plan(jitkern.gemm, meta(m, 128), meta(64, 128).T).config


def write(folder, *lines):
    folder.mkdir(exist_ok=True)
    (folder / "tuned.txt").write_text("\r\n".join(lines), encoding="utf-8-sig")
    tuned.choices_in.cache_clear()


@pytest.fixture
def rigged(gpu, monkeypatch, request):
    """Makes the last config of each trial faster than the rest by a factor."""
    if gpu.type != "cuda":
        request.getfixturevalue("quick_compiler")

    def rig(factor):
        def measure(operation, calls, configs, *_):
            fastest.append(fastest[0] if fastest else configs[-1])
            return {config: 10 / factor if config == fastest[0] else 10 for config in configs}

        fastest = []
        monkeypatch.setattr(tuning, "measure", measure)
        return fastest

    return rig


def test_a_clear_winner_is_stored_chosen_explained_and_warmed(rigged, cli, folder):
    before, fastest = chosen(), rigged(1.5)
    (row,) = cli("tune", SHAPE, "--configs", 3, "--json").json
    assert row["result"] == "stored" and chosen() == chosen(9) == fastest[0] != before
    assert cli("explain", SHAPE, "--json").json["why"] == f"measured, and stored at {folder}/tuned.txt:2"
    assert cli("tune", SHAPE, "--configs", 3, "--json").json[0]["result"] == "kept"
    cli("cache", "clear")
    cli("warmup", SHAPE, "--max-tokens", 16)
    assert not missing(partial(jitkern.gemm, meta(16, 128), meta(64, 128).T))


def test_a_gain_within_the_noise_is_not_stored(rigged, cli, folder):
    rigged(1.01)
    rows = cli("tune", SHAPE.with_tokens(None), "--configs", 2, "--max-tokens", 40, "--json").json
    assert [(parse(row["shape"]).m, row["result"]) for row in rows] == [(16, "kept"), (32, "kept"), (40, "kept")]
    assert not (folder / "tuned.txt").exists()


def test_a_wrong_winner_is_not_stored(rigged, cli, folder, monkeypatch):
    rigged(1.5)
    monkeypatch.setattr(tuning, "error_of", lambda *_: float("nan"))
    assert "1 winner differed from the reference" in cli("tune", SHAPE, "--configs", 2, status=1).err
    assert not (folder / "tuned.txt").exists()


@pytest.mark.gpu
def test_a_slow_choice_is_replaced_by_timing(cli, folder):
    shape = "gemm m=2048 n=2048 k=2048"
    sms = cli("explain", shape, "--json").json["sms"]
    write(folder, f"{shape} sms={sms} -> family=skinny block_m=64 block_n=32")
    (row,) = cli("tune", shape, "--configs", 2, "--json").json
    assert row["result"] == "stored" and row["after_us"] < row["before_us"]


def test_which_choice_applies(folder, tmp_path, monkeypatch):
    default, subject = chosen(), f"{SHAPE} sms=132"
    write(tmp_path / "second", f"{subject} -> block_n=64", f"{SHAPE.with_tokens(32)} sms=132 -> block_n=96")
    write(folder, f"{subject} -> block_n=96", "", f"{subject}  ->  block_n=128 # typed")
    monkeypatch.setenv("JITKERN_CACHE_DIR", f"{folder}:{tmp_path / 'second'}")
    assert (chosen().block_n, chosen(32).block_n) == (128, 96)
    with overridden(JITKERN_KERNEL=f"gemm={default.family}"):
        assert chosen() == default
    with overridden(JITKERN_SMS=131):
        assert chosen().block_n == default.block_n != 128


@pytest.mark.parametrize(
    "line", [f"{SHAPE} sms=132 -> block_n=17", f"{SHAPE} sms=132 -> retired=1", "nonsense", "version 2"]
)
def test_a_choice_that_cannot_apply_is_ignored_with_a_log_line(line, folder, caplog):
    default = chosen()
    write(folder, line)
    with caplog.at_level(logging.INFO, "jitkern"):
        assert chosen() == default
    assert any("ignored" in message and "tuned.txt:1" in message for message in caplog.messages)


def test_every_shipped_choice_is_taken():
    for path in shipped_folder("cache").glob(tuned.FILE_NAME):
        for _, line in read_lines(path):
            subject, _, config = line.partition(" -> ")
            assert tuned.as_text(parse(subject).plan().config) == config, subject
