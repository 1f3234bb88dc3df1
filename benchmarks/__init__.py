"""One module for each page of figures in the docs. See docs/benchmarks.md."""
