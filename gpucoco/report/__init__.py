"""Self-contained HTML pages about an evaluation or a comparison. They need no server, and load nothing."""
