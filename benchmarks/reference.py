"""Times teenygrad's reference kernels beside their Python Triton twins and torch.

python -m benchmarks.reference FOLDER [--only NAME] [--chart FILE.svg] [--json FILE]
python -m benchmarks.reference FOLDER --quick [--only NAME]
"""

import argparse
import functools
import json
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import triton

import teenyc
from benchmarks import twins
from benchmarks.ahead import compile_ahead
from benchmarks.timing import copy_bandwidth, interleaved, markdown_table
from benchmarks.workloads import NARROW_ROWS, ODD_ADDRESSES, WORKLOADS, placed

L2_BYTES = 50 * 2**20
LEAST_OF_TORCH = 0.95


def checked_launches(workload, folder):
    """Each contender's launch for each setting that fits the card. Setting 0 is upstream's."""
    twins.allow_device_descriptors()
    path = folder / f"{workload.file}.rs"
    kernels = {
        "O0": getattr(teenyc.load(path, optimize=False), workload.kernel),
        "teenyc": getattr(teenyc.load(path), workload.kernel),
    } | ({"twin": getattr(twins, workload.kernel)} if workload.has_twin else {})
    launches = {}
    for index, settings in enumerate([{}, *workload.candidates]):
        for name, kernel in kernels.items():
            if name != "teenyc" and not fits_as_written(workload.upstream | settings):
                continue
            try:
                workload.check(launch := workload.launcher(kernel, settings))
                launches[name, index] = launch
            except (triton.OutOfResources, teenyc.LaunchError) as refusal:
                if "shared memory" not in str(refusal):
                    raise
    return launches


def fits_as_written(settings):
    """The largest tiles fit only once the optimiser has narrowed them, and take minutes to be refused."""
    return settings.get("BLOCK_K", 0) < 256


def measure(workload, launches):
    torch.backends.cuda.matmul.allow_tf32 = workload.tf32
    times = interleaved(launches | {("torch", 0): workload.with_torch})

    def best(name):
        return min((key for key in times if key[0] == name), key=times.get)

    peer = best("twin" if workload.has_twin else "O0")
    return {
        "work": f"`{workload.kernel}` {workload.shape}",
        "traffic": workload.traffic,
        "torch": times["torch", 0],
        "upstream": {name: times.get((name, 0)) for name in ("twin", "O0", "teenyc")},
        "tuned": {
            "twin": times.get(("twin", peer[1])),
            "O0": times["O0", peer[1]],
            "teenyc": times[best("teenyc")],
        },
        "all": {f"{name} {index}": round(time, 1) for (name, index), time in times.items()},
    }


def cells(row, constants):
    times = row[constants]
    peer = times["twin"] or row["torch"]
    ours = [f"{times[name]:.1f} ({peer / times[name]:.2f}x)" for name in ("O0", "teenyc")]
    return [f"{times['twin']:.1f}" if times["twin"] else "refused", *ours]


def report(rows, bandwidth):
    columns = ["Triton", "teenyc -O0", "teenyc"]
    header = ["Work", *columns, *(f"{name}, tuned" for name in columns), "torch"]
    lines = [
        [row["work"], *cells(row, "upstream"), *cells(row, "tuned"), f"{row['torch']:.1f}"] for row in rows
    ]
    streaming = [(line, row) for line, row in zip(lines, rows, strict=True) if row["traffic"]]
    shares = [
        [
            *line,
            f"{row['traffic'] / row['upstream']['teenyc'] / bandwidth:.0%}"
            if row["traffic"] > L2_BYTES
            else "in L2",
        ]
        for line, row in streaming
    ]
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}. Times in µs."
    )
    print(f"Copy bandwidth: {bandwidth / 1e6:.2f} TB/s\n")
    print(markdown_table([*header, "Of copy bandwidth"], shares), end="\n\n")
    products = [
        [*line, f"{row['torch'] / row['tuned']['teenyc']:.2f}x"]
        for line, row in zip(lines, rows, strict=True)
        if not row["traffic"]
    ]
    print(markdown_table([*header, "Tuned, against torch"], products))
    if large := [row for row in rows if row["traffic"] > L2_BYTES]:
        twin = statistics.geometric_mean(
            r["upstream"]["twin"] / r["upstream"]["teenyc"] for r in large if r["upstream"]["twin"]
        )
        eager = statistics.geometric_mean(r["torch"] / r["upstream"]["teenyc"] for r in large)
        print(
            f"\nMemory-bound rows over 50 MB, untuned, geometric mean: {twin:.2f}x Triton, {eager:.2f}x torch"
        )


