"""Every collective that safedist issues goes through here, where the watchdog can see it."""

import io
import os
import pickle
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import all_gather

from safedist._runtime import world
from safedist._runtime.activity import Collective, now, wait_for
from safedist._runtime.failures import PeerLostError, is_lost_connection
from safedist._runtime.randomness import CPU
from safedist._runtime.world import Purpose
from safedist._wording import by_ranks, table_by_ranks
from safedist.errors import SafedistError

Value = TypeVar("Value")
_HEADER_NUMBERS = 4
_MOST_LINES = 6
_MOST_NUMBERS_TO_GATHER = 2**15
# With a blocking wait, torch starts no thread that watches NCCL's collectives.
_NCCL_IS_WATCHED = all(os.environ.get(f"{prefix}NCCL_BLOCKING_WAIT", "0") == "0" for prefix in ("TORCH_", ""))
# torch has renamed these since 2.11, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def tag_of(label: str) -> int:
    return zlib.crc32(label.encode())


class AbandonedError(Exception):
    """Another rank has failed inside `giving_up_together`."""


class _Server(NamedTuple):
    serve: Callable[..., None]
    may_be_asked: Callable[[], bool]


_REQUEST = tag_of("a request")
_is_cautious = False
_server: _Server | None = None


@contextmanager
def giving_up_together() -> Iterator[None]:
    """If any rank fails in here, all leave, and stay in step. It costs a message before each collective."""
    global _is_cautious
    _is_cautious = world.size() > 1
    try:
        yield
        proceed_together("done")
    except Exception:
        if _is_cautious:
            with suppress(AbandonedError):
                proceed_together("failed")
        raise
    finally:
        _is_cautious = False


@contextmanager
def taking_requests(serve: Callable[..., None], may_be_asked: Callable[[], bool]) -> Iterator[None]:
    """In here a rank that waits in `gather_numbers` joins in what another rank has asked for with `request`.

    Where `may_be_asked` holds, it first waits there before any other collective.
    """
    global _server
    outer, _server = _server, _Server(serve, may_be_asked)
    try:
        yield
    finally:
        _server = outer


def request(serve: Callable[..., None], *numbers: int) -> None:
    """Returns once every other rank has made the same request, or is about to call `serve` with its numbers."""
    _exchange_headers("a request", numbers, serve)


def proceed_together(state: str = "going on") -> None:
    """Returns when every rank is about to enter the same collective, where that is in doubt."""
    global _is_cautious
    if (_is_cautious or (_server and _server.may_be_asked())) and world.size() > 1:
        states = {theirs for (theirs,) in _exchange_headers("a trial", [tag_of(state)], _server and _server.serve)}
        if tag_of("failed") in states or len(states) > 1:
            _is_cautious = False
            raise AbandonedError


def _exchange_headers(label: str, numbers: Sequence[int], serve: Callable[..., None] | None) -> list[list[int]]:
    """Every exchange on the control group starts with this message of fixed size.

    So ranks that are out of step get an error that names both places, not garbage or an abort inside gloo.
    """
    header = [tag_of(label), len(numbers), *map(int, numbers), *[0] * (_HEADER_NUMBERS - len(numbers))]
    own = torch.tensor(header, device=CPU)
    while True:
        table = own.new_empty(world.size(), len(own))
        finish(_launch(all_gather, "control", CPU, list(table.unbind()), own))
        rows = table.tolist()
        asked = min((row for row in rows if row[0] == _REQUEST), default=None) if serve else None
        if serve is None or asked is None or asked == header:
            break
        serve(*asked[2 : 2 + asked[1]])
    if asked is None and any(row[0] != header[0] for row in rows):
        raise_out_of_step(label)
    return [row[2 : 2 + len(numbers)] for row in rows]


def _start(operation: Callable[..., Any], purpose: Purpose, device: torch.device, *arguments: Any) -> Collective:
    # On the control group, the ranks have just exchanged headers.
    if purpose != "control":
        proceed_together()
    return _launch(operation, purpose, device, *arguments)


