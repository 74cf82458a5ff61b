"""The files of a run: write, rewind, read. Only `checkpoints` imports torch."""
