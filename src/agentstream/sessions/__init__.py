"""Transcripts, and the stores that mirror them."""
