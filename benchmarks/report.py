"""Measure the time and size of a report on 100,000 metrics rows: python -m benchmarks.report"""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import surestep as ss

ROWS = 100_000


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run, rows = Path(scratch, "run"), []
        ss.train("Pendulum-v1", steps="200k", out=run, callback=lambda row, _: rows.append(row))
        with (run / "metrics.jsonl").open("w") as file:
            for number, row in enumerate(itertools.islice(itertools.cycle(rows), ROWS), 1):
                totals = {"steps": 2048 * number, "seconds": number / 10, "episodes": 10 * number}
                print(json.dumps(row | totals), file=file)
        started = time.monotonic()
        subprocess.run([sys.executable, "-m", "surestep", "report", run], check=True)
        seconds, size = time.monotonic() - started, (run / "report.html").stat().st_size
    print(f"{ROWS:,} rows: {seconds:.1f} s, {size / 1000:.0f} kB")


if __name__ == "__main__":
    main()
