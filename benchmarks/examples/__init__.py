"""The kernels of `examples/llm` beside their peers. Each module has the `CASES` of one."""
