"""A state or a cache from before a correction never repeats or loses data in silence."""

import json
from decimal import Decimal
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support.chatting import SIMPLE, assistant, chat_spec, told, user
from support.helpers import chain, plain, table
from support.media import decode, tar, wav, written
from support.transforming import functions, mapping

import feedline
from feedline.stages.transforms import cache as stage
from feedline.util.keys import digest

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*(forced-transform|stale-cache)")

CACHE, PACK = {"type": "cache"}, {"type": "pack", "length": 8}
PARTS = [user(), assistant([{"type": "text", "text": "a"}])]
WEIGHTED = [user(), assistant(weight=0), user(), assistant()]


def spec_with(folder, messages, *later):
    rows = [{"messages": [user(str(n)), assistant()]} for n in range(40)]
    return chat_spec(folder, [*rows, {"messages": messages}], SIMPLE, *later)


def stopped(spec, before_the_end=2):
    """Return a state, the same as the first release wrote it, and the batches that follow."""
    with feedline.load(spec) as loader:
        steps = [(plain(batch), loader.state_dict()) for batch in loader]
    state = steps[-before_the_end - 1][1]
    body = {key: each for key, each in json.loads(state["stages"]).items() if key != "corrected"}
    old = {key: each for key, each in state.items() if key != "checksum"}
    old["stages"] = json.dumps(body)
    return state, {**old, "checksum": digest(old)}, [batch for batch, _ in steps[-before_the_end:]]


def resumed(spec, state, **options):
    with feedline.load(spec) as loader:
        loader.load_state_dict(state, **options)
        return plain(list(islice(loader, 9)))


@pytest.mark.parametrize("later", [[PACK], [CACHE, PACK]], ids=["computed", "cached anew"])
def test_an_old_state_is_refused_if_its_lengths_were_corrected(tmp_path, monkeypatch, later):
    new, old, rest = stopped(spec := spec_with(tmp_path, PARTS, *later))
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "another machine"))
    with pytest.raises(feedline.StateError, match=r"row 40 of .*corrected: it misread parts"):
        resumed(spec, old)
    with pytest.warns(feedline.FeedlineWarning, match="replay-differs"):
        assert resumed(spec, old, allow_changes=True) == rest
    assert resumed(spec, new) == rest


@pytest.mark.parametrize(
    ("messages", "later"),
    [(WEIGHTED, [PACK]), (WEIGHTED, [CACHE, PACK]), (PARTS, [{"type": "shuffle", "window": 9}])],
)
def test_an_old_state_goes_on_if_its_order_is_untouched(tmp_path, messages, later):
    _, old, rest = stopped(spec := spec_with(tmp_path, messages, *later))
    assert resumed(spec, old) == rest


def test_an_old_state_is_refused_if_a_filter_read_corrected_labels(tmp_path):
    module = functions(tmp_path, "def keep(sample): return max(sample['labels']) > 0")
    later = {"type": "filter", "fn": f"{module.__name__}:keep"}, {"type": "shuffle", "window": 9}
    _, old, _ = stopped(spec := spec_with(tmp_path, WEIGHTED, CACHE, *later))
    with pytest.raises(feedline.StateError, match="row 40 of"):
        resumed(spec, old)


def old_fill(out, real=stage.fill, **options):
    real(out, **options)
    del out.meta["revision"]


