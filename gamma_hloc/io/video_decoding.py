"""Video decoding with PyAV, and conversion of frames to upright 8-bit sRGB images."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import av
import cv2
import numpy as np
from av.video.reformatter import ColorTrc, VideoReformatter

from gamma_hloc.geometry.coordinates import ImageSize
from gamma_hloc.utils.errors import InputError

_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
_REFERENCE_WHITE_NITS = 203
_TONE_CURVE_KNEE = 0.5  # linear intensities below this value are not compressed


class VideoDecoder:
    """One pass over a video stream.

    A frame is identified by the index of its packet, which replaces `frame.pts`. Unlike timestamps, packet indices
    exist and are unique in every container, at any frame rate.
    """

    def __init__(self, container: "av.container.InputContainer", stream: "av.VideoStream") -> None:
        self._container, self._stream, self._reformatter = container, stream, VideoReformatter()
        stream.codec_context.thread_type = "AUTO"
        self._pixel_aspect_ratio = float(stream.sample_aspect_ratio or 1)
        self.declared_seconds = (
            float(stream.duration * stream.time_base) if stream.duration else (container.duration or 0) / av.time_base
        )
        self.estimated_frame_count = stream.frames or round(self.declared_seconds * float(stream.average_rate or 0))
        self.demuxed_seconds = 0.0
        self.has_errors = self._awaits_keyframe = False

    def decode(self, packet_indices: Container[int]) -> Iterator["av.VideoFrame"]:
        """Yield frames in presentation order. Each run of consecutive `packet_indices` must start at a keyframe."""
        is_decoding = False
        for index, packet in enumerate(self._demux()):
            if index in packet_indices:
                is_decoding, packet.pts, packet.dts = True, index, None
                yield from self._decode_packet(packet)
            elif is_decoding:
                is_decoding = False
                yield from self._decode_packet(None)
                self._stream.codec_context.flush_buffers()
        if is_decoding:
            yield from self._decode_packet(None)

    def _demux(self) -> Iterator["av.Packet"]:
        start_time = self._stream.start_time or 0
        try:
            for packet in self._container.demux(self._stream):
                if packet.pts is not None:
                    end_time = float((packet.pts + (packet.duration or 0) - start_time) * self._stream.time_base)
                    self.demuxed_seconds = max(self.demuxed_seconds, end_time)
                if packet.is_corrupt:
                    self.has_errors = self._awaits_keyframe = True
                elif packet.size:
                    yield packet
        except (av.InvalidDataError, av.EOFError):
            self.has_errors = True

    def _decode_packet(self, packet: "av.Packet | None") -> Iterator["av.VideoFrame"]:
        """`None` drains the decoder. An error propagates by prediction, so frames are dropped until a keyframe."""
        try:
            frames = self._stream.codec_context.decode(packet)
        except av.FFmpegError:
            frames, self.has_errors, self._awaits_keyframe = [], True, True
        for frame in frames:
            if frame.is_corrupt or frame.decode_error_flags:
                self.has_errors = self._awaits_keyframe = True
            elif frame.key_frame or not self._awaits_keyframe:
                self._awaits_keyframe = False
                yield frame

    def get_display_size(self, frame: "av.VideoFrame") -> ImageSize:
        """The size with square pixels, before rotation."""
        return ImageSize(round(frame.width * self._pixel_aspect_ratio), frame.height)

    def to_gray(self, frame: "av.VideoFrame", size: ImageSize) -> np.ndarray:
        """The luma as (H, W) uint8, without rotation or tone mapping."""
        return self._reformatter.reformat(frame, *size, "gray", interpolation="AREA").to_ndarray()

    def to_rgb(self, frame: "av.VideoFrame", size: ImageSize) -> np.ndarray:
        """Resize to `size`, then apply the display matrix. Returns (H, W, 3) uint8."""
        if frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67):
            pixels = tone_map(frame.to_ndarray(format="rgb48le"), frame.color_trc)
        else:
            pixels = frame.to_ndarray(format="rgb24")
        if frame.interlaced_frame:  # the two fields are exposed at different times
            pixels = pixels[::2]
        if ImageSize.from_array(pixels) != size:
            pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_CUBIC)
        return _apply_display_matrix(pixels, frame)


@contextmanager
def open_video(path: Path) -> Iterator[VideoDecoder]:
    """Open the main video stream. Audio, metadata and cover art are ignored."""
    try:
        # FFmpeg would parse the start of a relative name such as `12:30.mp4` as a protocol.
        container = av.open(str(path.absolute()))
    except OSError as error:
        raise InputError(f"cannot read video {path}: {error.strerror}") from error
    except av.FFmpegError as error:
        raise InputError(f"cannot read video {path}: not a video file, or truncated before its index") from error
    with container:
        stream = container.streams.best("video")
        if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
            raise InputError(f"cannot read video {path}: it has no video stream")
        if stream.codec_context is None:
            raise InputError(f"cannot read video {path}: FFmpeg has no decoder for its codec")
        yield VideoDecoder(container, stream)


def _apply_display_matrix(pixels: np.ndarray, frame: "av.VideoFrame") -> np.ndarray:
    """FFmpeg's display matrix maps the stored pixel (x, y) to (a x + c y, b x + d y)."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5]
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


@cache
def _make_linearization_table(transfer: int) -> np.ndarray:
    """Linear intensity of each 16-bit value by ITU-R BT.2100, with HDR reference white at 1."""
    signal = np.linspace(0, 1, 2**16)
    if transfer == ColorTrc.SMPTE2084:
        power = signal ** (1 / 78.84375)
        nits = 10_000 * (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
    else:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        nits = 1000 * scene**1.2  # the system gamma of a 1000-nit display, applied per channel
    return (nits / _REFERENCE_WHITE_NITS).astype(np.float32)


def tone_map(pixels: np.ndarray, transfer: int) -> np.ndarray:
    """Convert (H, W, 3) uint16 BT.2020 pixels with a PQ or HLG `transfer` function to 8-bit sRGB.

    The curve is the same for every frame, and compresses highlights without clipping them.
    """
    linear = cv2.transform(_make_linearization_table(transfer)[pixels], _BT2020_TO_BT709).clip(0)
    excess = np.maximum(linear - _TONE_CURVE_KNEE, 0)
    linear += excess / (1 + excess / (1 - _TONE_CURVE_KNEE)) - excess
    srgb = np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return cv2.convertScaleAbs(srgb, alpha=255)
