"""Registers GamMa with hloc, without editing hloc. docs/hloc.md explains how.

`gamma_hloc_hook.pth` calls `install` whenever Python starts, so imports here are lazy.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import CodeType
    from typing import Any


def install() -> None:
    if os.environ.get("GAMMA_HLOC_HOOK") != "0" and Finder not in sys.meta_path:
        sys.meta_path.insert(0, Finder)


class Finder:
    @staticmethod
    def find_spec(name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in ("hloc.match_dense", "hloc.matchers.gamma"):
            return None
        from importlib.machinery import PathFinder, SourceFileLoader
        from importlib.util import spec_from_file_location

        if name == "hloc.matchers.gamma":
            return spec_from_file_location(name, os.path.join(os.path.dirname(__file__), "adapters", "hloc_model.py"))

        class Loader(SourceFileLoader):
            def get_code(self, fullname: str) -> "CodeType":  # used by both `import` and `python -m`
                return _compile_with_registration(self.get_data(self.path), self.path)

        spec = PathFinder.find_spec(name, path)
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = Loader(name, spec.loader.path)
        return spec


def _compile_with_registration(source: bytes, path: str) -> "CodeType":
    """Compile hloc's module with a call to `register` inserted before its `__main__` block."""
    import ast

    module = ast.parse(source, path)
    guards = (
        i for i, node in enumerate(module.body) if isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)
    )
    call = ast.parse("__import__('gamma_hloc.hook').hook.register(globals())").body[0]
    module.body.insert(next(guards, len(module.body)), call)
    return compile(module, path, "exec", dont_inherit=True)


def register(namespace: "dict[str, Any]") -> None:
    """Never raises: hloc's own confs must work even if registration fails."""
    try:
        from gamma_hloc.adapters.hloc_dense import patch_match_dense

        patch_match_dense(namespace)
    except Exception as error:
        print(f"gamma-hloc: not registered with this version of hloc: {error!r}", file=sys.stderr)
