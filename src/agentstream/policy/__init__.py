"""Permission decisions."""
