"""Extraction of sharp, evenly spaced frames from a video.

The first pass measures every frame and checkpoints the measurements. The second decodes only the groups of pictures
that hold selected frames. Neither keeps frames in memory.
"""

import hashlib
import logging
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock
from PIL import Image
from tqdm import tqdm

from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.io.files import write_atomically
from gamma_hloc.io.frame_selection import ANALYSIS_LONG_SIDE, MotionTracker, select_frames
from gamma_hloc.io.images import VIDEO_SUFFIXES
from gamma_hloc.io.video_decoding import VideoDecoder, open_video
from gamma_hloc.utils.errors import InputError
from gamma_hloc.utils.settings import require

logger = logging.getLogger(__name__)
_STATE_NAME = ".frames.npz"
_CHECKPOINT_SECONDS = 10.0
_JPEG_QUALITY = 95
_FRAME_RECORD = np.dtype(
    [("packet", "i8"), ("keyframe_packet", "i8"), ("motion", "f8"), ("sharpness", "f8"), ("is_reference", "?")]
)


@dataclass
class _ExtractionState:
    video_digest: str
    records: np.ndarray = field(default_factory=lambda: np.zeros(0, _FRAME_RECORD))  # in presentation order
    size: ImageSize | None = None  # of the first frame; a stream that changes resolution is resized to it
    is_analyzed: bool = False
    names: list[str] = field(default_factory=list)  # the files that extraction may replace or delete

    @classmethod
    def read(cls, path: Path) -> "_ExtractionState":
        try:
            with np.load(path) as file:
                size, names = ImageSize(*file["size"].tolist()), file["names"].tolist()
                return cls(file["video_digest"].item(), file["records"], size, bool(file["is_analyzed"]), names)
        except (ValueError, KeyError, EOFError, BadZipFile) as error:
            raise InputError(f"{path} is damaged; delete it and the extracted frames, then run again") from error

    def write(self, path: Path) -> None:
        with write_atomically(path) as temporary, temporary.open("wb") as file:
            np.savez(file, **vars(self))


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES and not path.is_dir()


def extract_frames(
    video_path: Path | str, output_directory: Path | str, *, max_frames: int | None = None, overwrite: bool = False
) -> list[str]:
    """Write sharp frames, spaced by parallax, as upright JPEG files of one size. Returns their names in order.

    An interrupted call resumes. Frames of another video in `output_directory` are replaced only with `overwrite`, and
    files that this function did not write are never changed.
    """
    video_path, output_directory = Path(video_path), Path(output_directory)
    require(max_frames is None or max_frames >= 2, f"max_frames must be at least 2, got {max_frames}")
    with open_video(video_path):
        video_digest = _compute_video_digest(video_path)
    output_directory.mkdir(parents=True, exist_ok=True)
    state_path = output_directory / _STATE_NAME
    with FileLock(state_path.with_suffix(".lock")):
        state = _ExtractionState.read(state_path) if state_path.exists() else _ExtractionState(video_digest)
        if state.video_digest != video_digest:
            require(
                overwrite or not state.names,
                f"{output_directory} holds frames of another video than {video_path}; "
                "give --overwrite, or another output directory",
            )
            _delete_files(output_directory, set(state.names))
            state = _ExtractionState(video_digest)
        if not state.is_analyzed:
            _analyze_video(video_path, state, state_path)
        indices = select_frames(state.records["motion"], state.records["sharpness"], max_frames)
        require(bool(indices), f"every frame of video {video_path} is blank or damaged")
        require(len(indices) >= 2, f"the camera does not move in video {video_path}, so it has only one distinct view")
        digit_count = max(6, len(str(len(state.records))))
        records = {f"frame_{index:0{digit_count}d}.jpg": state.records[index] for index in indices}
        _register_names(state, list(records), state_path)
        missing = {name: record for name, record in records.items() if not (output_directory / name).exists()}
        if missing:
            _write_frames(video_path, missing, state, output_directory)
        return [name for name in records if (output_directory / name).exists()]


