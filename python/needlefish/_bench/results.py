"""What a benchmark found, and its JSON form."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

_VERSION = 2
_LONGEST_CAUSE = 200


@dataclass(frozen=True)
class PeerResult:
    name: str
    microseconds: float
    includes_quantizing: bool | None  # Whether the time covers quantising x. None if x stays float.
    error: float  # Against the product of x itself, and not of its codes.
    correct: bool
    cold: bool


@dataclass(frozen=True)
class Result:
    """One layer at one M, or the sum of a model's layers."""

    model: str
    layer: str
    m: int
    microseconds: float
    dense_microseconds: float
    bytes: int  # The size of the packed weight, x and y.
    operations: int
    error: float
    correct: bool
    dense_correct: bool
    cold: bool  # False for a weight too small for its copies to flush the caches.
    n: int | None = None
    k: int | None = None
    configuration: str | None = None
    peers: list[PeerResult] = field(default_factory=list)

    @property
    def best_peer(self) -> PeerResult | None:
        right = (peer for peer in self.peers if peer.correct)
        return min(right, key=lambda peer: peer.microseconds, default=None)

    @property
    def speed_up(self) -> float:
        return self.dense_microseconds / self.microseconds

    @property
    def gigabytes_per_second(self) -> float:
        return self.bytes / self.microseconds / 1e3

    @property
    def teraflops(self) -> float:
        return self.operations / self.microseconds / 1e6


@dataclass(frozen=True)
class Report:
    scheme: str
    scale_dtype: str
    act_order: bool
    device: str
    dtype: str
    back_to_back: bool
    torch_version: str
    results: list[Result]
    quantized_input: bool = False
    fast_accum: bool = False
    batch_invariant: bool = False
    peer_notes: list[str] = field(default_factory=list)  # Empty unless peers were asked for.

    @property
    def label(self) -> str:
        options = {
            f"{self.scale_dtype} scales": self.scale_dtype != self.dtype,
            "act-order": self.act_order,
            "quantised input": self.quantized_input,
            "fast accum": self.fast_accum,
            "batch invariant": self.batch_invariant,
        }
        return ", ".join([self.scheme, *(name for name, is_on in options.items() if is_on)])

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(result.model for result in self.results))

    def by_m(self, model: str) -> dict[int, list[Result]]:
        layers: dict[int, list[Result]] = {}
        for result in self.results:
            if result.model == model:
                layers.setdefault(result.m, []).append(result)
        return layers

    def totals(self, model: str) -> list[Result]:
        return [total(layers) for layers in self.by_m(model).values()]


def total(layers: Sequence[Result]) -> Result:
    return Result(
        model=layers[0].model,
        layer="total",
        m=layers[0].m,
        microseconds=sum(layer.microseconds for layer in layers),
        dense_microseconds=sum(layer.dense_microseconds for layer in layers),
        bytes=sum(layer.bytes for layer in layers),
        operations=sum(layer.operations for layer in layers),
        error=max(layer.error for layer in layers),
        correct=all(layer.correct for layer in layers),
        dense_correct=all(layer.dense_correct for layer in layers),
        cold=all(layer.cold for layer in layers),
        peers=_peer_totals(layers),
    )


def _peer_totals(layers: Sequence[Result]) -> list[PeerResult]:
    """The totals of the peers that ran every layer."""
    by_name: dict[str, list[PeerResult]] = {}
    for layer in layers:
        for peer in layer.peers:
            by_name.setdefault(peer.name, []).append(peer)
    return [
        replace(
            parts[0],
            microseconds=sum(part.microseconds for part in parts),
            error=max(part.error for part in parts),
            correct=all(part.correct for part in parts),
            cold=all(part.cold for part in parts),
        )
        for parts in by_name.values()
        if len(parts) == len(layers)
    ]


def save(reports: Sequence[Report], path: Path) -> None:
    document = {"version": _VERSION, "reports": [_encode_report(report) for report in reports]}
    path.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def load(path: Path) -> list[Report]:
    try:
        document = json.loads(path.read_bytes())
        if document["version"] != _VERSION:
            raise ValueError(f"it must have version {_VERSION}, got {document['version']}")
        reports = [_decode_report(report) for report in document["reports"]]
        if not reports or not all(report.results for report in reports):
            raise ValueError("it must have at least one report, and a result in each")
    except (
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        if len(cause) > _LONGEST_CAUSE:  # It may quote any amount of the file.
            cause = f"{cause[:_LONGEST_CAUSE]}..."
        raise ValueError(f"{path} is not a report of needlefish bench: {cause}") from error
    return reports


def _encode_report(report: Report) -> dict[str, Any]:
    return asdict(report) | {
        "results": [_encode(result) for result in report.results],
        "totals": [_encode(result) for model in report.models for result in report.totals(model)],
    }


def _decode_report(fields: dict[str, Any]) -> Report:
    del fields["totals"]
    fields["results"] = [_decode(row) for row in fields["results"]]
    return Report(**fields)


def _encode(result: Result) -> dict[str, Any]:
    best = result.best_peer
    return _encode_fields(result) | {
        "peers": [_encode_fields(peer) for peer in result.peers],
        "best_peer": _encode_fields(best) if best else None,
    }


def _encode_fields(result: Result | PeerResult) -> dict[str, Any]:
    # JSON has no infinity.
    return asdict(result) | {"error": result.error if math.isfinite(result.error) else None}


def _decode_fields(row: dict[str, Any]) -> dict[str, Any]:
    return row | {"error": math.inf if row["error"] is None else float(row["error"])}


def _decode(row: dict[str, Any]) -> Result:
    row.pop("best_peer", None)
    row["peers"] = [PeerResult(**_decode_fields(peer)) for peer in row.get("peers", [])]
    result = Result(**_decode_fields(row))
    counts = (result.m, result.bytes, result.operations)
    times = (result.microseconds, result.dense_microseconds)
    if not all(value > 0 for value in (*counts, *times, *(p.microseconds for p in result.peers))):
        raise ValueError(f"sizes and times must be positive, got {row}")
    return result
