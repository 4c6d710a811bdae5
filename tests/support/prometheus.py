"""Puts a past into a real Prometheus, through its remote write receiver."""

import struct
import urllib.request

STALE = struct.pack("<Q", 0x7FF0000000000002)  # the NaN with which Prometheus marks a series that a scrape has lost


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, content):
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _series(labels, samples):
    pairs = (_field(1, _field(1, name.encode()) + _field(2, value.encode())) for name, value in sorted(labels.items()))
    points = (
        _field(2, b"\x09" + (value if value is STALE else struct.pack("<d", value)) + b"\x10" + _varint(time * 1000))
        for time, value in samples
    )
    return _field(1, b"".join([*pairs, *points]))


def backfill(url, series):
    """Writes pairs of labels and samples. It goes half an hour at a time, as Prometheus refuses to go far back."""
    for slot in sorted({time // 1800 for _, samples in series for time, _ in samples}):
        parts = ((labels, [sample for sample in samples if sample[0] // 1800 == slot]) for labels, samples in series)
        request = b"".join(_series(labels, samples) for labels, samples in parts if samples)
        snappy = _varint(len(request)) + b"\xfc" + struct.pack("<I", len(request) - 1) + request  # one literal
        urllib.request.urlopen(f"{url}/api/v1/write", snappy).close()
