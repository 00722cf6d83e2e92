"""Times launches on the GPU against one another."""

import statistics

import torch

_ROUNDS = 7
_GRAPH_MICROSECONDS = 1500


def _elapsed(run):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    run()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end)


def _graph(launch, repeats):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    # `torch.cuda.graph` would also empty the allocator's cache, which takes longer than the timing.
    with torch.cuda.stream(stream):
        graph.capture_begin()
        for _ in range(repeats):
            launch()
        graph.capture_end()
    graph.replay()
    return graph


def graph_timer(launch):
    """What gives one launch's microseconds from the replay of a CUDA graph, and the launches in that graph."""
    launch()
    estimate = _elapsed(_graph(launch, 4).replay) / 4
    repeats = max(2, min(200, round(_GRAPH_MICROSECONDS / estimate)))
    graph = _graph(launch, repeats)

    def timed():
        graph.replay()  # Keeps the GPU busy while the timed replay is queued.
        return _elapsed(graph.replay) / repeats

    return timed, repeats


def interleaved(launches):
    """The microseconds that each named launch takes: the median of CUDA-graph replays, taken in turns."""
    timers = {name: graph_timer(launch)[0] for name, launch in launches.items()}
    times = {name: [] for name in timers}
    for _ in range(_ROUNDS):
        for name, timed in timers.items():
            times[name].append(timed())
    return {name: statistics.median(each) for name, each in times.items()}


def copy_bandwidth():
    """Bytes read and written in a microsecond."""
    source = torch.randn(2**26, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / interleaved({"copy": lambda: target.copy_(source)})["copy"]


def relative_error(actual, expected):
    return ((actual.double() - expected).abs().max() / expected.abs().max()).item()


def markdown_table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))
