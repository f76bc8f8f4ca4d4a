"""Sound and damaged files, with where the damage is and what TensorFlow reads from each."""

import hashlib
import multiprocessing
import resource
import signal
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import crc32c
import tensorflow as tf

from parsers import describe
from sampler import Sampler
from specs import Json

MEMORY_CAP_BYTES = 8 << 30


@dataclass
class FramingCase:
    name: str
    content: bytes
    written: Sequence[bytes]
    compression: str = ""
    isolated: bool = False


def checksum(data: bytes) -> bytes:
    crc = crc32c.crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def header(length: int) -> bytes:
    encoded = struct.pack("<Q", length)
    return encoded + checksum(encoded)


def framed(*records: bytes) -> bytes:
    return b"".join(header(len(r)) + r + checksum(r) for r in records)


def gzipped(data: bytes, flags: int = 0, optional_fields: bytes = b"") -> bytes:
    head = struct.pack("<3sBIBB", b"\x1f\x8b\x08", flags, 0, 0, 255) + optional_fields
    trailer = struct.pack("<II", zlib.crc32(data), len(data))
    return head + zlib.compress(data)[2:-4] + trailer


def inflate(content: bytes, compression: str) -> tuple[bytes, bool]:
    """Return all that can be decompressed, and whether the container is sound."""
    if not compression:
        return content, True
    window_bits = 31 if compression == "GZIP" else 15
    stream, member = bytearray(), None
    for position in range(len(content)):
        if member is None or (member.eof and compression == "GZIP"):
            member = zlib.decompressobj(window_bits)
        try:
            stream += member.decompress(content[position : position + 1])
        except zlib.error:
            return bytes(stream), False
    return bytes(stream), member is None or (member.eof and not member.unused_data)


def first_damage(stream: bytes, *, sound: bool) -> Json | None:
    index = offset = 0
    problem = None
    while offset < len(stream):
        length = int.from_bytes(stream[offset : offset + 8], "little")
        start, end = offset + 12, offset + 12 + length
        if start <= len(stream) and stream[offset:start] != header(length):
            problem = "length_crc"
        elif end + 4 > len(stream):
            problem = "truncated"
        elif stream[end : end + 4] != checksum(stream[start:end]):
            problem = "data_crc"
        if problem:
            break
        index, offset = index + 1, end + 4
    problem = problem if sound else "compression"
    return {"record": index, "offset": offset, "kind": problem} if problem else None


