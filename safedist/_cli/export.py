"""Writing a trainer's model as a file that runs without safedist, and comparing that file with the model."""

import inspect
import io
import json
import logging
import tempfile
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from safedist._cli.formats import require_format
from safedist._evaluation.model_state import eval_mode
from safedist._runtime import world
from safedist._runtime.activity import is_users, phase
from safedist._runtime.communication import on_rank
from safedist._runtime.drafts import UNFINISHED
from safedist._runtime.randomness import streams_preserved
from safedist.errors import SafedistError

Tensors = dict[str, Tensor]
Runner = Callable[..., Any]

# torch takes a batch of one for a constant. The checks use other sizes, to show one that is built in.
_TRACED_BATCH, _CHECKED_BATCHES = 2, (1, 3)
_TOLERANCE = 1e-3
# Rounding can tip a choice between two nearly equal candidates.
_SHARE_OF_UNORDERED_ROWS = 0.99
_CURE = "Its code must not branch on a tensor's values or on the batch size. An export_step can leave such code out."


class _Plain(nn.Module):
    """Takes and gives only tensors, so that the file names no class of ours or of the user's."""

    def __init__(self, model: nn.Module, step: Runner, keywords: Sequence[str]) -> None:
        super().__init__()
        # In a tuple, or a step that is the model itself would be saved twice.
        self.model, self._call = model, (step, keywords)

    def named_outputs(self, *inputs: Tensor) -> Tensors:
        step, keywords = self._call
        return dict(_flattened(step(**dict(zip(keywords, inputs, strict=True))) if keywords else step(*inputs)))

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        outputs = tuple(self.named_outputs(*inputs).values())
        return outputs[0] if len(outputs) == 1 else outputs


def export(trainer: Any, path: str | Path) -> str:
    """Writes the trainer's model as `.pt2` or `.onnx`, checks the file against it, and returns a description.

    Every rank must call it, and rank 0 writes. The model is traced on the CPU, and is left as it was.
    """
    out = Path(path).expanduser()
    require_format(out)
    if getattr(getattr(trainer, "config", None), "shard", None) == "model" and world.size() > 1:
        raise SafedistError(
            "with shard='model' no rank holds the whole model. Export from one process, after load_weights(RUN)."
        )

    def write() -> str:
        with world.pretending_to_be_alone(), streams_preserved(), eval_mode(trainer.model), _on_cpu(trainer.model):
            return _write(trainer, out)

    with phase("exporting"):
        return on_rank("the export", write)


@contextmanager
def _on_cpu(model: nn.Module) -> Iterator[None]:
    """Afterwards each tensor has its own memory again, which optimizers and captured graphs refer to."""
    moved = [(own, own.data) for own in (*model.parameters(), *model.buffers()) if own.device.type != "cpu"]
    try:
        for tensor, data in moved:
            tensor.data = data.cpu()
        yield
    finally:
        for tensor, data in moved:
            tensor.data = data


def _write(trainer: Any, out: Path) -> str:
    model, step = trainer.model, getattr(trainer, "export_step", None)
    example, by_keyword = _example(trainer, step or model.forward)
    plain = _Plain(model, step or model, list(example) if by_keyword else []).eval()
    batches = [_batch(example, size) for size in _CHECKED_BATCHES]
    failure = f"{type(model).__name__} cannot be exported"
    with torch.no_grad(), _staged(out) as draft:
        with _explained(f"{failure}, since it fails on the example input"):
            expected = [plain.named_outputs(*batch) for batch in batches]
        if not expected[0] or any(output.isnan().any() for output in expected[-1].values()):
            raise SafedistError(f"{failure}: for the example input it gives {'NaN' if expected[0] else 'no tensor'}.")
        with _explained(failure, _CURE):
            sizes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in example),)
            program = torch.export.export(plain, _batch(example, _TRACED_BATCH), dynamic_shapes=sizes)
        _require_any_batch_size(program, failure)
        _forget_origins(program)
        shapes = {"inputs": _shapes(example, None), "outputs": _shapes(expected[-1], expected[0])}
        metadata, is_onnx = _metadata(trainer) | shapes, out.suffix == ".onnx"
        with _explained(f"{failure} to {out.suffix}", "ONNX lacks some of torch's operators. Try .pt2." * is_onnx):
            run = (_write_onnx if is_onnx else _write_pt2)(program, draft, metadata)
            found = [run(*batch) for batch in batches]
        unordered: Collection[str] = getattr(trainer, "unordered_outputs", tuple)()
        gap = max(
            _compare(*results, unordered, failure) for results in zip(expected, found, _CHECKED_BATCHES, strict=True)
        )
    return (
        f"{out} takes {_listed(shapes['inputs'])}, and gives {_listed(shapes['outputs'])}.\n"
        f"At batch sizes {_CHECKED_BATCHES[0]} and {_CHECKED_BATCHES[1]}, it differs from the run's model by {gap:.1e} "
        "of the largest value."
    )