def _launch(operation: Callable[..., Any], purpose: Purpose, device: torch.device, *arguments: Any) -> Collective:
    group = world.own_group(purpose, device)
    name = f"safedist {group.group_name}"
    number = now.collectives_entered[name] = now.collectives_entered.get(name, 0) + 1
    work = operation(*arguments, group=group, async_op=True)
    is_nccl = device.type == "cuda" and _NCCL_IS_WATCHED and dist.get_backend(group) == "nccl"
    now.latest = Collective(work, name, number, operation.__name__, is_nccl)
    return now.latest


@torch.no_grad()
def gather_shards(result: torch.Tensor, own: torch.Tensor, scratch: torch.Tensor | None) -> None:
    """The caller knows that every rank enters this now. With `scratch`, the back end needs no memory of its own."""
    if scratch is None:
        finish(_launch(_all_gather, "gradients", own.device, result, own))
    else:
        scratch.view(-1, len(own)).copy_(own)
        finish(_launch(dist.all_to_all_single, "gradients", own.device, result, scratch))


@torch.no_grad()
def sum_shards(result: torch.Tensor, own: torch.Tensor, scratch: torch.Tensor | None) -> None:
    """Gives each rank its shard of the sum, and is called as `gather_shards` is."""
    if scratch is None:
        finish(_launch(_reduce_scatter, "gradients", own.device, result, own))
    else:
        finish(_launch(dist.all_to_all_single, "gradients", own.device, scratch, own))
        torch.sum(scratch.view(-1, len(result)), 0, out=result)


def start_sum(tensor: torch.Tensor, purpose: Purpose) -> Collective:
    return _start(dist.all_reduce, purpose, tensor.device, tensor)


def finish(collective: Collective) -> None:
    now.latest = now.awaited = collective
    try:
        wait_for(collective.work.wait) if now.observer else collective.work.wait()
    except RuntimeError as error:
        if not is_lost_connection(error):
            raise
        raise PeerLostError(
            f"another rank ended while rank {now.rank} waited for it {now.describe()}.\n{now.details()}\n"
            "It failed, was killed, or left early. Every rank must call fit, evaluate and check, not rank 0 alone."
        ) from None
    # On a GPU, wait() only orders the streams, so the watchdog must go on looking at the work.
    if collective.is_nccl:
        now.on_device = collective
    if collective.is_nccl or collective.is_done():
        now.latest = now.awaited = None


def is_summed_by_gathering(tensor: torch.Tensor, ranks: int) -> bool:
    """gloo's all-reduce takes twice the round trips of its gather, and those are all that a small sum costs."""
    return tensor.is_cpu and ranks * tensor.numel() <= _MOST_NUMBERS_TO_GATHER


def sum_in_place(tensor: torch.Tensor, purpose: Purpose) -> torch.Tensor:
    if world.size() > 1 and is_summed_by_gathering(tensor, world.size()):
        tensor.copy_(gather_stacked(tensor, purpose).sum(0))
    elif world.size() > 1:
        finish(start_sum(tensor, purpose))
    return tensor


def gather_stacked(tensor: torch.Tensor, purpose: Purpose) -> torch.Tensor:
    """Each rank's tensor, all of one shape, along a new first dimension."""
    own = tensor.contiguous()
    stacked = own.new_empty(world.size(), *own.shape)
    finish(_start(all_gather, purpose, own.device, list(stacked.unbind()), own))
    return stacked


def broadcast_in_place(tensor: torch.Tensor, source: int, purpose: Purpose) -> None:
    finish(_start(dist.broadcast, purpose, tensor.device, tensor, source))


def gather_numbers(label: str, *numbers: int) -> list[list[int]]:
    """A few integers from each rank."""
    if world.size() == 1:
        return [list(numbers)]
    if _is_cautious:
        proceed_together()
    return _exchange_headers(label, numbers, _server and _server.serve)


def raise_out_of_step(label: str) -> NoReturn:
    places = gather_objects("a report", f"{label}, {now.describe()}\n{now.details()}".rstrip())
    raise SafedistError(
        f"the ranks have reached different collectives.\n{table_by_ranks(places)}\n"
        "Every rank must call evaluate, all_gather, all_sum and each batch-norm layer in the same order, with the same "
        "row shape and dtype. Call them outside the branch, with no rows if need be, or set batch_norm='local'."
    )


def barrier(label: str) -> None:
    gather_numbers(label)


def any_rank(label: str, *flags: bool) -> list[bool]:
    return [any(column) for column in zip(*gather_numbers(label, *flags), strict=True)]


