"""Starting ranks through torchrun, passing signals on to them, and showing one report when they fail."""

import atexit
import logging
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType

import psutil

from safedist._cli.attempt import WORKER_MODULE, Attempt, Outcome, outcome_of_exit
from safedist._cli.cluster import Cluster
from safedist._cli.worker import Job, import_quickly, perform
from safedist._runtime.failures import REPORT_FOLDER_VARIABLE, exit_now
from safedist._runtime.signals import INTERRUPTED_STATUS, STOP_SIGNALS
from safedist._wording import printable
from safedist.errors import SafedistError

_TICK = 0.1
_SECONDS_TO_CLOSE = 2.0
ONE_MACHINE = Cluster()
# LOGLEVEL is torchrun's own variable, for those who want its log.
_QUIET = "LOGLEVEL" not in os.environ


def quieten_torch() -> None:
    """Keeps c10d from printing a C++ stack for each lost connection. torch reads this when it is imported."""
    if _QUIET:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")


def count_processes(wanted: int | None, device: object = "cpu", least: int = 1) -> int:
    """`wanted`, or one for each GPU."""
    if wanted == 1 or (wanted and device == "cpu"):
        return wanted
    # Another launcher has made this process a rank already.
    if wanted is None and {"LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys():
        return 1
    gpus = import_quickly("torch").cuda.device_count()
    processes = wanted or max(gpus, least)
    if processes > gpus > 0 and device != "cpu":
        raise SafedistError(
            f"{processes} processes need {processes} GPUs, and this machine has {gpus}. "
            "Lower --nproc, or set run.device=cpu."
        )
    return processes


def launch(job: Job, processes: int = 1, cluster: Cluster = ONE_MACHINE) -> None:
    """Returns if every rank has finished the job, and exits if not."""
    if processes == 1 and not cluster.has_other_machines and not cluster.may_restart:
        perform(job)
        return
    if sys.platform != "linux":
        raise SafedistError("several processes need Linux. Use --nproc 1.")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(len(os.sched_getaffinity(0)) // processes, 1)))
    if _QUIET:
        logging.disable()
    import_quickly("torch.distributed.run")
    scratch = tempfile.TemporaryDirectory(prefix="safedist-", ignore_cleanup_errors=True)
    with scratch as name, cluster.torchrun_flags() as flags:
        folder = Path(name)
        (folder / "reports").mkdir()
        (folder / "job").write_bytes(pickle.dumps(tuple(job)))
        os.environ[REPORT_FOLDER_VARIABLE] = str(folder / "reports")
        flags += [f"--nproc-per-node={processes}", f"--log-dir={folder / 'logs'}"]
        agent = _Agent([*flags, "-m", WORKER_MODULE, str(os.getpid()), str(folder / "job")])
        if cluster.has_other_machines:
            _say(f"Meeting the other machines at {cluster.address}")
        status = _Supervisor(agent, folder / "reports", processes, cluster).watch()
        del os.environ[REPORT_FOLDER_VARIABLE]
        if status:
            # The agent's thread may be blocked inside torch, where the interpreter's clean-up would abort.
            atexit.register(exit_now, status)
            raise SystemExit(status)


class _Agent(threading.Thread):
    """torchrun. Off the main thread it installs no signal handlers, and so never hurries ranks that are saving."""

    def __init__(self, arguments: list[str]) -> None:
        from torch.distributed import run

        super().__init__(name="safedist-torchrun", daemon=True)
        self._run_agent, self._arguments = run.run, run.parse_args(arguments)
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            self._run_agent(self._arguments)
        except Exception as error:
            self.error = error


class _Supervisor:
    def __init__(self, agent: _Agent, report_folder: Path, processes: int, cluster: Cluster) -> None:
        self._agent, self._report_folder, self._cluster = agent, report_folder, cluster
        self._processes = processes
        self._signals: list[int] = []
        self._known: set[psutil.Process] = set()

    def watch(self) -> int:
        """Runs the agent to its end, or to a signal. Gives the launcher's exit status."""
        for number in STOP_SIGNALS:
            signal.signal(number, self._note)
        self._agent.start()
        last = Outcome(0)
        while outcome := self._follow(Attempt(self._report_folder, self._processes), is_restart=last.status != 0):
            last = outcome
            if last.report:
                _say(last.report)
            if self._signals:
                return last.status
            if last.status and not self._cluster.may_restart:
                # The agent tells the other machines, but would wait a minute for one that is gone.
                self._agent.join(_SECONDS_TO_CLOSE)
                return last.status
        if self._signals and (last.status or self._agent.is_alive()):
            return INTERRUPTED_STATUS
        error = self._agent.error
        if error and not (last.status and hasattr(error, "failures")):
            last = self._outcome_of(error)
            _say(last.report)
        return last.status

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._signals.append(number)

    def _follow(self, attempt: Attempt, is_restart: bool) -> Outcome | None:
        """Follows the next start of the ranks to its end. Gives None if there is none."""
        while not attempt.find_ranks(self._known):
            if self._signals or not self._agent.is_alive():
                return None
            time.sleep(_TICK / 4)
        if is_restart:
            _say("The ranks are starting again.")
        passed_on = 0
        while not attempt.is_over:
            time.sleep(_TICK)
            attempt.find_ranks(self._known)
            attempt.end_if_failed()
            for number in self._signals[passed_on:]:
                passed_on += 1
                self._pass_on(number, attempt, is_first=passed_on == 1)
        return attempt.outcome(interrupted=bool(self._signals))

    def _pass_on(self, number: int, attempt: Attempt, is_first: bool) -> None:
        if number == signal.SIGINT and not is_first:
            attempt.kill()
            return
        if is_first:
            _say("Stopping after this step." + " Press Ctrl-C again to stop at once." * (number == signal.SIGINT))
        # A rank takes a second SIGINT as an order to die, and Slurm may have sent it the first.
        attempt.send(signal.SIGUSR1 if number == signal.SIGUSR1 else signal.SIGTERM)

    def _outcome_of(self, error: Exception) -> Outcome:
        """For a failure that no rank was seen to have."""
        if failures := getattr(error, "failures", None):
            rank, failure = min(failures.items(), key=lambda item: item[1].timestamp)
            return outcome_of_exit(rank, failure.exitcode)
        cause = f"{error.__cause__ or error}".partition("\n")[0] or type(error).__name__
        if not self._cluster.has_other_machines:
            return Outcome(1, f"SafedistError: torchrun could not start the ranks: {cause}")
        return Outcome(
            1,
            f"SafedistError: the machines could not meet at {self._cluster.address}: {cause}\n"
            "Start the same command on every machine, and check that each can reach that address.",
        )


def _say(text: str) -> None:
    # The terminal may have closed.
    with suppress(OSError):
        print(printable(text), file=sys.stderr, flush=True)
