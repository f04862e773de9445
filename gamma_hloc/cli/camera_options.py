"""The arguments that configure the cameras and the mapper."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import TYPE_CHECKING, Any

from gamma_hloc.utils.settings import parse_assignment

if TYPE_CHECKING:
    from gamma_hloc.sfm.options import MappingOptions


def add_camera_arguments(parser: ArgumentParser, *, mapper: bool = True, intrinsics: bool = False) -> None:
    group = parser.add_argument_group("cameras and mapping" if mapper else "cameras")
    group.add_argument(
        "--cameras",
        choices=["auto", "shared", "separate", "per-folder"],
        default="auto",
        help="which images share intrinsics (default: %(default)s)",
    )
    if intrinsics:
        group.add_argument(
            "--camera-model",
            type=lambda text: text.strip().upper(),
            metavar="NAME",
            help="COLMAP's name, such as OPENCV, OPENCV_FISHEYE or EQUIRECTANGULAR (default: detected)",
        )
        group.add_argument(
            "--camera-params",
            type=_parse_camera_params,
            default=(),
            metavar="F,CX,...",
            help="initial parameters, in COLMAP's order",
        )
    if mapper:
        group.add_argument("--mapper", choices=["incremental", "global"], default="incremental")
    if mapper and intrinsics:
        group.add_argument(
            "--mapper-set",
            action="append",
            default=[],
            metavar="OPTION=VALUE",
            help="change one of COLMAP's mapper options, such as ba_refine_focal_length=false",
        )


def _parse_camera_params(text: str) -> tuple[float, ...]:
    """Split at commas, unless semicolons or bare spaces separate the numbers, so that a decimal comma is an error."""
    text = text.strip("[](),; \t\r\n")
    has_decimal_comma = re.search(r"\d,\d", text) and re.search(r";|\d\s+[-+.\d]", text)
    try:
        return tuple(map(float, re.split(r"[\s;]+" if has_decimal_comma else r"[\s,;]+", text)))
    except ValueError as error:
        raise ArgumentTypeError(f"expected comma-separated numbers with decimal points, got {text!r}") from error


def create_mapping_options(arguments: Namespace, **options: Any) -> "MappingOptions":
    """Return the options of a parser that has the `intrinsics` arguments."""
    from gamma_hloc.sfm.options import MappingOptions, flatten_settings

    settings = (flatten_settings(parse_assignment(line)) for line in getattr(arguments, "mapper_set", ()))
    return MappingOptions(
        mapper=getattr(arguments, "mapper", "incremental"),
        cameras=arguments.cameras,
        camera_model=arguments.camera_model,
        camera_params=arguments.camera_params,
        mapper_settings={name: value for setting in settings for name, value in setting.items()},
        **options,
    )
