"""Feedline briefly changes settings of the whole process. The user's must outlast that."""

import gc
import os
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from support.helpers import chain, json_lines
from support.transforming import batch

import feedline


def settings():
    return gc.isenabled(), gc.get_threshold()


@pytest.fixture
def usual():
    before = settings()
    assert before[0]
    yield before
    gc.enable()
    gc.set_threshold(*before[1])


@contextmanager
def restless_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)


@contextmanager
def listing_on_a_thread(web):
    """Hold a loader in the middle of listing its files, where the collector is paused."""
    (web.folder / "a.jsonl").write_text(json_lines([{"n": 1}]))
    asked, go_on, before = threading.Event(), threading.Event(), settings()

    def hold(request):
        asked.set()
        go_on.wait(30)

    web.fault = hold
    with ThreadPoolExecutor(1) as pool:
        spec = chain({"type": "jsonl", "path": f"{web.url}/*.jsonl"}, batch(1))
        loading = pool.submit(feedline.load, spec)
        try:
            assert asked.wait(30)
            assert settings() != before
            yield
        finally:
            go_on.set()
        loading.result().close()


def test_a_pause_ends(web, usual):
    with listing_on_a_thread(web):
        pass
    assert settings() == usual


def test_a_collector_that_the_user_turns_off_meanwhile_stays_off(web, usual):
    with listing_on_a_thread(web):
        gc.disable()
    assert settings() == (False, usual[1])


def test_a_threshold_that_the_user_sets_meanwhile_stays(web, usual):
    with listing_on_a_thread(web):
        gc.set_threshold(50_000, 20, 30)
    assert settings() == (True, (50_000, 20, 30))


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_process_that_is_forked_meanwhile_collects(web, usual):
    with listing_on_a_thread(web):
        if not (child := os.fork()):
            os._exit(settings() != usual)
        assert os.waitpid(child, 0)[1] == 0


def test_a_stream_that_reads_on_many_threads_leaves_it_alone(tmp_path, usual):
    for file in range(16):
        (tmp_path / f"{file}.jsonl").write_text(json_lines({"n": n} for n in range(100)))
    source = {"type": "jsonl", "path": str(tmp_path), "stream": True, "block_bytes": 64}
    with feedline.load(chain({**source, "shuffle": {"blocks": 16}}, batch(4))) as loader:
        list(loader)  # This compiles, with a pause.
        with restless_threads():
            assert {settings() for _ in loader} == {usual}


@pytest.mark.filterwarnings("error")
def test_loaders_that_parse_expressions_at_once_silence_no_warning(tmp_path):
    (tmp_path / "a.jsonl").write_text(json_lines([{"text": "a1"}]))

    def load(number):
        long = " + ".join([str(number)] * 30)
        fields = {f"x{n}": rf"matches(text, 'a\d') or {long} > {n}" for n in range(30)}
        source = {"type": "jsonl", "path": str(tmp_path)}
        feedline.load(chain(source, {"type": "derive", "fields": fields}, batch(1))).close()

    load(0)
    before = list(warnings.filters)
    with restless_threads(), ThreadPoolExecutor(4) as pool:
        list(pool.map(load, range(16)))
    assert warnings.filters == before
