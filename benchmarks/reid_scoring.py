"""Re-identification scoring: time at the size of Market-1501 beside NumPy loops, and memory at the size of MSMT17."""

import argparse
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import psutil
import torch

from safedist.tasks.reid import ReidScores

FEATURES, BATCH = 2048, 128
MARKET = {"queries": 3368, "gallery": 15913, "identities": 750, "cameras": 6}
MSMT17 = {"queries": 11659, "gallery": 82161, "identities": 3060, "cameras": 15}


def make_set(queries, gallery, identities, cameras, noise):
    """Noisy copies of one vector for each identity, made in place so that no peak of memory is left behind."""
    torch.manual_seed(0)
    count = queries + gallery
    centres, identity = torch.randn(identities, FEATURES), torch.randint(identities, (count,))
    features = torch.empty(count, FEATURES).normal_(std=noise)
    for block, labels in zip(features.split(BATCH), identity.split(BATCH), strict=True):
        block += centres[labels]
    return features, identity, torch.randint(cameras, (count,)), torch.arange(count) < queries


def with_safedist(*tensors):
    metric = ReidScores()
    for batch in zip(*(tensor.split(BATCH) for tensor in tensors), strict=True):
        metric.update(*batch)
    scores = metric.compute()
    return [float(scores[key]) for key in ("rank1", "map", "minp")]


def with_numpy(similarities, *tensors):
    features, identity, camera, is_query = (tensor.numpy() for tensor in tensors)
    features = features / np.linalg.norm(features, axis=1, keepdims=True)
    rows = similarities(features[is_query], features[~is_query])
    gallery_identity, gallery_camera = identity[~is_query], camera[~is_query]
    scores = []
    for row, query_identity, query_camera in zip(rows, identity[is_query], camera[is_query], strict=True):
        order = np.argsort(-row)
        same = gallery_identity[order] == query_identity
        hits = same[~(same & (gallery_camera[order] == query_camera))]
        if hits.any():
            precision = (hits.cumsum() / np.arange(1, len(hits) + 1))[hits]
            scores.append((hits[0], precision.mean(), precision[-1]))
    return np.mean(scores, axis=0)


CONTENDERS = {
    "NumPy loop over queries": lambda *data: with_numpy(lambda queries, rest: (rest @ q for q in queries), *data),
    "the same, after one matrix product": lambda *data: with_numpy(lambda queries, rest: queries @ rest.T, *data),
    "safedist": with_safedist,
}


def compare_times(rounds, noise):
    data = make_set(**MARKET, noise=noise)
    seconds, scores = {name: [] for name in CONTENDERS}, {}
    for name, contender in list(CONTENDERS.items()) * rounds:
        start = time.perf_counter()
        scores[name] = contender(*data)
        seconds[name].append(time.perf_counter() - start)
    loop = next(iter(CONTENDERS))
    print(f"Market-1501 size, median of {rounds}; rank-1, mAP, mINP = {np.round(scores[loop], 6)}")
    for name, times in seconds.items():
        speed = statistics.median(seconds[loop]) / statistics.median(times)
        print(
            f"{name:35} {statistics.median(times):6.2f} s ({min(times):.2f} to {max(times):.2f})  "
            f"{speed:5.1f} times as fast  scores differ by {np.abs(np.subtract(scores[name], scores[loop])).max():.0e}"
        )


def measure_memory(noise):
    data = make_set(**MSMT17, noise=noise)
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    with_safedist(*data)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (
        f"MSMT17 size: {time.perf_counter() - start:.0f} s, and a peak of {(peak - before) / 1e9:.2f} GB beyond the "
        f"caller's {data[0].nbytes / 1e9:.2f} GB of features"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--noise", type=float, default=3.2, help="more makes the matches rank lower")
    arguments = parser.parse_args()
    # A process of its own, and first, since the peak of memory cannot be reset.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        print(pool.submit(measure_memory, arguments.noise).result(), flush=True)
    compare_times(arguments.rounds, arguments.noise)


if __name__ == "__main__":
    main()
