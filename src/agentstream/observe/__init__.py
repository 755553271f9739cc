"""Reading, summarising and showing runs."""
