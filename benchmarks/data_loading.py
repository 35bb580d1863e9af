"""Time and memory to open and check a dataset, at two sizes: `python benchmarks/data_loading.py`."""

import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pyarrow
import pyarrow.parquet

from baton.model.prompts import PromptEncoder
from baton_trainer.config import DataConfig
from baton_trainer.data.formatter import PromptFormatter
from baton_trainer.data.tasks import Tasks
from benchmarks.resident import peak_bytes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write(path: Path, count: int) -> None:
    rows = [{"prompt": f"Problem {n}: " + "add these numbers. " * 10, "answer": f"{n:07}"} for n in range(count)]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def measure(path: Path) -> tuple[float, float]:
    """CPU seconds, and megabytes of peak memory."""
    import datasets

    datasets.config.HF_DATASETS_CACHE = path.parent / "cache"
    formatter = PromptFormatter(PromptEncoder(MODEL), DataConfig(), context=8192)
    began = time.process_time()
    before = peak_bytes()
    Tasks(str(path), "train", DataConfig(), formatter, max_tokens=1024)
    return time.process_time() - began, (peak_bytes() - before) / 2**20


if __name__ == "__main__":
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
        for suffix in ("jsonl", "parquet"):
            for count in (100_000, 1_000_000):
                path = Path(folder) / f"{count}.{suffix}"
                fresh.submit(write, path, count).result()
                seconds, megabytes = fresh.submit(measure, path).result()
                print(f"{suffix:8}{count:>10,} rows  {seconds:6.1f} s  {megabytes:6.0f} MB", flush=True)
