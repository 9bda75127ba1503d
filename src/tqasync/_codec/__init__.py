"""Encodes columns as the bytes of blobs, and decodes those bytes into batches.

A blob holds some consecutive rows of one write, field after field, with nothing between the
values and no header: the controller knows where each lies. A dense value is its elements in C
order; a ragged one likewise, with its ragged axis moved to the front; an object is UTF-8 if
it is a string, and otherwise MessagePack.
"""
