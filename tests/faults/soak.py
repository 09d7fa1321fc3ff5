"""Samples what the nodes use under a steady load, and judges whether it stays flat."""

import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

import psutil

from rounds import Round

# For each node and resource, its use over time.
Samples = dict[tuple[str, str], list[float]]
SAMPLES = 600
# By how much the last third may exceed the second.
TOLERANCE = 0.1


def sample(round: Round, seconds: float) -> Samples:
    samples: Samples = defaultdict(list)
    for _ in range(SAMPLES):
        time.sleep(seconds / SAMPLES)
        round.supervise()
        for name, node in round.cluster.nodes.items():
            assert node.process
            process = psutil.Process(node.process.pid)
            samples[name, "memory (MiB)"].append(process.memory_info().rss / 2**20)
            samples[name, "disk (MiB)"].append(shutil.disk_usage(node.disk).used / 2**20)
            samples[name, "open files"].append(process.num_fds())
    return samples


def split(values: list[float], parts: int) -> list[list[float]]:
    size = len(values) // parts
    return [values[part * size : (part + 1) * size] for part in range(parts)]


def table(samples: Samples) -> str:
    rows = ["the mean in each sixth of the soak, and the peak:"]
    for (node, resource), values in samples.items():
        figures = [*map(fmean, split(values, 6)), max(values)]
        rows.append(f"{node} {resource:<13}" + "".join(f"{it:8.1f}" for it in figures))
    return "\n".join(rows)


def growths(samples: Samples) -> Iterator[str]:
    """The first third is the warm-up. Means are compared, as compaction frees space in steps."""
    for (node, resource), values in samples.items():
        _, earlier, later = map(fmean, split(values, 3))
        if later > earlier * (1 + TOLERANCE):
            yield f"{node}: {resource} grew from {earlier:.1f} to {later:.1f} after the warm-up"
