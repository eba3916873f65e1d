"""The headers on the wire."""

from typing import Any

import msgpack
import zmq

VERSION = 1

# Plain ints: combining pyzmq's enum flags costs as much as sending a small frame.
NO_WAIT = int(zmq.DONTWAIT)
MORE_NO_WAIT = int(zmq.DONTWAIT | zmq.SNDMORE)


def unpack_header(frame: Any) -> dict[str, Any]:
    """Decodes a header, or raises ValueError. The caps stop a few bytes from claiming huge containers."""
    try:
        header = msgpack.unpackb(frame, max_array_len=1024, max_map_len=256)
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"the header is not usable msgpack ({type(error).__name__})") from None
    if type(header) is not dict:
        raise ValueError("the header is not a map")
    return header