def test_an_old_cache_is_doubted_and_serves_an_old_state(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(stage, "fill", old_fill)
        _, old, rest = stopped(spec := spec_with(tmp_path, PARTS, CACHE, PACK))
    (message,) = told(spec)[1]
    assert "stale-cache" in message and "misread parts" in message
    assert resumed(spec, old) == rest


@pytest.mark.parametrize("fault", ["none", "cut wav", "no size", "cut ogg"])
def test_an_old_state_is_refused_if_the_length_of_a_recording_was_corrected(tmp_path, fault):
    whole = wav(np.ones((50, 1)))
    last = {"none": whole, "cut wav": whole[:-9], "no size": whole[:40] + bytes(4) + whole[44:]}
    last["cut ogg"] = written(np.zeros(99), 8000, "OGG")[:-3]
    source = tar(tmp_path, "wav", *[whole] * 6, last[fault], *[whole] * 3)
    bucket = {"type": "bucketize", "length_field": "wav", "budget": 100, "window": 20}
    new, old, rest = stopped(
        spec := chain(source, decode("wav"), bucket, runner={"on_error": "skip"})
    )
    assert resumed(spec, new) == rest
    if fault in ("none", "cut wav"):
        assert resumed(spec, old) == rest
    else:
        with pytest.raises(feedline.StateError, match=r"row 6 of .*part of some recordings"):
            resumed(spec, old)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_old_state_is_refused_only_if_a_filter_compared_bfloat16(tmp_path, dtype):
    torch.save({"score": torch.arange(-4, 8).to(dtype)}, path := tmp_path / "a.pt")
    spec = chain(
        {"type": "arrays", "path": str(path)}, {"type": "filter", "field": "score", "min": 3}
    )
    new, old, rest = stopped(spec)
    assert resumed(spec, new) == rest == [{"score": 6}, {"score": 7}]
    if dtype == torch.float16:
        assert resumed(spec, old) == rest
    else:
        with pytest.raises(feedline.StateError, match="compared the bits of bfloat16"):
            resumed(spec, old)


@pytest.mark.parametrize("price", ["0.10", "0.50"])
def test_an_old_state_is_refused_only_if_a_filter_missed_decimals(tmp_path, price):
    pq.write_table(pa.table({"price": [Decimal(price)] * 5}), path := tmp_path / "a.parquet")
    keeps = {"type": "filter", "field": "price", "values": [float(price)]}
    new, old, rest = stopped(spec := chain({"type": "parquet", "path": str(path)}, keeps))
    assert resumed(spec, new) == rest == [{"price": Decimal(price)}] * 2
    if price == "0.50":
        assert resumed(spec, old) == rest
    else:
        with pytest.raises(feedline.StateError, match="did not find decimals"):
            resumed(spec, old)


LOOK = """
from decimal import Decimal

def look(sample, values):
    value = values[sample["id"] % len(values)]
    return {"v": Decimal(value) if isinstance(value, str) else value}
"""
WINDOW, IDS = {"type": "shuffle", "window": 30}, {"type": "collate", "keep": ["id"]}


def keyed(folder, origin, values):
    """Return stages that give 30 rows with these keys, in turn, as "v"."""
    if origin == "uint64":
        keys = pa.array([values[at % len(values)] for at in range(30)], pa.uint64())
        pq.write_table(pa.table({"id": range(30), "v": keys}), folder / "a.parquet")
        return [{"type": "parquet", "path": str(folder / "a.parquet")}]
    looks = mapping(functions(folder, LOOK), "look", writes=["v"], args={"values": values})
    return [table(folder, "rows", n=range(30)), looks] + [CACHE] * (origin == "cache")


# Each answer is what the first release's own code did with these keys.
@pytest.mark.parametrize("by", ["filter", "stratify", "group_batch"])
@pytest.mark.parametrize(
    ("origin", "values", "rounded"),
    [
        ("map", [2**63 + 1, 2**63 + 2, 5], True),
        ("map", [2**60 + 1, 2**60 + 2, 0.5], True),
        ("map", [2**60 + 1, 2**60 + 2, 5], False),
        ("map", [2**63 + 1, 2**64 - 9999, 5], False),
        ("cache", [2**63 + 1, 2**63 + 2, 5], False),
    ],
)
def test_an_old_state_is_refused_only_if_its_keys_were_rounded(
    tmp_path, by, origin, values, rounded
):
    later = {
        "filter": [{"type": by, "field": "v", "values": values[1:]}, WINDOW],
        "stratify": [{"type": by, "key": "v"}],
        "group_batch": [{"type": by, "key": "v", "size": 4}],
    }[by]
    new, old, rest = stopped(spec := chain(*keyed(tmp_path, origin, values), *later, IDS))
    assert resumed(spec, new) == rest
    if rounded:
        with pytest.raises(feedline.StateError, match=r'"v".*large whole numbers'):
            resumed(spec, old)
    else:
        assert resumed(spec, old) == rest


@pytest.mark.parametrize(
    ("origin", "values", "kept", "fault"),
    [
        ("uint64", [2**63 + 1, 2**63 + 2, 5], [2**63 + 2, 5], "large whole numbers"),
        ("uint64", [2**63 + 1, 2**64 - 9999, 5], [2**63 + 1, 5], None),
        ("map", ["0.10", "0.50"], [0.1, 0.5], "did not find decimals"),
        ("map", [0.1, 0.5], [0.1], None),
    ],
)
def test_an_old_state_is_refused_only_if_a_filter_keeps_others(
    tmp_path, origin, values, kept, fault
):
    keeps = {"type": "filter", "field": "v", "values": kept}
    _, old, rest = stopped(spec := chain(*keyed(tmp_path, origin, values), keeps, WINDOW, IDS))
    if fault:
        with pytest.raises(feedline.StateError, match=fault):
            resumed(spec, old)
    else:
        assert resumed(spec, old) == rest


def test_an_old_cache_is_not_doubted_for_a_stage_that_only_orders(tmp_path, monkeypatch):
    spec = chain(*keyed(tmp_path, "map", [1, 2]), {"type": "stratify", "key": "v"}, CACHE)
    with monkeypatch.context() as patch:
        patch.setattr(stage, "fill", old_fill)
        stopped(spec)
    assert not any("stale-cache" in each for each in told(spec)[1])
