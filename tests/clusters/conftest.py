from tests.cli.harness import project, start

__all__ = ["project", "start"]
