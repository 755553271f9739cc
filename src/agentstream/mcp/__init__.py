"""Model Context Protocol servers, in this process and outside it."""
