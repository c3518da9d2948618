"""What `runner.workers` stands for when a spec leaves it out."""

import os

import pytest

from feedline.util import cpus


@pytest.mark.parametrize(
    ("mask", "quota", "ranks", "workers"),
    [
        (64, "max 100000", {}, 16),
        (64, "250000 100000", {}, 3),
        (64, "max 100000", {"LOCAL_WORLD_SIZE": "8"}, 8),
        (4, "max 100000", {"SLURM_NTASKS_PER_NODE": "8"}, 4),
        (64, "1600000 100000", {"LOCAL_WORLD_SIZE": "8"}, 2),
        (64, "200000 100000", {"LOCAL_WORLD_SIZE": "8"}, 1),
    ],
)
def test_ranks_share_a_machine_and_a_containers_quota(
    tmp_path, monkeypatch, mask, quota, ranks, workers
):
    (tmp_path / "cpu.max").write_text(f"{quota}\n")
    monkeypatch.setattr(cpus, "_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(mask), raising=False)
    monkeypatch.delenv("SLURM_NTASKS_PER_NODE", raising=False)
    for name, count in ranks.items():
        monkeypatch.setenv(name, count)
    assert cpus.workers_for(None) == workers
