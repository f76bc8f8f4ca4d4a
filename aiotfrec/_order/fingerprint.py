"""What a state knows of its files, in a bounded size: names, sizes, and a little of their content."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

from .shares import cut

_FILE_GROUPS = 32  # Files are hashed in groups, so that a difference can be located.
_FIRST_DIGITS = 4  # of a group's sample digest, which are those of its first file alone


def fingerprint(names: Sequence[str], sizes: Sequence[int]) -> dict[str, Any]:
    return {"count": len(names), "bytes": sum(sizes), "names": _digests(names), "sizes": _digests(sizes)}


def check_files(saved: dict[str, Any], current: dict[str, Any], names: Sequence[str]) -> None:
    if saved["count"] != current["count"]:
        hint = "; to read a folder while files arrive in it, begin with aiotfrec.Follow(folder)"
        raise ValueError(
            f"the state is for {saved['count']} files, but the stream has {current['count']}"
            + hint * (current["count"] > saved["count"])
        )
    for aspect, word in (("names", "name (or place in the list)"), ("sizes", "size")):
        for number, group in enumerate(_groups(len(names))):
            if saved[aspect][number : number + 1] != [current[aspect][number]]:
                raise ValueError(
                    f"the state is for other files: the {word} of {_which(names, group)} differs "
                    f"({saved['bytes']} bytes in all then, {current['bytes']} now)"
                )


def sample_digests(samples: Sequence[bytes]) -> list[str]:
    """Describe the files' content, given the digest of the sample that each one's index has."""
    texts = [sample.hex() for sample in samples]
    firsts = [texts[group[0]][:_FIRST_DIGITS] for group in _groups(len(texts))]
    return [first + whole[:8] for first, whole in zip(firsts, _digests(texts), strict=True)]


def check_samples(saved: Sequence[str], current: Sequence[str], names: Sequence[str], skip: bool) -> None:
    """A few damaged files change most groups, so with `skip` the groups' first files stand for all files."""
    digits = slice(_FIRST_DIGITS if skip else None)
    found = zip(_groups(len(names)), saved, current, strict=False)
    check_content(((_which(names, group), old[digits], new[digits]) for group, old, new in found), skip)


def check_content(compared: Iterable[tuple[str, object, object]], skip: bool) -> None:
    """Refuse files that were written anew. Each has a name, what the state says, and what was found."""
    known = [(name, old == new) for name, old, new in compared if old is not None and new is not None]
    differing = [name for name, same in known if not same]
    if len(differing) > (len(known) // 2 if skip else 0):
        raise ValueError(
            f"the state is for other files: the content of {differing[0]} differs, as when a set is shuffled "
            "or written anew, so resuming would lose some records and repeat others; restore the old files, "
            "or start at an epoch with first_epoch. "
            + (
                "If it is only damage, delete the state's 'samples' and 'checksums'"
                if skip
                else 'If only a few files were damaged, pass on_corrupt="skip"'
            )
        )


def _digests(values: Sequence[object]) -> list[str]:
    texts = ("\0".join(map(str, values[group.start : group.stop])) for group in _groups(len(values)))
    return [hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=6).hexdigest() for text in texts]


def _which(names: Sequence[str], group: range) -> str:
    return names[group[0]] if len(group) == 1 else f"one of {names[group[0]]} to {names[group[-1]]}"


def _groups(count: int) -> list[range]:
    groups = min(count, _FILE_GROUPS)
    return [cut(count, groups, group, even=False) for group in range(groups)]
