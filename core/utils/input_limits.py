"""Size limits for each input type. The manual's reference states each, which a test checks."""

_KB, _MB, _GB = 2**10, 2**20, 2**30

MAX_SENSOR_BYTES = 256 * _MB  # both on disk and decompressed
MAX_POINTS = 5_000_000
MAX_LOG_RETURNS = 1_000_000
MAX_IMAGE_SIDE = 8192
MAX_TENSOR_BYTES = _GB

MAX_BAG_MESSAGES = 5_000_000  # of the supported types, in one file
MAX_BAG_CHUNK_BYTES = _GB  # decompressed
MAX_BAG_COMPRESSION_RATIO = 1000  # of a bag that is compressed as a whole
MAX_FULLY_READ_BAG_BYTES = (
    256 * _MB
)  # of a larger bag, checksums are not verified and stamps are read per scene

MAX_INDEXED_BYTES = 16 * _GB  # a JSON table that is streamed into the index
MAX_LIST_BYTES = 64 * _MB  # an in-memory list of scenes, sensors, poses, timestamps or questions
MAX_LABEL_FILE_BYTES = 128 * _KB
MAX_CAMERA_FILE_BYTES = 16 * _KB
MAX_SETTINGS_BYTES = _MB

MAX_TABLE_BYTES = _GB  # both on disk and decompressed
MAX_ROWS = 10_000_000
MAX_COLUMNS = 16_384  # Excel's column limit
MAX_LINE_CHARACTERS = 1_000_000
MAX_WORKBOOK_CELLS = 30_000_000  # each takes 32 bytes of memory, even if it is empty


def format_size_limit(size_bytes: int) -> str:
    """Return `size_bytes` in binary units, as in "256 MB"."""
    for unit_bytes, unit_name in ((_GB, "GB"), (_MB, "MB")):
        if size_bytes >= unit_bytes:
            return f"{size_bytes / unit_bytes:g} {unit_name}"
    return f"{size_bytes / _KB:g} KB"
