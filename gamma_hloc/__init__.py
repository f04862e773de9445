"""GamMa, a light semi-dense image matcher.

`gamma_hloc_hook.pth` imports this package at interpreter start-up, so the public names are imported lazily.
"""

# pycolmap exports its own zlib symbols. If it loads the system's libz, the dynamic linker mixes the two versions, and
# the next compression, such as Numba's when it compiles, aborts the process. This import loads libz first.
import zlib  # noqa: F401

__version__ = "0.1.0"
__all__ = [
    "CONFS",
    "InputError",
    "LocalizationResult",
    "Localizer",
    "Matcher",
    "MatcherConfig",
    "Matches",
    "draw_matches",
]

TYPE_CHECKING = False  # importing `typing` would cost every start a few milliseconds
if TYPE_CHECKING:
    from gamma_hloc.confs import CONFS, MatcherConfig
    from gamma_hloc.geometry.matches import Matches
    from gamma_hloc.matching.matcher import Matcher
    from gamma_hloc.utils.errors import InputError
    from gamma_hloc.visualization.matches import draw_matches
    from gamma_hloc.workflows.localizer import LocalizationResult, Localizer
else:
    _EXPORT_MODULES = {
        "CONFS": "confs",
        "MatcherConfig": "confs",
        "InputError": "utils.errors",
        "Matcher": "matching.matcher",
        "Matches": "geometry.matches",
        "draw_matches": "visualization.matches",
        "Localizer": "workflows.localizer",
        "LocalizationResult": "workflows.localizer",
    }

    def __getattr__(name: str) -> object:
        if name not in _EXPORT_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(__import__(f"{__name__}.{_EXPORT_MODULES[name]}", fromlist=[name]), name)
