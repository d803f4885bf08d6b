"""How large a user's data may be. Each limit is far above real use."""

MAX_FIELD = 1_000_000  # characters of an input, an answer or a message
MAX_ROW = 100_000_000  # characters of a row of text, or values of a Parquet row
MAX_PARQUET_ROW = 500_000_000  # bytes; it may embed a clip
MAX_DOCUMENT = 4_000_000_000  # bytes of a JSON file that has to be parsed whole
MAX_DEPTH = 100  # of lists and objects within one another

MAX_IMAGES = 256  # in one row
MAX_IMAGE_FILE = 1_000_000_000  # bytes
MAX_PIXELS = 80_000_000  # of an image, a mask or a frame
MAX_CLIP_FRAMES = 5_000_000  # two days, at 30 a second

MAX_POLYGONS = 10_000  # in one mask
MAX_OUTLINE = 5_000_000  # pixels along all of them
