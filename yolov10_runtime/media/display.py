"""Converts decoded video frames to BGR arrays as a player displays them."""

import re
from typing import Any

import numpy as np

from ..errors import ImageError
from .images import convert_to_bgr, validate_pixel_count
from .pixel_scaling import LEGACY_PIXEL_SCALING

_HDR_TRANSFERS = (16, 18)  # PQ and HLG, as numbered by ITU-T H.273
# Maps HDR reference white to white; the perceptual intent would darken it to about 60%.
_TONE_MAPPING = "out_transfer=bt709:out_primaries=bt709:intent=relative_colorimetric"


class DisplayConverter:
    """Applies one video stream's colour tags, sample aspect ratio and display matrix.

    Args:
        name: the source's name in error messages.
        sample_aspect_ratio: a stored pixel's width divided by its height.
        pixel_scaling: the version of the conversion from grey samples of more than 8 bits.
    """

    def __init__(self, name: str, sample_aspect_ratio: float, pixel_scaling: int) -> None:
        self._name, self._sample_aspect_ratio = name, sample_aspect_ratio
        self._pixel_scaling = pixel_scaling
        self._rotation: int | None = None
        self._matrix = np.eye(2)
        self._tone_mapping_graph: Any = None
        self._tone_mapping_input: tuple = ()

    def convert(self, frame: Any) -> np.ndarray:
        """Return an `av.VideoFrame` as upright (height, width, 3) uint8 BGR with square pixels."""
        import av

        width = max(round(frame.width * self._sample_aspect_ratio), 1)
        validate_pixel_count(frame.height, width, self._name)
        try:
            image = self._convert_samples(frame, width)
        except av.FFmpegError as error:
            raise ImageError(
                f"{self._name}: cannot convert pixel format {frame.format.name} with colour "
                f"matrix {frame.colorspace} to BGR ({error.strerror})"
            ) from None
        return np.ascontiguousarray(self._apply_display_matrix(image, frame))

    def _convert_samples(self, frame: Any, width: int) -> np.ndarray:
        if frame.color_trc in _HDR_TRANSFERS:
            frame = self._apply_tone_mapping(frame)
        # Thermal cameras record such formats.
        is_deep_grey = re.fullmatch(r"gray(9|1\d)[lb]e", frame.format.name)
        if is_deep_grey and self._pixel_scaling != LEGACY_PIXEL_SCALING:
            return convert_to_bgr(
                frame.to_ndarray(format="gray16le", width=width), self._pixel_scaling
            )
        return frame.to_ndarray(format="bgr24", width=width)

    def _apply_display_matrix(self, image: np.ndarray, frame: Any) -> np.ndarray:
        # `side_data` puts the frame in a reference cycle, so it is not read for every frame.
        if frame.rotation != self._rotation:
            self._rotation, data = frame.rotation, frame.side_data.get("DISPLAYMATRIX")
            matrix = np.eye(3) if data is None else np.frombuffer(data, np.int32).reshape(3, 3)
            self._matrix = matrix[:2, :2].astype(float)
        # The stored pixel (x, y) is displayed at (a x + c y, b x + d y).
        (a, b), (c, d) = self._matrix
        if abs(b) > abs(a):
            image, a, d = image.swapaxes(0, 1), c, b
        return image[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]

    def _apply_tone_mapping(self, frame: Any) -> Any:
        import av.filter

        # The filter takes seconds to compute its lookup table, so one graph serves every frame.
        properties = (frame.width, frame.height, frame.format.name)
        if properties != self._tone_mapping_input:
            graph = av.filter.Graph()
            graph.link_nodes(
                graph.add("buffer", "video_size={}x{}:pix_fmt={}:time_base=1".format(*properties)),
                graph.add("scale", _TONE_MAPPING),
                graph.add("format", "bgr24"),
                graph.add("buffersink"),
            ).configure()
            self._tone_mapping_graph, self._tone_mapping_input = graph, properties
        self._tone_mapping_graph.push(frame)
        return self._tone_mapping_graph.pull()
