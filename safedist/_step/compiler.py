"""Compiling the loss with the model. All ranks compile at the same step, and compare the result with the eager one.

Between those steps nothing compiles: a rank for which no graph fits runs eagerly, and tells the others.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safedist._compat import compiling_afresh, local
from safedist._data.parts import Part
from safedist._parallel.forward_pass import ForwardPass
from safedist._parallel.strategy import total_norm
from safedist._reporting.journal import Journal
from safedist._runtime import world
from safedist._runtime.activity import now, phase
from safedist._runtime.communication import gather_objects
from safedist._runtime.failures import PeerLostError
from safedist._runtime.notices import warn
from safedist._runtime.randomness import shared_stream
from safedist._runtime.saved_state import TensorCopies, attributes_set
from safedist._step.compiled_graphs import Backend
from safedist._step.micro_batches import is_cut
from safedist._step.roll_call import Flags
from safedist._step.window import Window
from safedist._wording import brief, counted, listing

_MOST_COMPILATIONS, _MOST_IN_VAIN = 8, 2
# A miss adds one to a score that fades. Three in a row reach the limit, and an epoch's short last batch never does.
_FADING, _MISSES_TO_COMPILE = 0.9, 2.5
_EXACT, _SINGLE = 1e-6, 2e-2
_MOST_ROUNDINGS = 2


class _Observed(NamedTuple):
    kinds: Any
    """The terms, and the parameters that got no gradient."""
    tensors: dict[str, list[Tensor]]


class CompiledLoss:
    """It stands in for the loss function of one optimizer's updates."""

    def __init__(self, replays: bool) -> None:
        self.backend = Backend(replays)
        self.loss_fn: Callable[[Any], Any]
        self.stance: Any = "eager_on_recompile"
        self.known_runs: set[tuple[int, ...]] = set()
        self.observed: _Observed
        self.is_due, self.is_fresh, self.is_given_up, self.sits_out = True, False, False, False
        self.compilations = self.in_vain = 0
        self._misses = 0.0
        # torch keeps its graphs on the code object, and other trainers' must not count against its limits.
        self._call = torch.compile(
            FunctionType(_call.__code__.replace(), globals()), backend=self.backend, dynamic=False
        )
        self._trained: list[nn.Parameter] = []

    @property
    def is_on_trial(self) -> bool:
        return self.stance != "eager_on_recompile"

    def __call__(self, batch: Any) -> Any:
        if self.stance == "force_eager":
            return self.loss_fn(batch)
        with torch.compiler.set_stance(self.stance):
            return self._call(self.loss_fn, batch)

    def begin(self, window: Window) -> None:
        self.loss_fn, self._trained = window.loss_fn, window.inventory.parameters
        if self.backend.replays:
            torch.compiler.cudagraph_mark_step_begin()

    @contextmanager
    def keeping_gradients(self, part: Part) -> Iterator[None]:
        """Around a backward pass. A first gradient lies in the graph's memory, which the next batch would reuse."""
        new = [] if part.ends_window or not self.backend.replays else [p for p in self._trained if p.grad is None]
        yield
        for parameter in (own for own in new if own.grad is not None):
            parameter.grad = parameter.grad.clone()  # type: ignore[union-attr]
        if self.backend.replays and not part.ends_window:
            torch.compiler.cudagraph_mark_step_begin()

    def misses_in(self, passes: list[ForwardPass]) -> tuple[bool, bool]:
        """Whether a pass ran eagerly, and whether one mixed graphs in a way that has not been compared."""
        runs = {tuple(own.graphs) for own in passes}
        if self.stance == "default":
            self.known_runs |= runs - {()}
        return () in runs, bool(runs - self.known_runs - {()})

    def is_void_after(self, flags: Flags) -> bool:
        """Whether the update must be taken again: eagerly, or once its batch has been compiled for."""
        has_missed = flags.ran_eagerly or flags.ran_partly_compiled
        self._misses = self._misses * _FADING + has_missed
        # The batch that a graph was compiled for is bound to fit it.
        self.in_vain *= has_missed or self.is_fresh
        self.is_fresh = False
        if self._misses >= _MISSES_TO_COMPILE:
            self.is_due, self._misses = True, 0.0
        self.sits_out = flags.ran_partly_compiled and not self.is_due
        return self.is_due or self.sits_out

    def observe(self, summation: Any) -> None:
        results, window = summation.ledger.read(), summation.window
        values = [torch.tensor(value, dtype=torch.float64) for value in results.values.values()]
        buffers = [own.clone() for own in window.program.inventory().buffer_values if own.is_floating_point()]
        tensors = {"the loss": values, "the gradient": summation.gradients.unscaled_copies(), "the buffers": buffers}
        self.observed = _Observed((list(results.values), summation.attendance.unused()), tensors)