def _compute_video_digest(path: Path, block_count: int = 64, block_bytes: int = 2**16) -> str:
    """A digest of the file size and of evenly spaced blocks, so that a rerun does not read gigabytes."""
    file_bytes = path.stat().st_size
    digest = hashlib.sha256(str(file_bytes).encode())
    with path.open("rb") as file:
        for offset in np.linspace(0, max(0, file_bytes - block_bytes), block_count, dtype=np.int64):
            file.seek(offset)
            digest.update(file.read(block_bytes))
    return digest.hexdigest()


def _delete_files(directory: Path, names: set[str]) -> None:
    for path in directory.glob("frame_*.jpg"):
        if path.name in names:
            path.unlink()


def _register_names(state: _ExtractionState, names: list[str], state_path: Path) -> None:
    """Record `names` before their files are written, and delete the frames that are no longer selected."""
    if names == state.names:
        return
    for name in sorted(set(names) - set(state.names)):
        if (path := state_path.parent / name).exists():
            raise InputError(f"{path} exists and was not written by gamma-hloc; choose another output directory")
    _delete_files(state_path.parent, set(state.names) - set(names))
    state.names = names
    state.write(state_path)


def _analyze_video(video_path: Path, state: _ExtractionState, state_path: Path) -> None:
    """Measure the remaining frames. The tracker restarts at the last reference frame of the checkpoint."""
    references = np.flatnonzero(state.records["is_reference"])
    records = state.records[: references[-1]].tolist() if len(references) else []
    resume_packet, keyframe_packet, motion, *_ = state.records[references[-1]] if len(references) else (None, 0, 0.0)
    tracker, checkpoint_time = MotionTracker(float(motion)), time.monotonic()

    def write_checkpoint() -> None:
        if len(records) > len(state.records) or state.is_analyzed:
            state.records = np.array(records, _FRAME_RECORD)
            state.write(state_path)

    with (
        open_video(video_path) as decoder,
        tqdm(desc="Analyzing video", total=decoder.estimated_frame_count, initial=len(records), unit="frame") as bar,
    ):
        try:
            for frame in decoder.decode(range(keyframe_packet, sys.maxsize)):
                if resume_packet not in (None, frame.pts):
                    continue
                resume_packet, keyframe_packet = None, frame.pts if frame.key_frame else keyframe_packet
                state.size = state.size or decoder.get_display_size(frame)
                gray = decoder.to_gray(frame, state.size.scaled(min(1, ANALYSIS_LONG_SIDE / max(state.size))))
                records.append((frame.pts, keyframe_packet, *tracker.update(gray)))
                bar.update()
                if time.monotonic() - checkpoint_time > _CHECKPOINT_SECONDS:
                    write_checkpoint()
                    checkpoint_time = time.monotonic()
            require(bool(records), f"cannot read video {video_path}: no frame can be decoded")
            state.is_analyzed, bar.total = True, bar.n
        finally:
            write_checkpoint()
    _warn_about_damage(video_path, decoder)


def _warn_about_damage(video_path: Path, decoder: VideoDecoder) -> None:
    if 0 < decoder.demuxed_seconds < 0.95 * decoder.declared_seconds - 0.2:
        logger.warning(
            "Video %s is truncated: using its first %.1f s of %.1f s",
            video_path,
            decoder.demuxed_seconds,
            decoder.declared_seconds,
        )
    elif decoder.has_errors:
        logger.warning("Video %s is damaged: using the frames that decode without errors", video_path)


def _write_frames(video_path: Path, records: dict[str, np.void], state: _ExtractionState, directory: Path) -> None:
    assert state.size is not None
    names = {int(record["packet"]): name for name, record in records.items()}
    packet_indices = {i for record in records.values() for i in range(record["keyframe_packet"], record["packet"] + 1)}
    with open_video(video_path) as decoder, tqdm(desc="Writing frames", total=len(names), unit="frame") as bar:
        for frame in decoder.decode(packet_indices):
            if name := names.pop(frame.pts, None):
                with write_atomically(directory / name) as temporary:
                    Image.fromarray(decoder.to_rgb(frame, state.size)).save(temporary, "JPEG", quality=_JPEG_QUALITY)
                bar.update()
            if not names:
                return
    logger.warning("Video %s is damaged: cannot decode %s", video_path, ", ".join(names.values()))
