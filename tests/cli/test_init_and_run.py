import io
import json
import os
import pty
import signal
import subprocess
import sys
import sysconfig
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from support.commands import as_json, invoke, saved
from support.helpers import chain, corpus, numbered, run, write_megatron
from support.shards import tar_bytes

import feedline
from feedline.cli import main
from feedline.formats.tokens.megatron import PairWriter


def test_init_writes_real_text_and_a_spec_that_ends_by_itself(tmp_path):
    folder = tmp_path / "new folder"
    assert invoke("init", folder).returncode == 0
    figures = as_json("run", folder / "pipeline.yaml")
    assert (figures["steps"], figures["tokens"]) == (100, 100 * 32 * 2048)
    assert figures["sources"]["code"]["share"] == pytest.approx(0.7, abs=0.01)

    library = b"".join(p.read_bytes() for p in Path(sysconfig.get_path("stdlib")).glob("*.py"))
    with feedline.load(chain({"type": "megatron", "path": str(folder / "data/code")})) as loader:
        first = bytes(next(iter(loader))["input_ids"].tolist())
    assert len(first) > 20 and first in library

    # The bounds that the spec offers in a comment hold too.
    head, tail = (folder / "pipeline.yaml").read_text().split("# expect:")
    (folder / "pipeline.yaml").write_text(head + "expect:" + tail.replace("\n# ", "\n"))
    assert as_json("plan", folder / "pipeline.yaml")["expect"] == {"steps": 100, "broken": []}


@pytest.mark.parametrize("name", ["pipeline.yaml", "data/prose.idx", "data"])
def test_init_leaves_a_folder_alone_if_a_file_is_in_its_way(tmp_path, name):
    own = tmp_path / name
    own.parent.mkdir(exist_ok=True)
    own.write_text("mine")
    done = invoke("init", tmp_path)
    assert done.returncode == 1 and str(own) in done.stderr
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [own]
    assert own.read_text() == "mine"


def test_a_pair_written_in_parts_is_the_pair_written_at_once(tmp_path):
    documents = numbered(1, [3, 0, 7, 1, 4])
    write_megatron(tmp_path / "a", documents, "int32")
    data, index = io.BytesIO(), io.BytesIO()
    writer = PairWriter(data, index, "int32")
    for part in documents[:2], [], documents[2:]:
        flat = np.array([token for each in part for token in each], np.int64)
        writer.add(flat, np.array([len(each) for each in part], np.int64))
    writer.finish()
    assert data.getvalue() == (tmp_path / "a.bin").read_bytes()
    assert index.getvalue() == (tmp_path / "a.idx").read_bytes()


@pytest.mark.parametrize("token", [-1, 65536, 0.5])
def test_a_token_that_does_not_fit_is_never_wrapped(token):
    with pytest.raises(feedline.DataError, match="token id"):
        PairWriter(io.BytesIO(), io.BytesIO(), "uint16").add(np.array([token]), np.array([1]))


def test_run_reports_on_stdout_and_shows_progress_on_stderr(tmp_path):
    spec = chain(corpus(tmp_path, 1, [2, 4] * 5), {"type": "batch", "size": 2})
    done = invoke("run", saved(tmp_path, spec), "--world-size", 2)
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert lines[0] == "s1: 2 steps on 2 ranks, in epoch 0, to its end"
    assert {"padding 25.00%", "dropped 2 samples, 6 tokens", "tokens 24"} <= set(lines)
    assert "s0 8 24 100.00% 0.80 step 1" in lines
    assert "tokens/s" in done.stdout and done.stderr.startswith("step ")


def test_on_a_terminal_run_draws_a_bar_and_clears_it(tmp_path, monkeypatch):
    spec = saved(tmp_path, chain(corpus(tmp_path, 1, [2, 4] * 4), {"type": "batch", "size": 2}))
    (screen, terminal), drawn = pty.openpty(), bytearray()

    def watch():
        with os.fdopen(screen, "rb", 0) as shown, suppress(OSError):
            while more := shown.read(4096):
                drawn.extend(more)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    with os.fdopen(terminal, "w") as stream, monkeypatch.context() as patch:
        patch.setenv("TERM", "xterm"), patch.setenv("COLUMNS", "100")
        patch.setattr(sys, "stderr", stream)
        patch.setattr(sys, "stdout", out := io.StringIO())
        patch.setattr(sys, "argv", ["feedline", "run", str(spec), "--format", "json"])
        with pytest.raises(SystemExit, match="0"):
            main()
    watcher.join(60)
    assert b"step 4 of 4, 8 samples, 24 tokens" in drawn and drawn.endswith(b"\x1b[2K")
    assert json.loads(out.getvalue())["steps"] == 4


def test_an_endless_run_says_so_and_prints_its_summary_on_ctrl_c(tmp_path):
    mix = {"type": "blend", "weights": {"a": 1}, "on_exhausted": "repeat"}
    path = saved(tmp_path, {"stages": {"a": corpus(tmp_path, 1, [3] * 50), "mix": mix}})
    with subprocess.Popen(
        [sys.executable, "-m", "feedline", "run", path, "--format", "json"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            notice, progress = process.stderr.readline(), process.stderr.readline()
            process.send_signal(signal.SIGINT)
            out, err = process.communicate(timeout=60)
        finally:
            process.kill()
    assert "endless" in notice and "--steps" in notice and progress.startswith("step ")
    assert process.returncode == 130 and "Traceback" not in err
    figures = json.loads(out)
    assert figures.pop("run")["interrupted"]
    assert {**figures, "expect": None} == as_json("plan", path, "--steps", figures["steps"])


def test_run_allows_each_rank_its_bad_samples_and_no_more(tmp_path):
    source = write_megatron(tmp_path / "a", [[1], [99], [99], [1], [1], [1]])
    stages = source, {"type": "collate", "vocab_size": 10}, {"type": "batch", "size": 1}
    spec = chain(*stages, runner={"on_error": "skip", "max_errors": 1})
    path = saved(tmp_path, spec)
    assert all(len(run(spec, rank=rank, world_size=2)) == 3 for rank in range(2))
    assert as_json("run", path, "--world-size", 2)["run"]["skipped"] == 2
    done = invoke("run", path)
    assert done.returncode == 1 and "max_errors" in done.stderr and "row 2 of" in done.stderr


@pytest.mark.parametrize("name", ["run", "plan"])
def test_an_epoch_with_no_step_is_an_error_as_it_is_in_training(tmp_path, name):
    path = saved(tmp_path, chain(corpus(tmp_path, 1, [3] * 4), {"type": "batch", "size": 2}))
    done = invoke(name, path, "--world-size", 3)
    assert done.returncode == 1 and "has no steps" in done.stderr and not done.stdout


def test_a_name_in_the_data_cannot_steer_the_terminal(tmp_path, caplog):
    (tmp_path / "a.tar").write_bytes(tar_bytes([("\x1b[2Ja.txt", b"")] * 2))
    done = invoke("run", saved(tmp_path, {"stages": {"a": {"type": "webdataset", "path": "."}}}))
    assert done.returncode == 1
    assert "\\x1b[2Ja.txt" in done.stderr and "\x1b" not in done.stderr
    invoke("run", tmp_path / "spec.yaml", "runner.on_error=skip")
    assert "\\x1b[2Ja.txt" in caplog.messages[0] and "\x1b" not in caplog.messages[0]
