"""One module for each command, with its function `command` and its `EXAMPLES`."""