def gather_number(label: str, number: int) -> list[int]:
    return [theirs for (theirs,) in gather_numbers(label, number)]


def is_equal_everywhere(label: str, number: int) -> bool:
    return len(set(gather_number(label, number))) == 1


def gather_objects(label: str, value: Value) -> list[Value]:
    """Each rank's value. Tensors inside arrive on the CPU."""
    if world.size() == 1:
        return [value]
    packed = _pack(value)
    lengths = gather_number(label, len(packed))
    padded = torch.nn.functional.pad(packed, (0, max(lengths) - len(packed)))
    return [_unpack(row[:length]) for row, length in zip(gather_stacked(padded, "control"), lengths, strict=True)]


def broadcast_object(label: str, value: Any, source: int = 0) -> Any:
    if world.size() == 1:
        return value
    packed = _pack(value if world.rank() == source else None)
    length = gather_number(label, len(packed))[source]
    received = packed if world.rank() == source else packed.new_empty(length)
    broadcast_in_place(received, source, "control")
    return value if world.rank() == source else _unpack(received)


def on_rank(label: str, action: Callable[[], Value], source: int = 0) -> Value:
    """Runs the action on one rank. Every rank gets its result, or raises its SafedistError."""
    outcome: Any = None
    if world.rank() == source:
        try:
            outcome = action()
        except SafedistError as error:
            outcome = error
    outcome = broadcast_object(label, outcome, source)
    if isinstance(outcome, SafedistError):
        raise outcome
    return outcome


def on_every_rank(label: str, action: Callable[[], Value]) -> Value:
    """Runs an action that does not communicate. If it raises a SafedistError anywhere, it does so everywhere."""
    try:
        result, problem = action(), None
    except SafedistError as error:
        problem = str(error)
    if problems := [text for text in gather_objects(label, problem) if text]:
        raise SafedistError(problems[0])
    return result


def copy_from_first_rank(tensors: Sequence[torch.Tensor], device: torch.device) -> None:
    if world.size() == 1:
        return
    # One on the meta device gets its values when its block is sharded.
    for tensor in (own for own in tensors if not own.is_meta):
        # Bytes travel whatever their dtype, and a dense copy whatever its strides.
        dense = tensor.detach().to(device).clone(memory_format=torch.contiguous_format)
        broadcast_in_place(bytes_of(dense), 0, "gradients")
        if world.rank() != 0 and not torch.equal(dense, tensor.to(device)):
            tensor.detach().copy_(dense)


def require_agreement(subject: str, facts: Mapping[str, Hashable], cure: str) -> None:
    """Raises on every rank, with the facts that differ. The facts travel only then."""
    if is_equal_everywhere(subject, tag_of(repr(sorted(facts.items())))):
        return
    views = gather_objects(subject, dict(facts))
    lines = []
    for name in dict.fromkeys(name for view in views for name in view):
        values = by_ranks([view.get(name, "absent") for view in views])
        if len(values) > 1:
            lines.append(f"  {name}: " + "; ".join(f"{value} on {ranks}" for ranks, value in values))
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"  and {len(lines) - _MOST_LINES} more"]
    if lines:
        raise SafedistError("\n".join([f"the ranks disagree on {subject}.", *lines, cure]))


def can_travel(value: Any) -> bool:
    try:
        _pack(value)
    except (pickle.PickleError, AttributeError, TypeError, RuntimeError):
        return False
    return True


def _pack(value: Any) -> torch.Tensor:
    stream = io.BytesIO()
    _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    return torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)


def _unpack(packed: torch.Tensor) -> Any:
    return pickle.loads(packed.numpy().data)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return NotImplemented
        # A tensor's own pickle holds the whole storage behind a view, and names the sender's device.
        # The strides must survive: a fused optimizer assumes that its state has those of the parameter.
        dense = value.detach().to("cpu", copy=True).resolve_conj().resolve_neg()
        raw = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
        return _rebuild_tensor, (raw, value.dtype, tuple(value.shape), dense.stride())


def _rebuild_tensor(raw: Any, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(raw).view(dtype).as_strided(shape, strides) if raw.size else torch.empty(shape, dtype=dtype)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view, if the tensor is contiguous."""
    # One element, or none, counts as contiguous at any stride, and `view` then refuses it.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
