"""`Shard.from_env` under each launcher, and the rank in a device mesh."""

import os

import pytest

from aiotfrec import Shard
from aiotfrec._spec.meshes import shard_in_meshes

SBATCH = "SLURM_JOB_ID=1 SLURM_NTASKS=8 SLURM_PROCID=0"
SRUN = f"{SBATCH} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=8"
MPI = ["OMPI_COMM_WORLD", "MV2_COMM_WORLD", "PMI"]


def shard_under(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
    return Shard.from_env()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SBATCH, Shard(0, 1)),
        ("SLURM_JOB_ID=1 SLURM_NTASKS=8", Shard(0, 1)),
        (f"{SBATCH} SLURM_STEP_ID=4294967290 PMIX_RANK=0", Shard(0, 1)),
        (SRUN, Shard(0, 8)),
        (f"{SRUN} SLURM_PROCID=5 PMIX_RANK=5", Shard(5, 8)),
        (f"{SRUN} SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", Shard(1, 2)),
        (f"{SBATCH} SLURM_STEP_ID=3", Shard(0, 8)),
        ("SLURM_PROCID=0 SLURM_NTASKS=2", Shard(0, 2)),
    ],
)
def test_only_a_task_of_srun_gets_a_share(monkeypatch, variables, expected):
    assert shard_under(monkeypatch, variables) == expected


@pytest.mark.parametrize("prefix", MPI)
@pytest.mark.parametrize("outer", ["", SBATCH, SRUN])
def test_mpirun_comes_before_slurm_and_after_torchrun(monkeypatch, outer, prefix):
    variables = f"{outer} {prefix}_RANK=2 {prefix}_SIZE=3"
    assert shard_under(monkeypatch, variables) == Shard(2, 3)
    assert shard_under(monkeypatch, f"{variables} RANK=9 WORLD_SIZE=12") == Shard(9, 12)


@pytest.mark.parametrize("prefix", [*MPI, "PMIX"])
def test_a_rank_without_a_world_size_is_an_error(monkeypatch, prefix):
    with pytest.raises(ValueError, match=f"{prefix}_RANK is 2.*set RANK and WORLD_SIZE"):
        shard_under(monkeypatch, f"{prefix}_RANK=2")


def test_lightnings_launcher(monkeypatch):
    assert shard_under(monkeypatch, f"{SBATCH} NODE_RANK=0 LOCAL_RANK=1 WORLD_SIZE=4") == Shard(1, 4)
    with pytest.raises(ValueError, match="global_rank"):
        shard_under(monkeypatch, "NODE_RANK=1 LOCAL_RANK=1 WORLD_SIZE=4")


@pytest.mark.parametrize(
    ("axes", "expected"),
    [
        ([("data_parallel", 3, 2), ("tensor_parallel", 2, 1)], Shard(2, 3)),
        ([("tp", 2, 1), ("dp", 3, 2)], Shard(2, 3)),
        (
            [("pp", 2, 1), ("dp_replicate", 2, 1), ("dp_shard", 3, 1), ("cp", 2, 0), ("odd", 1, 0)],
            Shard(4, 6),
        ),
    ],
)
def test_the_rank_on_a_meshs_data_axes(axes, expected):
    view = [("tp", 2, 0), ("experts", 3, 0)]
    assert shard_in_meshes([axes, view, axes]) == expected
    for meshes in ([view], [axes, [("tp", 6, 5)]]):
        with pytest.raises(ValueError, match="process group as shard"):
            shard_in_meshes(meshes)
