"""Running torchrun's agent: passing signals on to its ranks, and showing one report when they fail."""

import signal
import threading
import time
from pathlib import Path
from types import FrameType

import psutil

from safedist._cli.attempt import Attempt, Outcome, outcome_of_exit
from safedist._cli.cluster import Cluster
from safedist._runtime.notices import say
from safedist._runtime.signals import INTERRUPTED_STATUS, STOP_SIGNALS

_TICK = 0.1
_SECONDS_TO_CLOSE = 2.0


class Agent(threading.Thread):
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


class Supervisor:
    def __init__(self, agent: Agent, report_folder: Path, processes: int, cluster: Cluster) -> None:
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
                say(last.report)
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
            say(last.report)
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
            say("The ranks are starting again.")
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
            say("Stopping after this step." + " Press Ctrl-C again to stop at once." * (number == signal.SIGINT))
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