def framing_cases(rng: Sampler) -> Iterator[FramingCase]:
    def compressible(size: int) -> bytes:
        return bytes(rng.choices(rng.randbytes(8), k=size))

    records = [compressible(rng.randint(40, 200)) for _ in range(rng.randint(7, 10))]
    victim = rng.randint(2, len(records) - 4)
    before, after = records[:victim], records[victim + 1 :]
    plain, start = framed(*records), len(framed(*before))
    payload, footer = start + 12, start + 12 + len(records[victim])
    in_payload = rng.randrange(payload + 1, footer)
    gz, deflated = gzipped(plain), zlib.compress(plain)

    def flip(data: bytes, position: int) -> bytes:
        changed = bytearray(data)
        changed[position] ^= 1 << rng.randrange(8)
        return bytes(changed)

    def zeroed(begin: int, end: int) -> bytes:
        return plain[:begin] + bytes(end - begin) + plain[end:]

    for name, content in {
        "plain": plain,
        "truncated_at_boundary": plain[:start],
        "truncated_in_length": plain[: start + rng.randint(1, 7)],
        "truncated_in_length_crc": plain[: start + rng.randint(8, 11)],
        "truncated_after_header": plain[:payload],
        "truncated_in_payload": plain[:in_payload],
        "truncated_before_footer": plain[:footer],
        "truncated_in_footer": plain[: footer + rng.randint(1, 3)],
        "truncated_in_first_header": plain[: rng.randint(1, 11)],
        "flip_in_length": flip(plain, start + rng.randrange(8)),
        "flip_in_first_length": flip(plain, 0),
        "flip_in_length_crc": flip(plain, start + rng.randrange(8, 12)),
        "flip_in_payload": flip(plain, in_payload),
        "flip_in_data_crc": flip(plain, footer + rng.randrange(4)),
        "flip_in_two_records": flip(flip(plain, in_payload), -1),
        "hole_from_header": zeroed(start, footer + 30),
        "hole_from_payload": zeroed(payload + 5, footer + 30),
        "trailing_zeros": plain + bytes(rng.randint(16, 512)),
        "trailing_zeros_short": plain + bytes(rng.randint(1, 11)),
        "garbage_between_records": plain[:start] + rng.randbytes(21) + plain[start:],
        "truncated_then_appended": plain[:in_payload] + framed(*after),
        "gzip_read_as_plain": gz,
    }.items():
        yield FramingCase(name, content, records)

    named = b"\x06\x00AB\x02\x00xy" + rng.key().encode() + b"\0"
    head, tail = plain[:start], plain[start:]
    writer = zlib.compressobj(wbits=31)
    unfinished = writer.compress(head) + writer.flush(zlib.Z_SYNC_FLUSH)
    for name, content in {
        "gzip": gz,
        "gzip_multi_member": gzipped(head) + gzipped(tail),
        "gzip_member_ends_mid_record": gzipped(plain[:footer]) + gzipped(plain[footer:]),
        "gzip_empty_member_between": gzipped(head) + gzipped(b"") + gzipped(tail),
        "gzip_empty_member_first": gzipped(b"") + gz,
        "gzip_fname_fextra": gzipped(plain, 0x04 | 0x08, named),
        "gzip_empty": gzipped(b""),
        "gzip_zero_byte_file": b"",
        "gzip_trailing_zeros": gz + bytes(rng.randint(16, 512)),
        "gzip_trailing_garbage": gz + rng.key().encode(),
        "gzip_truncated_in_header": gz[: rng.randint(2, 9)],
        "gzip_truncated_mid_stream": gz[: len(gz) * rng.randint(40, 70) // 100],
        "gzip_truncated_in_trailer": gz[: -rng.randint(1, 7)],
        "gzip_truncated_in_second_member": gzipped(head) + gzipped(tail)[:10],
        "gzip_flushed_but_unfinished": unfinished,
        "gzip_flip_mid_stream": flip(gz, len(gz) * rng.randint(40, 70) // 100),
        "gzip_flip_in_trailer_crc": flip(gz, -rng.randint(5, 8)),
        "gzip_of_flipped_payload": gzipped(flip(plain, in_payload)),
        "gzip_of_truncated_payload": gzipped(plain[:in_payload]),
        "gzip_of_truncated_after_header": gzipped(plain[:payload]),
        "plain_read_as_gzip": plain,
        "zlib_read_as_gzip": deflated,
    }.items():
        yield FramingCase(name, content, records, "GZIP")
    for name, content in {
        "zlib": deflated,
        "zlib_empty": zlib.compress(b""),
        "zlib_two_streams": zlib.compress(head) + zlib.compress(tail),
        "zlib_truncated_in_trailer": deflated[: -rng.randint(1, 3)],
        "zlib_flip_in_checksum": flip(deflated, -rng.randint(1, 4)),
        "gzip_read_as_zlib": gz,
    }.items():
        yield FramingCase(name, content, records, "ZLIB")
    large = [rng.randbytes(100) * rng.randint(300, 500) for _ in range(20)]
    large_gz = gzipped(framed(*large))
    yield FramingCase("gzip_large", large_gz, large, "GZIP")
    yield FramingCase("gzip_large_flip_in_trailer", flip(large_gz, -5), large, "GZIP")

    nested = [*before, framed(*(rng.randbytes(20) for _ in range(3))), *after]
    sound_files: dict[str, list[bytes]] = {
        "empty_file": [],
        "zero_length_records": [b"", *before, b"", b"", *after, b""],
        "nested_tfrecord": nested,
        "two_files_concatenated": records + before,
    }
    for length in (0x8B1F, 0x088B1F, 0x9C78, 0x0178):
        lookalike = (rng.randbytes(64) * length)[:length]
        sound_files[f"plain_with_magic_length_{length:#x}"] = [lookalike, *after]
    for name, written in sound_files.items():
        yield FramingCase(name, framed(*written), written)
    yield FramingCase("nested_flip_in_length", flip(framed(*nested), start), nested)
    for name, length in {"2_40": 2**40, "2_63": 2**63, "max": 2**64 - 1}.items():
        content = head + header(length) + plain[payload:]
        yield FramingCase(f"huge_length_{name}", content, records, isolated=True)


def digest(record: bytes) -> str:
    return hashlib.sha256(record).hexdigest()


def tf_read(path: Path, compression: str) -> Iterator[Json]:
    """Yield one event per record that TensorFlow reads, then one for any error."""
    options = tf.data.Options()
    options.autotune.enabled = False  # Prefetching would race a crash with its output.
    dataset = tf.data.TFRecordDataset(str(path), compression).with_options(options)
    try:
        for record in dataset:
            yield {"record": digest(record.numpy())}
    except (tf.errors.OpError, MemoryError) as error:
        yield {"error": describe(error).replace(str(path), path.name)}


def send_capped_read(path: Path, compression: str, pipe: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))
    signal.alarm(60)
    for event in tf_read(path, compression):
        pipe.send(event)


def tf_read_isolated(path: Path, compression: str) -> Iterator[Json]:
    """Like tf_read, but in a child process that may run out of memory or crash."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=send_capped_read, args=(path, compression, sender))
    child.start()
    sender.close()
    try:
        while True:
            yield receiver.recv()
    except EOFError:
        child.join()
    if child.exitcode and child.exitcode > 0:
        raise RuntimeError(f"the reader of {path.name} failed")
    if child.exitcode:
        yield {"error": f"Crash: {signal.Signals(-child.exitcode).name}"}


def framing_rows(seed: int, out: Path) -> Iterator[Json]:
    for case in framing_cases(Sampler(f"{seed}:framing")):
        # One extension for all, so that a name never gives the compression away.
        path = out / "framing" / f"{case.name}.tfrecord"
        path.write_bytes(case.content)
        read = tf_read_isolated if case.isolated else tf_read
        events = list(read(path, case.compression))
        stream, sound = inflate(case.content, case.compression)
        yield {
            "name": case.name,
            "file": path.relative_to(out).as_posix(),
            "compression": case.compression,
            "records": [event["record"] for event in events if "record" in event],
            "error": events[-1].get("error") if events else None,
            "damage": first_damage(stream, sound=sound),
            "intact": [digest(r) for r in case.written if framed(r) in stream],
        }
