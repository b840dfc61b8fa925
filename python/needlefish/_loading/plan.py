"""What will become of each tensor of a checkpoint. It is known before any weight is read."""

from collections import defaultdict

import torch

from needlefish._core.scheme import Scheme
from needlefish._files.errors import first_of
from needlefish._files.header import FLOAT_TYPES, Header
from needlefish._formats.common.format import Format
from needlefish._formats.common.stored import Outline, StoredLayer
from needlefish._loading.description import Description, LayerDescription
from needlefish._loading.kept import Unused
from needlefish._loading.planned import PlannedWeight
from needlefish._loading.skeleton import Skeleton
from needlefish._models.float_experts import Form
from needlefish._models.float_layers import is_conv1d

PLAIN_TYPES = {*FLOAT_TYPES, "F64"}


class Plan:
    """`match_tensors` fills it with what is stored, and `add_float_weights` applies a scheme."""

    def __init__(
        self, skeleton: Skeleton, format: Format | None, device_type: str, dtype: torch.dtype
    ) -> None:
        self.skeleton = skeleton
        self.dtype = dtype
        self.weights: dict[str, PlannedWeight] = {}  # By key in the model.
        self.dequantized: dict[str, StoredLayer] = {}  # These are stored quantised, but run float.
        self.plain: dict[str, Header] = {}  # What Transformers loads, by name.
        self.divisors: dict[str, Header] = {}  # By the path of an activation function.
        self.unused = Unused()
        self.new_keys: list[str] = []  # Those of a new head, which Transformers initialises.
        self.tied_embeddings: set[str] = set()  # The packed ones whose head is not stored.
        self.notes: list[str] = []
        self.sources: dict[str, Header] = {}  # By key in the model.
        self.refused: dict[str, LayerDescription] = {}  # By key, or by path if there is none.
        self.other_problems: list[str] = []
        self.late_experts: dict[str, dict[str, Scheme]] = {}  # Transformers loads them as floats.
        self._format = format
        self._device_type = device_type

    @property
    def problems(self) -> list[str]:
        of_layers = [layer.problem for layer in self.refused.values() if layer.problem]
        return of_layers + self.other_problems

    def stored_name(self, key: str) -> str | None:
        """The checkpoint's name for a float tensor of the model, if it is stored as it is."""
        return self.sources[key].name if key in self.sources else None

    def describe(self) -> Description:
        known = self.refused | {key: weight.description for key, weight in self.weights.items()}
        layers, other_bytes = self.skeleton.describe_tensors(known, self.stored_path)
        return Description(
            architecture=type(self.skeleton.model).__name__,
            method=self._format.name if self._format else None,
            dtype=self.dtype,
            layers=layers,
            other_bytes=other_bytes,
            problems=self.problems,
            notes=self.notes,
        )

    def stored_path(self, key: str) -> str:
        return (self.stored_name(key) or key).removesuffix(".weight")

    def may_quantize_experts(self, path: str) -> bool:
        skeleton = self.skeleton
        kept = any(skeleton.stays_float32(key, self.dtype) for key in skeleton.stack_keys(path))
        return isinstance(skeleton.experts[path], Form) and not kept

    def add_weight(
        self, key: str, path: str, outline: Outline, experts: list[list[StoredLayer]]
    ) -> None:
        """`path` is the weight's in the checkpoint."""
        module_path, _, name = key.rpartition(".")
        form = self.skeleton.form_of(key)
        assert not isinstance(form, str)
        count = len(self.skeleton.tensors[key]) if form else 0
        description = LayerDescription(
            path,
            experts[0][0].format if experts else "float",
            str(outline.scheme),
            (outline.n, outline.k),
            outline.packed_bytes(self._device_type, count),
            act_order=outline.has_group_index,
            as_calibrated=not any(layer.notes for layers in experts for layer in layers),
            experts=count,
        )
        is_transposed = is_conv1d(self.skeleton.model.get_submodule(module_path))
        self.weights[key] = PlannedWeight(
            module_path, name, form, outline, experts, description, is_transposed
        )

    def add_notes_of_weights(self) -> None:
        paths: dict[str, list[str]] = defaultdict(list)
        for weight in self.weights.values():
            for note in dict.fromkeys(note for layer in weight.layers for note in layer.notes):
                paths[note].append(weight.description.path)
        for key, layer in self.dequantized.items():
            reason = self.skeleton.why_dequantized(key, layer.outline)
            paths[f"{reason}, so it is dequantised, and will be saved so"].append(key)
        self.notes += [f"{first_of(each)}: {note}" for note, each in paths.items()]
