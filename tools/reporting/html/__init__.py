"""The report as a page with plots."""