def _example(trainer: Any, function: Runner) -> tuple[Tensors, bool]:
    """The inputs by name, and whether the model takes them by keyword."""
    owner = type(trainer).__name__
    if not callable(getattr(trainer, "example_input", None)):
        raise SafedistError(
            f"{owner} has no method example_input. Add one that returns a batch as the model takes it, such as "
            "torch.rand(3, 3, 224, 224)."
        )
    given = trainer.example_input()
    if isinstance(given, Mapping):
        example = dict(given)
    else:
        parameters = inspect.signature(function).parameters.values()
        names = [parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL]
        inputs = given if isinstance(given, tuple | list) else [given]
        example = {(names[index:] or [f"input_{index}"])[0]: value for index, value in enumerate(inputs)}
    lengths = {len(value) if isinstance(value, Tensor) and value.ndim else 0 for value in example.values()}
    if len(lengths) != 1 or 0 in lengths:
        raise SafedistError(
            f"{owner}.example_input must return a tensor, or a tuple or mapping of tensors, whose first dimension is "
            "one batch. Pass the model's other arguments in an export_step."
        )
    return example, isinstance(given, Mapping)


def _batch(example: Tensors, size: int) -> tuple[Tensor, ...]:
    """Each size starts at another sample, so that a value which the trace has built in shows."""
    return tuple(value.detach().cpu()[torch.arange(size, 2 * size) % len(value)] for value in example.values())


