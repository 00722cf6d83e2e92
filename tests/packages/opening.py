import importlib.util
from pathlib import Path


def import_package(folder):
    """Afresh, and without a place in `sys.modules`."""
    path = Path(folder, "__init__.py")
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(path.parent.name, path))
    exec(compile(path.read_bytes(), path, "exec"), vars(module))  # The loader would leave a __pycache__.
    return module
