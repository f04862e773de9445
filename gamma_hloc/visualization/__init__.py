"""Figures of matches and selected cells, and the HTML comparison report."""