def _flattened(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name or "output", value
    elif hasattr(value, "_asdict"):
        yield from _flattened(value._asdict(), name)
    elif isinstance(value, Mapping) or is_dataclass(value):
        for key, item in (value if isinstance(value, Mapping) else vars(value)).items():
            yield from _flattened(item, f"{name}_{key}" if name else str(key))
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _flattened(item, f"{name or 'output'}_{index}")
    elif value is not None:
        raise TypeError(f"{name or 'the output'} is a {type(value).__name__}. Return only tensors, from an export_step")


def _require_any_batch_size(program: torch.export.ExportedProgram, failure: str) -> None:
    first = program.graph.find_nodes(op="placeholder", target=program.graph_signature.user_inputs[0])[0]
    allowed = program.range_constraints[first.meta["val"].shape[0].node.expr]
    # A higher bound comes from the width of a kernel's indices.
    if allowed.upper < 2**16 - 1:
        raise SafedistError(f"{failure}: it would take batches of at most {allowed.upper}. {_CURE}")


def _forget_origins(program: torch.export.ExportedProgram) -> None:
    """The file would tell whoever gets it the paths and lines of the source."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            for name in ("stack_trace", "from_node"):
                node.meta.pop(name, None)


def _metadata(trainer: Any) -> dict[str, Any]:
    own = {"class_names": list(names)} if (names := getattr(trainer, "class_names", None)) is not None else {}
    try:
        return json.loads(json.dumps(own | dict(getattr(trainer, "export_metadata", dict)())))
    except (TypeError, ValueError) as error:
        owner = type(trainer).__name__
        raise SafedistError(f"{owner}.export_metadata must return a mapping that JSON can hold: {error}") from None


def _write_pt2(program: torch.export.ExportedProgram, path: Path, metadata: dict[str, Any]) -> Runner:
    # The example may be real data.
    program.example_inputs = None
    torch.export.save(program, path, extra_files={"metadata.json": json.dumps(metadata)})
    return torch.export.load(path).module()


def _write_onnx(program: torch.export.ExportedProgram, path: Path, metadata: dict[str, Any]) -> Runner:
    import onnxruntime

    inputs, outputs = metadata["inputs"], metadata["outputs"]
    attention = torch.ops.aten.scaled_dot_product_attention.default
    calls: list[Any] = program.graph.find_nodes(op="call_function", target=attention)
    # The converter knows attention only with a dimension for heads.
    if any(call.args[0].meta["val"].ndim != 4 for call in calls):
        program = program.run_decompositions({attention: torch.export.default_decompositions()[attention]})
    # ONNX has one set of names for inputs and outputs.
    names = [f"{name}_output" if name in inputs else name for name in outputs]
    converted = torch.onnx.export(program, input_names=list(inputs), output_names=names, dynamo=True, verbose=False)
    assert converted is not None
    converted.rename_axes({value.shape[0].value: "batch" for value in converted.model.graph.inputs})  # type: ignore
    # The converter notes where each node came from.
    graphs: list[Any] = [converted.model.graph, *converted.model.functions.values()]
    for graph in graphs:
        graph.metadata_props.clear()
        for node in graph.all_nodes():
            node.metadata_props.clear()
    metadata = metadata | {"outputs": dict(zip(names, outputs.values(), strict=True))}
    converted.model.metadata_props.update({name: json.dumps(value) for name, value in metadata.items()})
    converted.save(path)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(*batch: Tensor) -> list[Tensor]:
        feed = {name: value.numpy() for name, value in zip(inputs, batch, strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, feed)]

    return run


def _compare(expected: Tensors, found: Any, size: int, unordered: Collection[str], failure: str) -> float:
    """The largest difference, as a share of its output's largest value."""
    gaps = []
    for (name, wanted), got in zip(expected.items(), [found] if isinstance(found, Tensor) else found, strict=True):
        if got.shape != wanted.shape:
            problem = f"has the shape {list(got.shape)} in the file, and {list(wanted.shape)} in the model"
        else:
            gaps.append(_gap(wanted, got, name in unordered))
            if gaps[-1] <= (_TOLERANCE if wanted.is_floating_point() else 0):
                continue
            problem = f"differs from the model's by {gaps[-1]:.1e} of its largest value"
        raise SafedistError(
            f"{failure}: for a batch of {size}, `{name}` {problem}. Look for code that draws random numbers in eval "
            "mode, keeps state between calls, or depends on the batch size."
        )
    return max(gaps)


def _gap(wanted: Tensor, got: Tensor, is_unordered: bool) -> float:
    if not wanted.numel():
        return 0.0
    wanted, got = wanted.double(), got.double()
    if is_unordered:
        rows = (*wanted.shape[:2], -1)
        distances = torch.cdist(wanted.reshape(rows), got.reshape(rows), p=torch.inf)
        nearest = torch.cat([distances.amin(1), distances.amin(2)], dim=1)
        difference = nearest.quantile(_SHARE_OF_UNORDERED_ROWS, dim=1, interpolation="lower").max()
    else:
        difference = torch.where(wanted == got, 0, wanted - got).abs().max()
    return float(difference / wanted.nan_to_num(posinf=0, neginf=0).abs().max().clamp(min=1e-30))


def _shapes(tensors: Tensors, at_other_size: Tensors | None) -> dict[str, list[int | str]]:
    def shape(name: str, value: Tensor) -> list[int | str]:
        has_batch = at_other_size is None or at_other_size[name].shape[:1] != value.shape[:1]
        return ["N", *value.shape[1:]] if has_batch else [*value.shape]

    return {name: shape(name, value) for name, value in tensors.items()}


def _listed(shapes: dict[str, list[int | str]]) -> str:
    return ", ".join(f"{name} [{', '.join(map(str, shape))}]" for name, shape in shapes.items())


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """A path with the file's own name, since a large ONNX model refers by name to a second file with its weights."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=UNFINISHED, dir=out.parent) as folder:
            yield Path(folder, out.name)
            for file in sorted(Path(folder).iterdir(), key=lambda file: file.name == out.name):
                file.replace(out.with_name(file.name))
    except OSError as error:
        raise SafedistError(f"cannot write {out}: {error.strerror}. Give another --out.") from None


@contextmanager
def _explained(failure: str, cure: str = "") -> Iterator[None]:
    """Gives the cause and the user's line, in place of the pages that the exporters print."""
    disabled = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    except (SafedistError, OSError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if is_users(frame.filename) and frame.name in ("forward", "export_step")]
        place = "".join(traceback.format_list(own[-1:]))
        summary = " ".join(str(cause).strip().partition("\n\n")[0].split())[:500]
        raise SafedistError(f"{failure}: {type(cause).__name__}: {summary}\n{place}{cure}".rstrip()) from None
    finally:
        logging.disable(disabled)
