"""The options of cameras and mapping, validated on construction."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import pycolmap

from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.settings import make_unknown_name_error, require

CameraMode = Literal["auto", "shared", "separate", "per-folder"]
MapperKind = Literal["incremental", "global"]
CAMERA_MODELS = [name for name in pycolmap.CameraModelId.__members__ if name != "INVALID"]
# They name files, database ids or priors that this pipeline manages itself.
_MANAGED_SETTINGS = {
    "extract_colors",
    "fix_existing_frames",
    "init_image_id1",
    "init_image_id2",
    "load_all_images",
    "snapshot_frames_freq",
    "use_prior_position",
}


@dataclass(frozen=True, kw_only=True)
class MappingOptions:
    mapper: MapperKind = "incremental"
    cameras: CameraMode = "auto"  # which images share intrinsics
    camera_model: str | None = None  # COLMAP's name; None detects fisheye and equirectangular images
    camera_params: tuple[float, ...] = ()  # initial values, in the order of COLMAP's `camera_model`
    mapper_settings: Mapping[str, Any] = field(default_factory=dict)  # by dotted name in pycolmap's pipeline options
    poses: pycolmap.Reconstruction | None = None  # known cameras and poses, which are only triangulated

    def __post_init__(self) -> None:
        for kind, value, choices in (
            ("mapper", self.mapper, get_args(MapperKind)),
            ("camera mode", self.cameras, get_args(CameraMode)),
            ("camera model", self.camera_model or CAMERA_MODELS[0], CAMERA_MODELS),
        ):
            if value not in choices:
                raise make_unknown_name_error(kind, value, choices)
        require(
            self.poses is None or not (self.camera_model or self.camera_params),
            "--poses supplies the cameras, so it cannot be combined with --camera-model or --camera-params",
        )
        if self.camera_params:
            _check_camera_params(self.camera_model or "SIMPLE_RADIAL", self.camera_params)
        self.make_incremental_options()
        if self.mapper == "global":
            self.make_global_options()

    @property
    def estimates_principal_point(self) -> bool:
        """Whether the principal point is estimated where that helps: unless the user has configured the intrinsics."""
        return not self.camera_params and not any("refine_" in name for name in self.mapper_settings)

    def make_incremental_options(self, defaults: Mapping[str, Any] | None = None) -> Any:
        """Return `pycolmap.IncrementalPipelineOptions`. The user's settings take precedence over `defaults`."""
        options = pycolmap.IncrementalPipelineOptions(random_seed=0, extract_colors=False)
        _apply_settings(options, {**(defaults or {}), **(self.mapper_settings if self.mapper != "global" else {})})
        if self.mapper == "global":  # these options then configure the final bundle adjustment
            adjustment = self.make_global_options().mapper.bundle_adjustment
            for name in ("refine_focal_length", "refine_principal_point", "refine_extra_params"):
                setattr(options, f"ba_{name}", getattr(adjustment, name))
        require(options.check(), f"a mapper option is out of range: {dict(self.mapper_settings)}")
        return options

    def make_global_options(self) -> Any:
        """Return `pycolmap.GlobalPipelineOptions`."""
        options = pycolmap.GlobalPipelineOptions(random_seed=0)
        _apply_settings(options, self.mapper_settings)
        return options


def _check_camera_params(model_name: str, params: tuple[float, ...]) -> None:
    camera = pycolmap.Camera(model=model_name, width=1, height=1, params=params)
    require(
        camera.verify_params() and all(map(math.isfinite, params)),
        f"camera model {model_name} takes the parameters {camera.params_info}; got {list(params)}",
    )
    require(all(params[i] > 0 for i in camera.focal_length_idxs()), f"focal lengths must be positive: {list(params)}")


def flatten_settings(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaves of nested dictionaries, by dotted name."""
    settings: dict[str, Any] = {}
    for name, value in values.items():
        settings |= flatten_settings(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return settings


def _apply_settings(options: Any, settings: Mapping[str, Any]) -> None:
    """Set options by dotted name. A last component alone selects the outermost option of that name."""
    defaults = {
        name: value
        for name, value in flatten_settings(options.todict()).items()
        if isinstance(value, int | float) and name.rpartition(".")[2] not in _MANAGED_SETTINGS
    }
    short_names = {name.rpartition(".")[2]: name for name in sorted(defaults, key=lambda name: -name.count("."))}
    for name, value in settings.items():
        full_name = name if name in defaults else short_names.get(name.removeprefix("Mapper."))
        if full_name is None:
            raise make_unknown_name_error("mapper option", name, {*defaults, *short_names})
        expected_type = type(defaults[full_name])
        if not isinstance(value, int | float) or not abs(value) < 2**31 or expected_type(value) != value:
            raise InputError(f"mapper option {name!r} must be {expected_type.__name__}, got {value!r}")
        update: Any = expected_type(value)
        for key in reversed(full_name.split(".")):
            update = {key: update}
        options.mergedict(update)
