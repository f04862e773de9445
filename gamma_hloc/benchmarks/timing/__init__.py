"""Time and memory of whole jobs and of single stages, beside other matchers."""
