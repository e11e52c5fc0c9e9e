"""Our back end for torch.compile: inductor, around which each graph tells the step what it has done."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from safedist._compat import Likelihood, example_of, inductor
from safedist._parallel.forward_pass import current_pass
from safedist._wording import brief

# What leaves a single number as it is.
_IDENTITIES = {"mean", "sum", "view", "reshape", "clone", "contiguous", "squeeze", "unsqueeze"}
_IDENTITIES |= {"to", "type_as", "float", "double", "half", "bfloat16"}
_numbers = count()


class Backend:
    def __init__(self, replays: bool) -> None:
        self.replays = replays
        self.failures: list[str] = []

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        number, size = next(_numbers), len(_outputs_of(module))
        communicates = any("c10d" in str(node.target) for own in module.modules() for node in _nodes_of(own))
        likelihoods = _expose_likelihoods(module)
        try:
            # With torch's own random kernels, dropout draws what it would draw eagerly.
            graph = inductor(module, inputs, {"fallback_random": True, "triton.cudagraphs": self.replays})
        except Exception as error:
            # The other ranks may be waiting in this graph's collectives, so it must run in some way.
            self.failures.append(brief(error))
            graph = module.forward

        def run(*arguments: Any) -> list[Any]:
            outputs = [_kept(output) for output in graph(*arguments)] if self.replays else list(graph(*arguments))
            own = current_pass()
            own.graphs.append(number)
            own.tokens += [output for output in outputs if communicates and getattr(output, "grad_fn", None)]
            for (index, facts), pair in zip(
                likelihoods.items(), zip(outputs[size::2], outputs[size + 1 :: 2], strict=True), strict=True
            ):
                own.likelihoods.append((outputs[index], Likelihood(*facts, pair[1], partial(tuple, pair))))
            return outputs[:size]

        return run


def _kept(output: Any) -> Any:
    """The next replay of a CUDA graph writes over its outputs, so those that may outlive the step are copied."""
    return output.clone() if isinstance(output, Tensor) and not (output.ndim and output.requires_grad) else output


def _nodes_of(module: Any) -> Any:
    return module.graph.nodes if isinstance(module, fx.GraphModule) else ()


def _outputs_of(module: fx.GraphModule) -> Any:
    return module.graph.output_node().args[0]


def _expose_likelihoods(module: fx.GraphModule) -> dict[int, tuple[bool, int, bool]]:
    """Adds the total and the count of each cross-entropy that the graph returns, since its autograd node hides them."""
    found, extras, pairs = {}, [], dict[fx.Node, Any]()
    for index, node in enumerate(_outputs_of(module)):
        while isinstance(node, fx.Node) and node.op == "call_method" and node.target in _IDENTITIES:
            node = node.args[0]
        if isinstance(node, fx.Node) and (given := _likelihood_arguments(node)):
            found[index] = given["reduction"] == "sum", example_of(given["target"]).numel(), given["weight"] is not None
            pairs[node] = pairs.get(node) or _split_into_total_and_count(node, given)
            extras += pairs[node][:2]
    module.graph.output_node().args = ((*_outputs_of(module), *extras),)
    for node, (*_, value) in pairs.items():
        node.replace_all_uses_with(value)
        module.graph.erase_node(node)
    module.recompile()
    return found


def _likelihood_arguments(node: fx.Node) -> dict[str, Any] | None:
    if node.target not in (F.cross_entropy, F.nll_loss) or not example_of(node).requires_grad:
        return None
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    given = bound.arguments
    is_plain = given["size_average"] is None and given["reduce"] is None and not given.get("label_smoothing")
    has_classes = not example_of(given["target"]).is_floating_point()
    return given if is_plain and has_classes and given["reduction"] in ("mean", "sum") else None


def _split_into_total_and_count(node: fx.Node, given: dict[str, Any]) -> tuple[fx.Node, fx.Node, fx.Node]:
    """Also returns what takes the node's place, whose gradient is sound where nothing was counted."""
    with node.graph.inserting_before(node):
        total = fx.Proxy(node.graph.call_function(node.target, (), given | {"reduction": "sum"}))  # type: ignore[arg-type]
        target: Any = fx.Proxy(given["target"], total.tracer)
        counts = target != given["ignore_index"]
        if given["weight"] is not None:
            counts = fx.Proxy(given["weight"], total.tracer)[(target * counts).long()] * counts  # type: ignore[index]
        counted = counts.sum(dtype=torch.float64)
        is_empty = counted == 0
        mean = (total / counted.masked_fill(is_empty, 1)).masked_fill(is_empty, torch.nan).to(example_of(node).dtype)
    return total.node, counted.node, (total if given["reduction"] == "sum" else mean).node
