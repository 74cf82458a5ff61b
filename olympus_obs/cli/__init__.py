"""The command `olympus-obs`. It reads runs, and never imports torch."""
