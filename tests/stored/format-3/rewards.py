
import zlib

def score(completion, row):
    return zlib.crc32(completion.encode()) / 2**32
