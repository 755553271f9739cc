"""The Messages API: requests, streams, retries and prices."""
