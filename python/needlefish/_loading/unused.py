"""Tells the stored tensors that a model has no use for from layers that its config leaves out."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from needlefish._files.header import Header
from needlefish._loading.skeleton import Skeleton

# Draft layers predict further tokens (MTP). They have a name of their own, or follow the last
# layer and are counted by a setting.
_DRAFT_NAME = re.compile(r"(^|\.)mtp(_\w+)?\.")

_CACHE_SCALE = re.compile(r"(^|\.)(q|k|v|kv|prob|prob_output)_(scale|zero_point)$")
_EARLY_CACHE_SCALE = re.compile(r"(^|\.)[qkv]_proj\.output_(scale|zero_point)$")
_COMPUTED_BUFFER = re.compile(r"(^|\.)(rotary_emb\.inv_freq|position_ids)$")
_NUMBER = re.compile(r"(?<=\.)[0-9]{1,9}(?=\.)")

# By the number of each entry in a list of modules: the rest of each tensor's name, and its header.
_Entries = dict[int, dict[str, Header]]


def is_cache_scale(name: str) -> bool:
    return _CACHE_SCALE.search(name) is not None


def is_early_cache_scale(name: str) -> bool:
    """Whether it has a cache scale's old name. The config may claim it for a layer's outputs."""
    return _EARLY_CACHE_SCALE.search(name) is not None


def is_expected(skeleton: Skeleton, name: str) -> bool:
    """Whether checkpoints are known to hold this tensor, which the model does not load."""
    is_known = _DRAFT_NAME.search(name) or _COMPUTED_BUFFER.search(name)
    return is_known is not None or skeleton.is_unused(name)


def find_extra_layers(
    skeleton: Skeleton, headers: Collection[Header]
) -> tuple[list[Header], list[Header]]:
    """The tensors of numbered layers after the model's last: those of drafts, and the surplus."""
    lists: dict[str, _Entries] = defaultdict(lambda: defaultdict(dict))
    for header in headers:
        for match in _NUMBER.finditer(header.name):
            path, rest = header.name[: match.start()], header.name[match.end() :]
            lists[path][int(match[0])][rest] = header
    drafts: list[Header] = []
    surplus: list[Header] = []
    for entries in lists.values():
        numbers = sorted(entries, reverse=True)
        last = next((n for n in numbers if _is_loaded(skeleton, entries[n].values())), None)
        if last is None or last == numbers[0]:
            continue
        usual = {_module(rest) for n in numbers if n <= last for rest in entries[n]}
        for place, number in enumerate(numbers[: numbers.index(last)]):
            entry = entries[number]
            # A draft layer also has modules of its own, which mix in the next token.
            is_unusual = any(_module(rest) not in usual for rest in entry)
            if place < skeleton.draft_count() and is_unusual:
                drafts += entry.values()
            else:
                surplus += entry.values()
    return drafts, [
        header
        for header in dict.fromkeys(surplus)
        if not (is_expected(skeleton, header.name) or is_cache_scale(header.name))
    ]


def _is_loaded(skeleton: Skeleton, headers: Iterable[Header]) -> bool:
    return any(
        skeleton.targets(name)[0]
        for header in headers
        for name in (header.name, f"{_module(header.name)}.weight")
    )


def _module(name: str) -> str:
    return name.rpartition(".")[0]
