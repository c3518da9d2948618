"""With no process group, a loader takes its share from the launcher's variables."""

import warnings

import pytest
from support.helpers import chain, corpus, plain, run

import feedline

JOB = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
STEP = {**JOB, "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3"}


@pytest.mark.parametrize(
    ("variables", "share", "told"),
    [
        pytest.param(JOB, (0, 1), False, id="sbatch"),
        pytest.param(STEP, (3, 4), True, id="srun"),
        pytest.param({**JOB, "SLURM_STEP_NUM_TASKS": "1"}, (0, 1), False, id="srun -n 1"),
        pytest.param({**STEP, "SLURM_PTY_PORT": "4000"}, (0, 1), False, id="srun --pty"),
        pytest.param({**STEP, "RANK": "1", "WORLD_SIZE": "2"}, (1, 2), False, id="srun torchrun"),
        pytest.param({"PMI_RANK": "1", "PMI_SIZE": "3"}, (1, 3), True, id="MPICH"),
        pytest.param(
            {**STEP, "OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "6"},
            (5, 6),
            True,
            id="Open MPI in a Slurm job",
        ),
    ],
)
def test_each_launcher_gives_its_share(tmp_path, monkeypatch, variables, share, told):
    spec = chain(corpus(tmp_path, 1, [2] * 24), {"type": "batch", "size": 2})
    everything = run(spec)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with warnings.catch_warnings(record=True) as caught, feedline.load(spec) as loader:
        warnings.simplefilter("always")
        assert [plain(list(loader)) for _ in range(2)] == [everything[share[0] :: share[1]]] * 2
        assert run(spec, rank=0, world_size=1) == everything
    assert ["launcher-ranks" in str(each.message) for each in caught] == [True] * told
