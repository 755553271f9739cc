"""Batches on many machines. Temporal schedules the jobs, and PostgreSQL holds all that they say and spend."""
