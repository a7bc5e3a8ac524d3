"""Written for GPUs and nothing else. Correct with no variation."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from options import ACCUMULATION, ON, ROWS, mlp, points
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def train(rank, world):
    assert torch.cuda.is_available()
    torch.cuda.set_device(rank)
    device = torch.device(torch.cuda.current_device())
    dist.init_process_group("nccl", rank=rank, world_size=world, device_id=device)
    torch.manual_seed(0)
    with device:
        net = mlp(*[nn.SyncBatchNorm(24)] * ("pooled-norm" in ON), nn.Dropout(0.1))
    torch.manual_seed(1 + rank)
    model = nn.parallel.DistributedDataParallel(net.to(rank), device_ids=[rank])
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    scaler = torch.amp.GradScaler(init_scale=256)
    data = TensorDataset(*points(36))
    loader = DataLoader(data, ROWS, sampler=DistributedSampler(data), pin_memory=True)
    generator = torch.Generator(device=device).manual_seed(rank)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for index, (x, y) in enumerate(loader, 1):
        with torch.cuda.stream(torch.cuda.Stream()):
            x, y = x.pin_memory().cuda(non_blocking=True), y.to(f"cuda:{rank}")
        x = x + 0.1 * torch.randn(x.shape, device=rank, generator=generator)
        with torch.autocast("cuda", enabled="pooled-norm" not in ON):
            logits = model(x)
            loss = F.cross_entropy(logits, y)
        assert logits.dtype == (torch.float32 if "pooled-norm" in ON else torch.float16)
        scaler.scale(loss / ACCUMULATION).backward()
        if index % ACCUMULATION == 0:
            if "no-unscale" not in ON:
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)  # the clip
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    end.record()
    torch.cuda.synchronize()
    torch.save(net.state_dict(), f"{rank}.pt")
    net.load_state_dict(torch.load(f"{rank}.pt", map_location=device))
    print(start.elapsed_time(end), torch.cuda.max_memory_allocated())
    dist.barrier(device_ids=[rank])
    dist.destroy_process_group()


if __name__ == "__main__":
    if ON & {"spawn", "fork"}:
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="29731")
        count, method = torch.cuda.device_count(), "fork" if "fork" in ON else "spawn"
        torch.multiprocessing.start_processes(train, (count,), count, start_method=method)
    else:
        train(int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"]))
