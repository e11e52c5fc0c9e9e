"""The `safedist` command. Nothing here imports torch, so that help and mistakes in a recipe come at once."""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from safedist._cli.formats import require_format
from safedist._cli.launch import launcher, worker
from safedist._cli.launch.cluster import Cluster
from safedist._cli.recipe.loading import Recipe, load_recipe, load_run, shipped_recipes
from safedist._cli.recipe.parsing import OVERRIDE
from safedist._cli.recipe.tree import escaped
from safedist._runtime.notices import say
from safedist._wording import printable, suggestion
from safedist.errors import SafedistError

app = typer.Typer(
    help="Data-parallel PyTorch training: N processes give the result of one, or the job stops and names the cause.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _torchrun_flag(name: str, about: str, **limits: Any) -> Any:
    return typer.Option(f"--{name}", help=about, rich_help_panel="Several machines, as in torchrun", **limits)


RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or a name from `safedist recipes`.")]
Target = Annotated[str, typer.Argument(metavar="RECIPE|SCRIPT.py", help="A YAML file, a shipped name or a script.")]
Arguments = Annotated[
    list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Overrides, or after -- a script's arguments.")
]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a run.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Such as run.max_steps=100.")]
Nproc = Annotated[
    int | None, typer.Option("--nproc", min=1, help="Processes on this machine. Default: one for each GPU, else 1.")
]
Checkpoint = Annotated[str | None, typer.Option(metavar="best|PATH", help="Default: the last weights.")]
Ema = Annotated[bool, typer.Option("--ema", help="Use the averaged weights of a run with run.ema_decay.")]
Trust = Annotated[bool, typer.Option("--trust", help="Run any code that the run's recipe names, or its folder holds.")]


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"safedist {version('safedist')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def _spelling(flag: str) -> str:
    """torchrun's spellings: underscores, and its own name for --nproc."""
    return flag.replace("_", "-").replace("nproc-per-node", "nproc")


@app.command(context_settings={"token_normalize_func": _spelling})
def launch(
    context: typer.Context,
    target: Target,
    arguments: Arguments = None,
    nproc: Nproc = None,
    resume: Annotated[str | None, typer.Option(metavar="auto|PATH", help="auto: the newest in run.output_dir.")] = None,
    nnodes: Annotated[str, _torchrun_flag("nnodes", "The number of machines, or MIN:MAX.")] = "1",
    rdzv_backend: Annotated[
        str | None, _torchrun_flag("rdzv-backend", "c10d allows restarts. Default: static.")
    ] = None,
    rdzv_endpoint: Annotated[str | None, _torchrun_flag("rdzv-endpoint", "HOST:PORT, where the machines meet.")] = None,
    rdzv_id: Annotated[str | None, _torchrun_flag("rdzv-id", "The job's name, equal on all machines.")] = None,
    rdzv_conf: Annotated[str | None, _torchrun_flag("rdzv-conf", "Such as join_timeout=900.")] = None,
    node_rank: Annotated[int | None, _torchrun_flag("node-rank", "This machine's number (static).", min=0)] = None,
    master_addr: Annotated[str | None, _torchrun_flag("master-addr", "The address of machine 0 (static).")] = None,
    master_port: Annotated[int | None, _torchrun_flag("master-port", "Its port (static).", min=1, max=65535)] = None,
    local_addr: Annotated[str | None, _torchrun_flag("local-addr", "How the others reach this machine.")] = None,
    max_restarts: Annotated[int, _torchrun_flag("max-restarts", "Restarts after a failure.", min=0)] = 0,
    standalone: Annotated[bool, typer.Option("--standalone", hidden=True)] = False,
) -> None:
    """Train a recipe, or run a script, on one process or several."""
    cluster = Cluster(**{field.name: context.params[field.name] for field in fields(Cluster)})
    if target.endswith(".py"):
        command = _script(target, arguments or [])
        if resume:
            raise SafedistError('--resume is for recipes. In a script, call trainer.fit(resume="auto").')
        script = worker.Job(worker.__name__, "run_script", tuple(command))
        launcher.launch(script, launcher.count_processes(nproc, cluster=cluster), cluster)
        return
    recipe = load_recipe(target, arguments or [])
    if cluster.may_restart:
        if resume not in (None, "auto") or not recipe.values["run"].get("output_dir"):
            raise SafedistError(
                "a restart resumes from the newest checkpoint in run.output_dir. Set run.output_dir, and give no "
                "--resume PATH; run.init_from=PATH starts from other weights."
            )
        resume = "auto"
    launcher.launch(_job("train", recipe, resume), launcher.count_processes(nproc, _device(recipe), cluster), cluster)


@app.command()
def data(
    recipe: RecipeName,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Draw a few samples with their labels here.")] = None,
) -> None:
    """Show what is read from the data folder: its layout, splits and classes, and what is left out."""
    launcher.launch(_job("describe_data", load_recipe(recipe, overrides or []), as_json, out))


@app.command()
def check(
    target: Target,
    arguments: Arguments = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
    nproc: Annotated[
        int | None,
        typer.Option(min=1, help="With 2 or more, the split check runs too. Default: 2 for a script, else 1."),
    ] = None,
) -> None:
    """Show which loss trains which module, without training. Exits with 1 on a finding."""
    processes = nproc or 1 + target.endswith(".py")
    with _inspecting(target, arguments or [], processes) as (run, _, result_file):
        run("check", processes, as_json, result_file)


@app.command()
def verify(
    target: Target,
    arguments: Arguments = None,
    nproc: Annotated[int | None, typer.Option(min=2, help="Default: one for each GPU, and at least 2.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="The steps to compare.")] = 3,
) -> None:
    """Compare one process with several, in float64. Exits with 1 where they differ."""
    processes = nproc or max(launcher.count_devices(), 2)
    with _inspecting(target, arguments or [], processes) as (run, folder, result_file):
        run("record", 1, folder, steps)
        run("compare", processes, folder, steps, result_file)


@contextmanager
def _inspecting(target: str, arguments: list[str], processes: int) -> Iterator[tuple[Callable[..., None], Path, Path]]:
    """Gives a function that runs a job on the target, a folder, and the file of the result, which it then prints."""
    recipe = None if target.endswith(".py") else load_recipe(target, arguments)
    command = [] if recipe else _script(target, arguments)
    device = _device(recipe) if recipe else "auto"
    if device == "auto" and processes > 1 and launcher.lacks_devices(processes):
        say(f"Running on the CPU, since this machine has fewer GPUs than the {processes} processes.")
        os.environ["CUDA_VISIBLE_DEVICES"], device = "", "cpu"
    launcher.count_processes(processes, device)

    def run(function: str, ranks: int, *more: Any) -> None:
        if recipe:
            own = recipe.with_run(output_dir=escaped(name), device=device, trackers=[], profile=None)
            launcher.launch(_job("inspect", own, function, *more), ranks)
        else:
            # A script may join the ranks itself, so also one process gets torchrun's variables.
            job = worker.Job("safedist._cli.launch.inspection", "on_script", (function, command, *more))
            launcher.launch(job, ranks, may_run_here=False)

    with tempfile.TemporaryDirectory(prefix="safedist-inspection-") as name:
        result_file = Path(name, "result.json")
        yield run, Path(name), result_file
        if not result_file.exists():
            raise SafedistError(f"{target} caught the error that ended its fit, so there is no result.")
        result = json.loads(result_file.read_text())
    print(printable(result["text"]))
    raise typer.Exit(0 if result["same"] else 1)


@app.command("eval")
def evaluate(
    run: Run,
    overrides: Overrides = None,
    nproc: Nproc = None,
    checkpoint: Checkpoint = None,
    ema: Ema = False,
    trust: Trust = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write samples.csv and a report of the errors.")
    ] = None,
) -> None:
    """Score a run, and print the metrics as one line of JSON."""
    recipe = load_run(run, overrides or [], trust)
    if out:
        launcher.keep_all_threads()
    launcher.launch(
        _job("evaluate", recipe, run, checkpoint, ema, out), launcher.count_processes(nproc, _device(recipe))
    )


@app.command()
def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN", help="The folders of the runs.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Also draw their curves together.")] = None,
) -> None:
    """Show the settings in which runs differ, and their best and last scores."""
    from safedist._reporting.comparison import RunTable

    # In `compare --out runs/*`, the first run would be taken for the file.
    if out and (out.suffix not in (".html", ".htm") or os.path.isdir(out)):
        raise SafedistError(f"--out is {out}. Give the name of a file that ends in .html.")
    comparison = RunTable(runs)
    print(comparison)
    if out:
        comparison.write(out)
        say(f"The curves are in {out}")


@app.command()
def predict(
    run: Run,
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT", help="Files or folders, and any KEY=VALUE.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the results.")],
    checkpoint: Checkpoint = None,
    nproc: Annotated[int, typer.Option(min=1, help="Processes: one for each GPU, or for each core of a CPU.")] = 1,
    ema: Ema = False,
    trust: Trust = False,
) -> None:
    """Apply a run's model to new files. The results are the same for any --nproc."""
    overrides = [text for text in inputs if OVERRIDE.fullmatch(text) and not os.path.exists(text)]
    recipe, paths = load_run(run, overrides, trust), [Path(text) for text in inputs if text not in overrides]
    if not paths:
        raise SafedistError("there is nothing to predict. Give a file or a folder after RUN.")
    for path in paths:
        if not os.path.exists(path):
            raise SafedistError(f"there is no file or folder {path}.")
    launcher.keep_all_threads()
    job = _job("predict", recipe, run, checkpoint, ema, paths, out)
    launcher.launch(job, launcher.count_processes(nproc, _device(recipe)))


@app.command()
def export(
    run: Run,
    out: Annotated[Path, typer.Option(metavar="FILE.pt2|FILE.onnx", help="The file to write.")],
    overrides: Overrides = None,
    checkpoint: Checkpoint = None,
    ema: Ema = False,
    trust: Trust = False,
) -> None:
    """Write a run's model as a file that loads without safedist, and check it against the model."""
    require_format(out)
    recipe = load_run(run, overrides or [], trust).with_run(device="cpu", compile=False)
    launcher.launch(_job("export", recipe, run, checkpoint, ema, out))


@app.command()
def recipes(name: Annotated[str | None, typer.Argument(help="The recipe to print.")] = None) -> None:
    """List the shipped recipes, or print one."""
    shipped = shipped_recipes()
    if name is None:
        for each, path in shipped.items():
            about = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
            print(f"{each:{max(map(len, shipped))}}  {about}")
    elif found := shipped.get(name.removesuffix(".yaml")):
        print(found.read_text(encoding="utf-8"), end="")
    else:
        raise SafedistError(f"there is no shipped recipe {name}. {suggestion(name, shipped)}")


def _script(path: str, arguments: list[str]) -> list[str]:
    if not os.path.isfile(path):
        raise SafedistError(f"there is no script {path}.")
    return [path, *arguments]


def _job(function: str, *arguments: Any) -> worker.Job:
    return worker.Job("safedist._cli.recipe.jobs", function, arguments)


def _device(recipe: Recipe) -> object:
    return recipe.values["run"].get("device", "auto")


def main() -> None:
    worker.exit_on_signals()
    launcher.quieten_torch()
    try:
        app(prog_name="safedist")
    except SafedistError as error:
        sys.exit(f"SafedistError: {printable(str(error))}")
