"""Options, settings files and the environment, resolved into one frozen value."""
