"""The GPU backend: takes IR to cubins through Triton. No other package imports Triton."""
