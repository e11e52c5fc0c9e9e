"""Where the `safedist` command starts."""

import os
import sys


def main() -> None:
    _restart_with_hash_seed()
    # `python -m` lets the working folder hide any module, and it may be a stranger's run. A recipe adds it if it may.
    if sys.path[0] == os.getcwd() and not sys.flags.safe_path:
        del sys.path[0]
    from safedist._cli import commands

    commands.main()


def _restart_with_hash_seed() -> None:
    """Gives sets of text the order that the launcher's ranks have. Python reads the variable only as it starts."""
    started_as = sys.orig_argv[-len(sys.argv) :]
    is_command = os.path.basename(started_as[0]) == "safedist" and started_as[1:] == sys.argv[1:]
    # Not inside a debugger or another program, which would start over too.
    is_fresh = sys.gettrace() is None and "torch" not in sys.modules
    if is_command and is_fresh and os.name == "posix" and not os.environ.get("PYTHONHASHSEED"):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONHASHSEED": "0"})


if __name__ == "__main__":
    main()
