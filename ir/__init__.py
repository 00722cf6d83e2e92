"""The IR that every stage shares, its analyses, diagnostics and launch plans."""
