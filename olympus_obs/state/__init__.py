"""Where a run stands. Nothing here calls a hook, reads a file or talks to a rank."""