def _call(loss_fn: Callable[[Any], Any], batch: Any) -> Any:
    return loss_fn(batch)


Rehearse = Callable[[Window, CompiledLoss], Any]


class Compiler:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._losses: dict[str | None, CompiledLoss] = {}

    def loss_for(self, window: Window, rehearse: Rehearse) -> CompiledLoss | None:
        """None for an update that all ranks take eagerly."""
        if not window.compiles or any(part.total < world.size() for part in window.parts):
            return None
        if window.optimizer not in self._losses:
            self._losses[window.optimizer] = CompiledLoss(_can_replay(window))
        loss = self._losses[window.optimizer]
        loss.is_due |= window.is_whole
        sits_out, loss.sits_out = loss.sits_out, False
        if loss.is_due and not loss.is_given_up and (reason := self._compile(loss, window, rehearse)):
            loss.is_given_up = True
            warn(f"compile: {reason}.\nThe run goes on eagerly, with the same result.")
        if sits_out or loss.is_due or loss.is_given_up:
            return None
        loss.begin(window)
        return loss

    def _compile(self, loss: CompiledLoss, window: Window, rehearse: Rehearse) -> str | None:
        """Returns why the loss cannot be compiled. Where the batch could not tell, the loss stays due."""
        if loss.compilations == _MOST_COMPILATIONS or loss.in_vain == _MOST_IN_VAIN:
            return "the loss keeps meeting new shapes or Python numbers, such as self.step, and would keep recompiling"
        if window.is_whole:
            return "the loss runs on the whole batch, whose shared modules cannot be compiled with it"
        if window.program.config.deterministic:
            return "deterministic is set, and which steps a graph fits would depend on where the run was resumed"
        if is_cut(window) and window.plan.mixes_samples:
            return "micro-batches with all_gather or all_sum need the gradient cache, which cannot be compiled"
        eager = _observe(loss, window, "force_eager", rehearse)
        if eager is None or not all(gather_objects("the eager pass", _is_finite(eager))):
            return None
        if not window.plan.is_regular:
            return "a batch norm, all_gather or all_sum is left out of the loss, or differentiated inside it"
        self._journal.say(f"compiling the loss at step {window.step}, which may take minutes")
        started, failures, compiled = time.monotonic(), loss.backend.failures, None
        try:
            with _compiling():
                compiled = _observe(loss, window, "default", rehearse)
        except Exception as error:
            if isinstance(error, PeerLostError):
                raise
            failures.append(brief(error))
        failures += ["torch.compile found nothing that it could trace"] * (not loss.known_runs)
        with _compiling():
            if problems := [own[0] for own in gather_objects("compiling", failures) if own]:
                return f"the loss failed to compile ({problems[0]})"
        if compiled is None:
            return None
        loss.is_due, loss.is_fresh = False, True
        loss.compilations, loss.in_vain = loss.compilations + 1, loss.in_vain + 1
        if differences := _differences(loss, window, eager, compiled, rehearse):
            return f"the compiled pass differs from the eager one in {differences}"
        graphs = max(map(len, loss.known_runs))
        self._journal.say(f"compiled in {time.monotonic() - started:.0f} s, as {counted(graphs, 'graph')}")
        return None


