"""The `safedist` command: recipes, launching and export."""
