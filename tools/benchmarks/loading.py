"""The time and peak memory of loading a million rows, made by repeating real problems."""

import argparse
import csv
import json
import multiprocessing
import re
import tempfile
import time
from itertools import batched, cycle, islice
from pathlib import Path

from megatron_polygrpo.config.settings import DataConfig
from megatron_polygrpo.data.problems import load_problems

FIELDS = ("question", "answer", "language")


def write(path: Path, sources: list[str], count: int) -> None:
    problems = enumerate(islice(cycle(load_problems(DataConfig(train=sources))), count))
    rows = (dict(zip(FIELDS, (f"{n}. {p.question}", p.answer, p.language), strict=True)) for n, p in problems)
    if path.suffix == ".parquet":
        import pyarrow
        from pyarrow import parquet

        schema = pyarrow.schema(dict.fromkeys(FIELDS, pyarrow.string()))
        parquet.write_table(
            pyarrow.concat_tables(
                pyarrow.Table.from_pylist(batch, schema) for batch in batched(rows, 10**4, strict=False)
            ),
            path,
        )
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, FIELDS)
            writer.writeheader()
            writer.writerows(rows)
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        else:
            file.writelines(("," if n else "[") + json.dumps(row, ensure_ascii=False) for n, row in enumerate(rows))
            file.write("]")


def load(path: Path) -> None:
    wall, cpu = time.perf_counter(), time.process_time()
    count = len(load_problems(DataConfig(train=[str(path)])))
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
    size = path.stat().st_size / 2**20
    print(f"{path.suffix:9} {size:4.0f} MiB, {count:,} rows: {wall:.1f} s, {cpu:.1f} CPU s, peak {peak:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--rows", type=int, default=10**6)
    args = parser.parse_args()
    for suffix in (".jsonl", ".json", ".csv", ".parquet"):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"rows{suffix}")
            write(path, args.sources, args.rows)
            # A fresh process, so that its peak is the load's alone.
            process = multiprocessing.get_context("spawn").Process(target=load, args=(path,))
            process.start()
            process.join()


if __name__ == "__main__":
    main()
