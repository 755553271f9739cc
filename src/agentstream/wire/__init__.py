"""Frames, the control protocol and command-line flags. Nothing here does I/O."""
