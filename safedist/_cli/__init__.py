"""The `safedist` command."""