def _can_replay(window: Window) -> bool:
    """A CUDA graph needs weights that stay where they are, and no gradient that outlives the update."""
    held = set(window.program.optimizers.tensors(window.optimizer))
    trains_all = all(own in held for own in window.inventory.parameters if own.requires_grad)
    return window.device.type == "cuda" and trains_all and not window.strategy.divides_gradients


@contextmanager
def _compiling() -> Iterator[None]:
    with attributes_set(now, is_compiling=True), phase("compiling"), compiling_afresh():
        yield


def _observe(loss: CompiledLoss, window: Window, stance: str, rehearse: Rehearse) -> _Observed | None:
    with attributes_set(loss, stance=stance):
        loss.begin(window)
        return None if rehearse(window, loss) is None else vars(loss).pop("observed")


def _is_finite(observed: _Observed) -> bool:
    return all(math.isfinite(_norm(observed.tensors[name])) for name in ("the loss", "the gradient"))


def _differences(loss: CompiledLoss, window: Window, eager: _Observed, compiled: _Observed, rehearse: Rehearse) -> str:
    if any(gather_objects("the compiled pass", eager.kinds != compiled.kinds)):
        return "its terms, or in the parameters that get a gradient"
    is_exact = all(own.dtype == torch.float64 for own in window.inventory.parameters)
    gaps = {name: gap for name, gap in _gaps(eager, compiled).items() if not gap <= (_EXACT if is_exact else _SINGLE)}
    if gaps and not is_exact:
        # Rounding alone can turn the gradient of a deep model by tens of per cent, so it gets a yardstick.
        with _weights_jittered(window):
            jittered = _observe(loss, window, "force_eager", rehearse)
        if jittered is not None:
            roundings = _gaps(eager, jittered)
            gaps = {name: gap for name, gap in gaps.items() if not gap <= _MOST_ROUNDINGS * roundings[name] < math.inf}
    return listing(f"{name} (by {gap:.1e})" for name, gap in gaps.items())


@contextmanager
def _weights_jittered(window: Window) -> Iterator[None]:
    """By about what the arithmetic rounds. In fp32 a GPU convolves in TF32, which has the digits of fp16."""
    weights = [local(own).data for own in window.program.model.parameters() if own.is_floating_point()]
    is_coarse = window.precision == "bf16" or any(own.dtype == torch.bfloat16 for own in weights)
    size, kept = torch.finfo(torch.bfloat16 if is_coarse else torch.float16).eps / 2, TensorCopies(weights)
    with shared_stream(window.device, "jitter"):
        for own in weights:
            own.addcmul_(own, torch.randn_like(own), value=size)
    try:
        yield
    finally:
        kept.restore()


def _gaps(reference: _Observed, other: _Observed) -> dict[str, float]:
    """Relative, and the largest of any rank."""
    own = {}
    for name, tensors in reference.tensors.items():
        theirs = other.tensors[name]
        if [tensor.shape for tensor in tensors] != [tensor.shape for tensor in theirs]:
            own[name] = math.inf
            continue
        # A mask may hold infinities, which are equal.
        pairs = [(one.to_dense(), two.to_dense()) for one, two in zip(tensors, theirs, strict=True)]
        apart = _norm([(one - two).masked_fill(one == two, 0) for one, two in pairs])
        size = _norm([one.masked_fill(~one.isfinite(), 0) for one, _ in pairs])
        own[name] = apart / (size or 1.0) if math.isfinite(apart) else math.inf
    everyones = gather_objects("the compiled pass", own)
    return {name: max(gaps[name] for gaps in everyones) for name in own}


def _norm(tensors: list[Tensor]) -> float:
    return float(total_norm(tensors))
