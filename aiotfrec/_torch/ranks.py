"""A process's rank among the data-parallel ones. Those that share a model need the same batches."""

import gc
import os
import sys
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import get_worker_info

from .._options import Shard
from .._spec.meshes import Axes, shard_in_meshes, splits_model
from .._trainers import lightning_trainer


def in_process_group() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def find_shard(model_ranks: int, any_rank: bool) -> Shard:
    """`model_ranks` is how many ranks share a model, if a trainer has said. For a length, `any_rank` does."""
    if not in_process_group():
        is_lightnings = any_rank and "NODE_RANK" in os.environ and "RANK" not in os.environ
        return Shard(0, int(os.environ.get("WORLD_SIZE") or 1)) if is_lightnings else Shard.from_env()
    if dist.get_world_size() == 1:
        return Shard(0, 1)
    if (trainer := lightning_trainer()) and (ranks := trainer.distributed_sampler_kwargs):
        return Shard(ranks["rank"], ranks["num_replicas"])
    model_ranks = max(model_ranks, _model_ranks_of_accelerate())
    if shard := _by_meshes():
        return shard
    for name in ("deepspeed.utils.groups", "megatron.core.parallel_state") if model_ranks == 1 else ():
        module = sys.modules.get(name)  # DeepSpeed keeps the `mpu` of a pipeline; Megatron is one itself.
        if getattr(module, "mpu", None) or getattr(module, "model_parallel_is_initialized", bool)():
            raise ValueError(f"{name} splits the model; pass its data-parallel process group as shard")
    return Shard(dist.get_rank() // model_ranks, dist.get_world_size() // model_ranks)


def gather_states(state: Any, shard: Shard | None, group: Any) -> list[Any]:
    """Return the state of each data-parallel rank, in their order."""
    if not in_process_group():
        return [state]
    dist.all_gather_object(
        found := [state] * dist.get_world_size(group), (shard and shard.rank, state), group
    )
    return [state for _, state in (sorted(dict(found).items()) if shard else found)]


def _model_ranks_of_accelerate() -> int:
    if not ((module := sys.modules.get("accelerate.state")) and module.is_initialized()):
        return 1
    state = module.AcceleratorState()
    if (config := state.parallelism_config) and config.sp_size > 1:
        raise ValueError("DeepSpeed's sequence parallelism cuts up only a DataLoader's batches; pass shard")
    deepspeed = state.deepspeed_plugin.deepspeed_config if state.deepspeed_plugin else {}
    return int(
        max(
            deepspeed.get("tensor_parallel", {}).get("autotp_size", 1),
            config.non_data_parallel_size if config else 1,
        )
    )


def _by_meshes() -> Shard | None:
    if (meshes := _split_meshes()) and not get_worker_info():
        gc.collect()  # They may be the garbage of an earlier run.
        meshes = _split_meshes()
    return shard_in_meshes(meshes) if meshes else None


def _split_meshes() -> list[Axes]:
    """PyTorch keeps no list of its device meshes, but the garbage collector knows them."""
    meshes = (each for each in gc.get_referrers(DeviceMesh) if isinstance(each, DeviceMesh))
    whole = (mesh for mesh in meshes if mesh.mesh_dim_names and mesh.size() == dist.get_world_size())
    described = (list(zip(m.mesh_dim_names, m.shape, m.get_coordinate(), strict=True)) for m in whole)
    return list(filter(splits_model, described))
