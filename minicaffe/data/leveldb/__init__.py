"""LevelDB's files, read and written here because its library has wheels for few systems.

A database is a folder. CURRENT names the manifest, which lists the tables; the newest writes are in logs.
"""

from minicaffe.data.leveldb.reader import Reader
from minicaffe.data.leveldb.writer import Writer

__all__ = ["Reader", "Writer"]
