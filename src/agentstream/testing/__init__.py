"""Test agents with no key and no network."""
