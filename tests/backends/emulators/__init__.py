"""Strict CPU stand-ins for libraries whose hardware the tests do not have. They are not the hardware.

Each takes the vendor's real parameters, rejects what the vendor rejects, and has its known quirks. They are written
from the vendors' source and documents, and import nothing from attnhub. Where the vendor leaves a result undefined
they give NaN, and where its kernel would read outside a tensor they raise.
"""
