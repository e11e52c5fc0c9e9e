"""Compiling in tests. Generating code takes most of a minute on two cores, so most stop before that."""

from contextlib import contextmanager
from unittest import mock

from safedist._step import compiled_graphs


def without_code_generation():
    """The loss is still traced, differentiated and cut into a forward and a backward graph, as inductor gets them."""
    from torch._dynamo.backends.debugging import aot_eager_decomp_partition
    from torch._inductor import config

    def backend(module, inputs, options):
        with config.patch(options):
            return aot_eager_decomp_partition(module, inputs)

    return mock.patch.object(compiled_graphs, "inductor", backend)


@contextmanager
def counting_graphs():
    """Yields a list with a number for each graph that is compiled: how often it has run."""
    runs, compile_graph = [], compiled_graphs.inductor

    def counted(*arguments):
        graph, number = compile_graph(*arguments), len(runs)
        runs.append(0)

        def run(*inputs):
            runs[number] += 1
            return graph(*inputs)

        return run

    with mock.patch.object(compiled_graphs, "inductor", counted):
        yield runs
