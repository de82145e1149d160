"""Chooses the samples of one file that `dashboard.html` holds, and shortens the longest."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest

from xdapo.checkpoint.folder import path_of
from xdapo.monitor.dashboard import samples
from xdapo.monitor.dashboard.page import as_json
from xdapo.monitor.dashboard.reader import Row, RunReader

_TRAINING_SAMPLES = 100  # a step's responses are shortened until so many fit
_TRAINED_PER_OTHER = 3
_MIN_TEXT_BYTES = 600  # of one sample
_OTHER_BYTES = 400  # roughly what an opened sample takes beside its texts
_SAFE_FRACTION = 0.9  # of the room, since the size of a shortened text is only estimated


def excerpt(reader: RunReader, file: str, max_bytes: int) -> Row:
    """Returns the server's answers, by address, for as many of a file's samples as fit."""
    path = path_of(file)
    entries = samples.list_entries(reader.lines(path))
    if file.startswith("eval-"):
        wanted = len({(entry["set"], str(entry["problem_id"])) for entry in entries})
    else:
        wanted = min(len(entries), _TRAINING_SAMPLES)
    spare_bytes = _SAFE_FRACTION * (max_bytes - len(as_json(entries[:wanted])))
    text_bytes = max(int(spare_bytes / max(wanted, 1)) - _OTHER_BYTES, _MIN_TEXT_BYTES)
    answers, kept = {}, []
    for entry in _fair_order(entries):
        if not (sample := samples.sample(reader, file, entry["offset"])):
            continue  # the file has just been replaced
        address, sample = f"sample/0/{file}/{entry['offset']}", _shortened(sample, text_bytes)
        max_bytes -= len(as_json([address, sample, entry]))
        if max_bytes < 0:
            break
        answers[address] = sample
        kept.append(entry)
    kept.sort(key=lambda entry: entry["offset"])
    totals = Counter(entry["set"] for entry in entries)
    return answers | {f"samples/0/{file}": {"rows": kept, "total": len(entries), "totals": totals}}


def _fair_order(entries: list[Row]) -> Iterator[Row]:
    """Yields the entries so that any number of the first are a fair sample, mostly trained ones."""
    trained = _one_per_problem_first([entry for entry in entries if entry["fate"] == "trained"])
    others = _one_per_problem_first([entry for entry in entries if entry["fate"] != "trained"])
    turns = [trained[start::_TRAINED_PER_OTHER] for start in range(_TRAINED_PER_OTHER)]
    for turn in zip_longest(*turns, others):
        yield from filter(None, turn)


def _one_per_problem_first(entries: list[Row]) -> list[Row]:
    """Returns the entries in rounds: one response to each problem, then a second, and so on.

    Within a round the sets take turns, so that a large one does not crowd out a small one. Problems
    are shuffled by their id, so that all evaluations hold the same ones.
    """
    by_problem = sorted(entries, key=lambda entry: _shuffle_key(entry["problem_id"]))
    responses: Counter[tuple[str, str]] = Counter()
    problems: Counter[tuple[str, int]] = Counter()
    places = {}
    for entry in by_problem:
        responses[key := (entry["set"], str(entry["problem_id"]))] += 1
        problems[in_round := (entry["set"], responses[key])] += 1
        places[entry["offset"]] = responses[key], problems[in_round]
    return sorted(by_problem, key=lambda entry: places[entry["offset"]])


def _shuffle_key(problem_id: object) -> bytes:
    return hashlib.blake2b(ascii(problem_id).encode(), digest_size=8).digest()


def _shortened(sample: Row, max_bytes: int) -> Row:
    """Returns the sample with the middle of its long texts left out, if they exceed `max_bytes`."""
    key = "turns" if "turns" in sample else "stretches"
    plain = [
        name for name in ("problem", "gold", "answer", "error") if isinstance(sample[name], str)
    ]
    texts = [sample[name] for name in plain] + [piece["text"] for piece in sample[key]]
    sizes = [len(as_json(text)) for text in texts]
    if sum(sizes) <= max_bytes:
        return sample
    limit = _common_limit(sizes, max_bytes)
    pieces = [piece | {"text": _without_middle(piece["text"], limit)} for piece in sample[key]]
    cut = {name: _without_middle(sample[name], limit) for name in plain}
    return sample | cut | {key: pieces, "is_shortened": True}


def _common_limit(lengths: list[int], total: int) -> int:
    """Returns the length to which the longest texts must be cut for all to fit in `total`."""
    for done, length in enumerate(sorted(lengths)):
        if length > (share := total // (len(lengths) - done)):
            return share
        total -= length
    return max(lengths)


def _without_middle(text: str, max_bytes: int) -> str:
    if (size := len(as_json(text))) <= max_bytes:
        return text
    half = len(text) * max_bytes // size // 2
    gap = f"\n[… {len(text) - 2 * half:,} characters left out …]\n"
    return min(text, text[:half] + gap + text[len(text) - half :], key=len)
