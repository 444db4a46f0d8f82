"""Where each case runs, whether it fits, and which cases take turns."""
