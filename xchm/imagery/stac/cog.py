"""Read windows of one band's file, block by block.

Plain tiled GeoTIFFs go through tifffile, which is faster; GDAL takes JPEG 2000 and the rest.
Both get their bytes from `Access`, so neither sees a token or a failed request.
"""

import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import numpy as np
import tifffile
from cachetools import LRUCache, cached

from xchm.core.grid import Frame
from xchm.core.remote import TransferError
from xchm.core.windows import Window, cuts, window_shape
from xchm.imagery.stac.access import Access, AssetFile

_HEADERS_KEPT = 4096
_BLOCK_BYTES_KEPT = 48 * 2**20
_LARGEST_BLOCK = 4096**2
_PIXEL_IS_AREA, _USER_DEFINED = 1, 32767  # These are GeoTIFF codes.

# A decoder keeps its file's parsed header alive, so files of one layout share one.
_decoders: dict[int, Callable[..., Any]] = {}

# rasterio changes GDAL's global table of handlers whenever it opens or closes a file object.
_registering = threading.Lock()


@cached(
    LRUCache(_HEADERS_KEPT),
    key=lambda access, href, *_: (access.nonce, href),
    condition=threading.Condition(),
)
def open_band_file(access: Access, href: str, crs: str | None, stated: Frame | None) -> BandFile:
    """Open a file. The item's ``crs`` and ``stated`` grid are used if the file has none."""
    size = access.size(href)
    file: Any = AssetFile(access, href, size)
    if file.read(2) in (b"II", b"MM"):
        file.seek(0)
        with tifffile.TiffFile(file, name="asset.tif") as tiff:
            if frame := _plain_frame(tiff.pages.first):
                return _TiledTiff(access, href, size, tiff.pages.first, frame)
    return _GdalFile(access, href, size, crs, stated)


def _plain_frame(page: Any) -> Frame | None:
    """Give the grid of a tiled, north-up GeoTIFF of one band, or None for any other file."""
    keys = page.geotiff_tags or {}
    code = int(keys.get("ProjectedCSTypeGeoKey", _USER_DEFINED))
    plain = (
        page.is_tiled
        and len(page.shape) == 2
        and page.tilelength * page.tilewidth <= _LARGEST_BLOCK
        and code != _USER_DEFINED
        and keys.get("GTRasterTypeGeoKey") == _PIXEL_IS_AREA
        and len(keys.get("ModelTiepoint", ())) == 6
        and min(keys.get("ModelPixelScale", (0, 0))[:2]) > 0
    )
    if not plain:
        return None
    (column, row, _, x, y, _), (width, height, _) = keys["ModelTiepoint"], keys["ModelPixelScale"]
    return Frame(f"EPSG:{code}", x - column * width, y + row * height, width, height, page.shape)


class BandFile(ABC):
    """An open file of one band, which is decoded block by block."""

    frame: Frame
    block_shape: tuple[int, int]
    dtype: np.dtype
    nodata: float | None

    def __init__(self, access: Access, href: str, size: int) -> None:
        self.access, self.href, self.size = access, href, size

    @property
    @abstractmethod
    def block_bytes(self) -> float:
        """Give the typical size of a stored block."""

    @abstractmethod
    def decode(self, i: int, j: int) -> np.ndarray:
        """Decode one block. It may be padded past the edge of the file."""

    def read(self, window: Window) -> np.ndarray:
        """Read a window. The result may be a read-only view of a cached block."""
        rows, columns = (
            cuts(np.arange(0, span.stop + step, step), span)
            for span, step in zip(window, self.block_shape, strict=True)
        )
        if len(rows) == len(columns) == 1:
            return _block(self, rows[0][0], columns[0][0])[rows[0][1], columns[0][1]]
        values = np.empty(window_shape(window), self.dtype)
        for row, column in product(rows, columns):
            values[row[2], column[2]] = _block(self, row[0], column[0])[row[1], column[1]]
        return values


@cached(LRUCache(_BLOCK_BYTES_KEPT, lambda block: block.nbytes), condition=threading.Condition())
def _block(raster: BandFile, i: int, j: int) -> np.ndarray:
    block = raster.decode(i, j)
    block.flags.writeable = False
    return block


