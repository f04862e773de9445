"""`gamma-hloc reconstruct`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gamma_hloc.cli.argument_types import parse_positive_int
from gamma_hloc.cli.camera_options import add_camera_arguments, create_mapping_options
from gamma_hloc.cli.job_options import add_job_arguments, create_job
from gamma_hloc.cli.matcher_options import create_matcher
from gamma_hloc.cli.pair_options import add_pair_arguments, create_pair_options
from gamma_hloc.utils.tables import format_table

HELP = "build a COLMAP model from images or a video"


def add_arguments(parser: ArgumentParser) -> None:
    add_job_arguments(parser)
    add_pair_arguments(parser)
    add_camera_arguments(parser, intrinsics=True)
    parser.add_argument(
        "--poses", type=Path, metavar="MODEL", help="keep this model's cameras and poses, and only triangulate"
    )
    parser.add_argument(
        "--max-frames", type=parse_positive_int, metavar="N", help="if IMAGES is a video, use at most N of its frames"
    )
    parser.add_argument(
        "--export",
        choices=["splat", "nerfstudio"],
        action="append",
        default=[],
        help="also write undistorted training data to DIR/splat or DIR/nerfstudio",
    )


def run(arguments: Namespace) -> None:
    from gamma_hloc.io.models import read_model

    poses = read_model(arguments.poses, apart_from=arguments.output) if arguments.poses else None
    options, pair_options = create_mapping_options(arguments, poses=poses), create_pair_options(arguments)
    job, matcher = create_job(arguments, ()), create_matcher(arguments)
    from gamma_hloc.sfm.statistics import compute_model_statistics
    from gamma_hloc.workflows.capture import reconstruct_capture
    from gamma_hloc.workflows.mapping import read_metrics
    from gamma_hloc.workflows.report import format_failures

    model = reconstruct_capture(
        job, matcher, options, pair_options, export_formats=arguments.export, max_frames=arguments.max_frames
    )
    metrics = read_metrics(arguments.output)
    print(format_table("model", {str(arguments.output / "sparse"): compute_model_statistics(model, metrics["images"])}))
    for entry in metrics["models"][1:]:
        print(f"Another model of {len(entry['images'])} images is in {arguments.output / entry['directory']}")
    reasons = {name: metrics["image_status"][name]["reason"] for name in metrics["failed"]}
    print(format_failures("not registered", reasons), end="")
    print(f"The report is {arguments.output / 'report.html'}")
    for export_format in arguments.export:
        print(f"The {export_format} export is in {arguments.output / export_format}")