def draw_chart(rows, bandwidth, path):
    import matplotlib.pyplot as plt

    rows = [row for row in rows if row["traffic"] > L2_BYTES]
    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 0.36 * len(rows) + 1.2), layout="constrained")
    series = [("teenyc", "#0b6e99"), ("torch", "#b8bcc2"), ("twin", "#e08a1e")]
    for position, (name, colour) in enumerate(series):
        times = [row["torch"] if name == "torch" else row["upstream"][name] for row in rows]
        shares = [
            100 * row["traffic"] / time / bandwidth if time else 0
            for row, time in zip(rows, times, strict=True)
        ]
        label = "the same kernel in Python Triton" if name == "twin" else name
        axes.barh(
            [index + 0.27 * (position - 1) for index in range(len(rows))],
            shares,
            0.27,
            color=colour,
            label=label,
        )
    axes.set_yticks(range(len(rows)), [row["work"].replace("`", "") for row in rows])
    axes.set(xlabel="% of the card's copy bandwidth, at upstream's constants", ylim=(len(rows) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def quick_rows(folder, only):
    """Compiles every memory-bound launch over 50 MB. Each comes as its maker, its offsets and its kernels by name."""
    library = functools.cache(lambda file, disable: teenyc.load(folder / f"{file}.rs", disable=disable))
    rows, launches = [], []
    for make, offsets in [*((make, ()) for make in (*WORKLOADS, *NARROW_ROWS)), *ODD_ADDRESSES]:
        work = placed(make, "meta", offsets)
        if work.traffic > L2_BYTES and only in work.kernel:
            settings = {"teenyc": (), "own tiles": "schedule_formulas"}
            kernels = {name: getattr(library(work.file, off), work.kernel) for name, off in settings.items()}
            launches += [
                (k, work.grid(**work.upstream), work.arguments, work.upstream) for k in kernels.values()
            ]
            rows.append((make, offsets, kernels))
    compile_ahead(launches)
    return rows


def report_quickly(rows):
    """Times each row at upstream's constants, beside torch and beside the passes that keep the author's tiles."""
    table, ratios, bandwidth = [], {}, copy_bandwidth()
    for make, offsets, kernels in rows:
        work = placed(make, "cuda", offsets)
        launches = {name: work.launcher(kernel, {}) for name, kernel in kernels.items()}
        work.check(launches["teenyc"])
        times = interleaved(launches | {"torch": work.with_torch})
        name, ours = (
            f"`{work.kernel}` {work.shape}" + f", offsets {offsets}" * bool(offsets),
            times.pop("teenyc"),
        )
        peers = [f"{taken:.1f} ({taken / ours:.2f}x)" for taken in times.values()]
        table.append([name, f"{ours:.1f}", *peers, f"{work.traffic / ours / bandwidth:.0%}"])
        ratios[name] = times["torch"] / ours
    print(markdown_table(["Work", "teenyc", "Own tiles", "torch", "Of copy bandwidth"], table))
    mean, least = statistics.geometric_mean(ratios.values()), min(ratios.values())
    print(
        f"\n{len(table)} rows on {torch.cuda.get_device_name()}: {mean:.2f}x torch in the mean, at least {least:.2f}x."
    )
    if slow := [name for name, ratio in ratios.items() if ratio < LEAST_OF_TORCH]:
        sys.exit(f"under {LEAST_OF_TORCH}x torch: {'; '.join(slow)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "folder", type=Path, help="holds linear.rs, flatten.rs, channel_bias_add.rs and muon.rs"
    )
    parser.add_argument("--only", default="", help="only the kernels whose names hold this")
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--json", type=Path, help="where to write every time")
    parser.add_argument(
        "--quick",
        action="store_true",
        help="only memory-bound work, untuned, with narrow rows and odd addresses too",
    )
    arguments = parser.parse_args()
    if arguments.quick:
        if not (rows := quick_rows(arguments.folder, arguments.only)):
            parser.error(f"no memory-bound kernel's name holds `{arguments.only}`")
        return report_quickly(rows)
    workloads = [each for make in WORKLOADS if arguments.only in (each := make()).kernel]
    with ThreadPoolExecutor(12) as pool:  # Compiling takes far longer than timing.
        launches = list(pool.map(lambda workload: checked_launches(workload, arguments.folder), workloads))
    twins.allow_device_descriptors()
    rows, bandwidth = list(map(measure, workloads, launches)), copy_bandwidth()
    if arguments.json:
        arguments.json.write_text(json.dumps({"bandwidth": bandwidth, "rows": rows}, indent=1))
    report(rows, bandwidth)
    if arguments.chart:
        draw_chart(rows, bandwidth, arguments.chart)


if __name__ == "__main__":
    main()
