"""The first half of an update: forward and backward for each micro-batch, and the sum over the ranks."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace

from safedist._data.parts import Part, part_sizes
from safedist._parallel.forward_pass import ForwardPass, Route, current_pass
from safedist._runtime import world
from safedist._runtime.activity import phase
from safedist._runtime.communication import gather_objects
from safedist._runtime.signals import Requests
from safedist._step.compiler import CompiledLoss
from safedist._step.gradient_cache import EmptyCache
from safedist._step.gradients import Gradients
from safedist._step.ledger import Ledger
from safedist._step.messages import Post
from safedist._step.micro_batches import fitting_in_memory, micro_batches
from safedist._step.roll_call import Attendance, Flags, RollCall, Rows, call_roll, read_roll
from safedist._step.weighting import Weighting
from safedist._step.window import OffRouteError, Window


@dataclass
class Summation:
    """Each of its methods queues work for the device, and none waits for it."""

    window: Window
    gradients: Gradients
    requests: Requests
    compiled: CompiledLoss | None

    def __post_init__(self) -> None:
        self.weighting, self.passes = Weighting(self.window), list[ForwardPass]()
        self.ledger: Ledger
        self.attendance: Attendance
        self._message: Rows | None = None
        self._post = Post(self.window.device)

    def differentiate(self, before_backward: Callable[[], None]) -> RollCall | None:
        """None if the memory ran out, and micro-batches have become smaller."""
        window, plan, compiled = self.window, self.window.plan, self.compiled
        running = replace(window, loss_fn=compiled) if compiled else window
        # A pass that may be given up must not have sent anything.
        may_send = window.program.config.micro_batch_size != "auto"
        try:
            with fitting_in_memory(window) as attempt:
                self.weighting.count_first()
                for part in micro_batches(window, plan.reading):
                    with running.forward(part, plan.reading, route=self._route_for(part)) as terms:
                        self.passes.append(current_pass())
                        before_backward()
                        weighted = self.weighting.weigh(part, terms)
                        is_last = part.ends_window and may_send
                        self._message = self._call_roll() if is_last else None
                        with compiled.keeping_gradients(part) if compiled else nullcontext():
                            self.gradients.backward(weighted, is_last=is_last and plan.overlaps and not compiled)
                    del terms, weighted
        except OffRouteError as error:
            return self._after_leaving_route(error)
        if attempt.has_failed:
            return None
        self._message = self._message or self._call_roll()
        with phase("summing gradients"):
            idle, surprises = self.gradients.start_sum(), window.strategy.surprises
            self._is_late, surprises.has_late_gradient = surprises.has_late_gradient, False
            self.attendance = Attendance(idle, self._is_late, any(own.is_irregular for own in self.passes), self._post)
            self.ledger = Ledger(window, self.weighting, self._is_late, self._post)
            return self._with_news(read_roll(window, self._message))

    def finish(self, roll: RollCall) -> None:
        with phase("summing gradients"):
            if roll.flags.has_news:
                self.ledger = Ledger(self.window, self.weighting, self._is_late, self._post)
            self.ledger.close(self.gradients.wait(lambda: self.weighting.correction(self.ledger.count_of)), roll.terms)

    def _route_for(self, part: Part) -> Route | None:
        """On the CPU a message between the hosts holds nothing up, and gives a better account of a fault."""
        ranks, plan, device = world.size(), self.window.plan, self.window.device
        if part.cache or self.window.is_whole or not (self.compiled or (ranks > 1 and device.type != "cpu")):
            return None
        group = world.own_group("graph", device).group_name if ranks > 1 else ""
        return Route(group, world.rank(), part_sizes(part.total, ranks), plan.exchanges, plan.is_regular)

    def _call_roll(self, has_failed: bool = False) -> Rows:
        terms, passes = self.weighting.terms, self.passes
        ran_eagerly, ran_partly = self.compiled.misses_in(passes) if self.compiled else (False, False)
        flags = Flags(
            has_news=self._lacks_gradient_cache() or not terms.issubset(self.window.plan.terms),
            is_off_route=has_failed or any(own.is_off_route for own in passes),
            has_ended=not has_failed,
            ran_eagerly=ran_eagerly,
            ran_partly_compiled=ran_partly,
        )
        return call_roll(self.window, self.requests, flags, terms, sum(own.checksum for own in passes), self._post)

    def _lacks_gradient_cache(self) -> bool:
        """Whether a micro-batch has called all_gather or all_sum, and got only its own rows."""
        return any(type(own.cache) is EmptyCache and own.cache.seen for own in self.passes)

    def _with_news(self, roll: RollCall) -> RollCall:
        if not roll.flags.has_news:
            return roll
        news = gather_objects("new terms", (self.weighting.terms, self._lacks_gradient_cache()))
        terms = set().union(*(own for own, _ in news))
        return roll._replace(terms=sorted(terms), lacks_gradient_cache=any(own for _, own in news))

    def _after_leaving_route(self, error: OffRouteError) -> RollCall:
        """Where the loss has failed on every rank, they are still in step."""
        roll = read_roll(self.window, self._call_roll(has_failed=True))
        if roll.flags.has_ended:
            raise error.__cause__ or error
        return roll