class _TiledTiff(BandFile):
    """A plain tiled GeoTIFF, which tifffile decodes."""

    def __init__(self, access: Access, href: str, size: int, page: Any, frame: Frame) -> None:
        super().__init__(access, href, size)
        self.frame, self.dtype = frame, page.dtype
        self.block_shape = page.tilelength, page.tilewidth
        self.nodata = float(page.tags["GDAL_NODATA"].value) if "GDAL_NODATA" in page.tags else None
        self._starts = np.reshape(page.dataoffsets, page.chunked)
        self._lengths = np.reshape(page.databytecounts, page.chunked)
        self._decode = _decoders.setdefault(page.hash, page.decode)
        self._tables = page.jpegtables
        if (self._starts + self._lengths).max() > size:
            raise TransferError("the file is cut short")

    @property
    def block_bytes(self) -> float:
        return float(np.quantile(self._lengths, 0.75))

    def decode(self, i: int, j: int) -> np.ndarray:
        start, length = int(self._starts[i, j]), int(self._lengths[i, j])
        if not length:  # A sparse file leaves empty blocks out.
            return np.full(self.block_shape, self.nodata or 0, self.dtype)
        content = self.access.part(self.href, start, start + length)
        index = i * self._starts.shape[1] + j
        return self._decode(content, index, jpegtables=self._tables)[0][0, :, :, 0]


class _GdalFile(BandFile):
    """A JPEG 2000 file or any other TIFF, which GDAL decodes."""

    def __init__(
        self, access: Access, href: str, size: int, crs: str | None, stated: Frame | None
    ) -> None:
        super().__init__(access, href, size)
        # The filter stays, as one that is undone would not be safe between threads.
        warnings.filterwarnings("ignore", "Dataset has no geotransform", module="rasterio")
        with self._opened() as file:
            t, crs = file.transform, file.crs.to_string() if file.crs else crs
            if t.is_identity and stated and stated.shape == file.shape:
                t = stated.grid().transform
            if file.count != 1 or not crs or t.b or t.d or t.a <= 0 or t.e >= 0:
                raise TransferError("it is not one north-up band with a CRS")
            self.frame = Frame(crs, t.c, t.f, t.a, -t.e, file.shape)
            self.dtype, self.nodata = np.dtype(file.dtypes[0]), file.nodata
            rows, columns = file.block_shapes[0]
            self.block_shape = (rows, columns) if 128 <= rows == columns <= 2048 else (512, 2048)

    @property
    def block_bytes(self) -> float:
        return self.size * min(float(np.prod(self.block_shape) / np.prod(self.frame.shape)), 1)

    def decode(self, i: int, j: int) -> np.ndarray:
        window = [
            (index * step, min((index + 1) * step, size))
            for index, step, size in zip((i, j), self.block_shape, self.frame.shape, strict=True)
        ]
        with self._opened() as file:
            return file.read(1, window=tuple(window))

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        import rasterio

        faults: list[Exception] = []

        def opener(name: str, mode: str = "rb") -> AssetFile:
            if name != "asset":
                raise FileNotFoundError(name)
            return _ErrorKeepingFile(self.access, self.href, self.size, faults)

        head = opener("asset").read(2)  # Fetched before the lock is taken.
        driver = "GTiff" if head in (b"II", b"MM") else "JP2OpenJPEG"
        # Tiles already fill the cores, and the opener is registered for this thread alone.
        with rasterio.Env(GDAL_NUM_THREADS=1, GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR"):
            try:
                with _registering:
                    file = rasterio.open("asset", driver=driver, opener=opener)
                try:
                    yield file
                finally:
                    with _registering:
                        file.close()
            finally:
                if faults:
                    raise faults[0]


class _ErrorKeepingFile(AssetFile):
    """A file that keeps its errors for later, because an exception can't pass through GDAL."""

    def __init__(self, access: Access, href: str, size: int, faults: list[Exception]) -> None:
        super().__init__(access, href, size)
        self._faults = faults

    def readinto(self, buffer: Any) -> int:
        try:
            return 0 if self._faults else super().readinto(buffer)
        except Exception as error:
            self._faults.append(error)
            return 0
