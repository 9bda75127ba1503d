"""Train a tiny language model on streamed prompts, with no download and no server.

    2 producer processes --ids--> an `async for` stage --reward--> 4 trainer processes

The trainers are 2 data-parallel ranks with 2 replicas each. Replicas stand for the model-parallel
peers of a large job, which must all see the same batch. In the end, what the trainers recorded is
checked against the prompts.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import zlib
from collections.abc import Awaitable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from multiprocessing import forkserver
from pathlib import Path

import torch
import torch.distributed as dist
from prompts import PromptsError, read_prompts
from torch import nn

import tqasync

PRODUCERS, DP_SIZE, REPLICAS = 2, 2, 2
RANKS = [tqasync.Rank(r, DP_SIZE, i, REPLICAS) for r in range(DP_SIZE) for i in range(REPLICAS)]
BATCH_SIZE, MICRO_BATCH_SIZE = 8, 4
PAD, EDGE, VOCABULARY = 256, 257, 258  # the other tokens are bytes


def tokenize(text: str) -> torch.Tensor:
    return torch.tensor([EDGE, *text.encode(errors="replace"), EDGE])


def fingerprint(values: torch.Tensor) -> int:
    return zlib.crc32(values.detach().numpy().tobytes())


def produce(address: str, name: str, prompts: list[tuple[int, str]]) -> None:
    with tqasync.sync.connect(address) as tq:
        for start in range(0, len(prompts), 16):
            numbers, texts = zip(*prompts[start : start + 16], strict=True)
            tq.put("train", {"ids": [tokenize(text) for text in texts]}, keys=[*map(str, numbers)])
        tq.seal("train", producer=name)


async def score(tq: "tqasync.Queue") -> None:
    """Stands for a reward model. This one likes digits."""
    async for batch, meta in tq.stream("train", task="score", fields=["ids"], batch_size=32):
        digits = [((ids >= ord("0")) & (ids <= ord("9"))).float() for ids in batch["ids"].unbind()]
        await tq.update(meta, {"reward": [1 + row.mean() for row in digits]})


def train(address: str, rank: tqasync.Rank, steps: int, folder: Path) -> None:
    dist.init_process_group(
        "gloo",
        init_method=(folder / "rendezvous").as_uri(),
        rank=RANKS.index(rank),
        world_size=len(RANKS),
        timeout=timedelta(minutes=2),
    )
    model = nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY))
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    dataset = tqasync.StreamingDataset(
        address,
        "train",
        task="update",
        fields=["ids", "reward"],
        batch_size=BATCH_SIZE,
        micro_batch_size=MICRO_BATCH_SIZE,
        rank=rank,
        pad={"ids": PAD},
    )

    received = []
    with tqasync.StreamingDataLoader(dataset) as loader:
        for batch, meta in loader:
            ids, real = batch["ids"], ~torch.tensor(meta.padding)
            losses = nn.functional.cross_entropy(
                model(ids[:, :-1]).mT, ids[:, 1:], ignore_index=PAD, reduction="none"
            )
            losses = losses.sum(dim=1) / (ids[:, 1:] != PAD).sum(dim=1)
            # Every rank gets equally many micro-batches, so this all-reduce always has its peers.
            ((losses * batch["reward"] * real).sum() / BATCH_SIZE).backward()

            rows = zip(meta.keys, ids, real, strict=True)
            kept = [[int(key), fingerprint(row[row != PAD])] for key, row, keep in rows if keep]
            received.append({"step": meta.step, "rows": kept})
            if meta.last_in_step:
                optimizer.step()
                optimizer.zero_grad()
                if rank == RANKS[0] and (meta.step % 10 == 0 or meta.step + 1 == steps):
                    print(f"step {meta.step + 1}/{steps}: loss {losses.mean():.2f}", flush=True)

    record_of(rank, folder).write_text(json.dumps(received))
    dist.barrier()
    dist.destroy_process_group()


def record_of(rank: tqasync.Rank, folder: Path) -> Path:
    return folder / f"{rank.dp_rank}-{rank.replica}.json"


def name_of(rank: tqasync.Rank) -> str:
    return f"rank {rank.dp_rank} replica {rank.replica}"


def rows_in(record: list[dict]) -> list[list[int]]:
    return [row for micro_batch in record for row in micro_batch["rows"]]


def verify(prompts: list[str], records: dict[tqasync.Rank, list[dict]]) -> dict[str, bool]:
    """Compare what the trainers received with what the producers were given."""
    firsts = {rank.dp_rank: record for rank, record in records.items() if rank.replica == 0}
    trained = sorted(row for record in firsts.values() for row in rows_in(record))
    expected = [[number, fingerprint(tokenize(text))] for number, text in enumerate(prompts)]
    shares = [{number for number, _ in rows_in(record)} for record in firsts.values()]
    steps = {tuple(micro_batch["step"] for micro_batch in record) for record in records.values()}
    return {
        "each prompt trained once": trained == expected,
        "replicas agree": all(record == firsts[rank.dp_rank] for rank, record in records.items()),
        "ranks are disjoint": len(set().union(*shares)) == sum(map(len, shares)),
        "step counts are equal": len(steps) == 1,
    }


async def run(prompts: list[str], storage: str | None, folder: Path) -> None:
    context = prepare_processes()
    async with tqasync.open(storage) as tq:
        await tq.declare("train", tasks=["score", "update"], producers=PRODUCERS)
        with ExitStack() as stack:
            children = []
            stack.callback(kill_together, children)

            def start(name: str, target, *args) -> None:
                child = context.Process(name=name, target=target, args=(tq.address, *args))
                child.start()
                children.append(child)

            numbered = list(enumerate(prompts))
            for index in range(PRODUCERS):
                name = f"producer {index}"
                start(name, produce, name, numbered[index::PRODUCERS])
            steps = -(-len(prompts) // (BATCH_SIZE * DP_SIZE))
            for rank in RANKS:
                start(name_of(rank), train, rank, steps, folder)

            async with asyncio.TaskGroup() as group:
                group.create_task(score(tq))
                for child in children:
                    group.create_task(check_exit(child))


def prepare_processes() -> multiprocessing.context.BaseContext:
    """Start a fork server that imports torch once for all children, beside this process."""
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tqasync.sync", "torch._dynamo"])
    # The children inherit this, and so leave Ctrl-C to the process that stops them.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    forkserver.ensure_running()
    signal.signal(signal.SIGINT, handler)
    return context


async def check_exit(child: multiprocessing.Process) -> None:
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(child.sentinel, ended.set)
    try:
        await ended.wait()
    finally:
        loop.remove_reader(child.sentinel)
    child.join()
    if child.exitcode:
        raise ChildProcessError(f"{child.name} stopped with exit code {child.exitcode}")


def kill_together(children: list[multiprocessing.Process]) -> None:
    """Kill the children, pausing all first: a rank that outlived its peers would report them."""
    running = [child for child in children if child.is_alive()]
    for child in running:
        with suppress(ProcessLookupError):
            os.kill(child.pid, signal.SIGSTOP)
    for child in running:
        child.kill()
        child.join()


async def until_sigterm(work: Awaitable[None]) -> None:
    """Run the work. SIGTERM cancels it, as Ctrl-C does, so that it stops its children."""
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    await work


@contextmanager
def exit_on_failure(program: str) -> Iterator[None]:
    """Exit with a line for each error that is no bug, or with the code of a signal."""
    failure = None
    try:
        yield
    except* (PromptsError, OSError, tqasync.Error) as errors:
        failure = "\n".join(f"{program}: {error}" for error in errors.exceptions)
    except* KeyboardInterrupt:
        failure = 128 + signal.SIGINT
    except* asyncio.CancelledError:
        failure = 128 + signal.SIGTERM
    if failure:
        sys.exit(failure)


def built_in_prompts() -> list[str]:
    return [
        f"What is {' + '.join(str(n * k % 97) for k in range(1, 3 + n % 7))}?" for n in range(501)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="JSONL, one prompt a line")
    parser.add_argument("--text-key", default="question", metavar="KEY", help="default: question")
    parser.add_argument(
        "--storage",
        metavar="URL",
        help="default: memory://; its options come from TQASYNC_STORAGE_OPTIONS, as JSON",
    )
    args = parser.parse_args()

    with exit_on_failure("quickstart"):
        prompts = read_prompts(args.prompts, args.text_key) if args.prompts else built_in_prompts()
        print(f"{len(prompts):,} prompts, {PRODUCERS} producers, {len(RANKS)} trainers", flush=True)
        with tempfile.TemporaryDirectory() as name:
            asyncio.run(until_sigterm(run(prompts, args.storage, Path(name))))
            records = {rank: json.loads(record_of(rank, Path(name)).read_text()) for rank in RANKS}

    for rank, record in records.items():
        steps = len({micro_batch["step"] for micro_batch in record})
        print(f"{name_of(rank)}: {len(rows_in(record)):,} rows in {steps} steps")
    checks = verify(prompts, records)
    for check, holds in checks.items():
        print(f"{check}: {'yes' if holds else 'NO'}")
    total = sum(len(rows_in(record)) for rank, record in records.items() if rank.replica == 0)
    print(f"trained on {total:,} of {len(prompts):,} prompts")
    sys.exit(0 if all(checks.values()) else 1)


if __name__ == "__main__":
    main()
